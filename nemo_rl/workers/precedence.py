"""Says who goes first where the trainer and the engines could each keep the same GPUs busy.

Two processes only take turns on a GPU, so computing at once gains them nothing, and each switch costs time.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.concurrency import to_the_end
from nemo_rl.types import Group
from nemo_rl.workers.replicas import Replicas

_LULL_S = 0.1  # A shorter one may be no more than the wait for a step's last rewards.


@dataclass(frozen=True)
class Precedence:
    engines: Replicas
    in_flight_updates: bool

    async def lull(self) -> None:
        """Wait until the engines have nothing to do. Work on a step that is not yet whole comes second."""
        while True:
            await self.engines.idle()
            await asyncio.sleep(_LULL_S)
            if not self.engines.load.requests:
                return

    async def make_way(self, groups: Sequence[Group]) -> None:
        """Pause the engines until the update from `groups` is published. It lets in rollouts that fill their batches.

        Agents go on, since their tools can work meanwhile. So do requests that must end before an update.
        """
        if self.in_flight_updates and all(episode.turns <= 1 for group in groups for episode in group.episodes):
            await self.engines.with_living(lambda living: to_the_end(*(each.pause() for each in living)))
