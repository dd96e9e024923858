"""Saves a run's steps as checkpoints."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.checkpoint.identity import RunIdentity
from nemo_rl.checkpoint.store import Checkpoints, Progress
from nemo_rl.concurrency import in_thread
from nemo_rl.errors import ComponentError
from nemo_rl.protocols import Policy, WeightSync

_ANSWER_TIMEOUT_S = 30  # A rank that is silent for longer after an error is taken to hang.


@dataclass(frozen=True)
class Saver:
    checkpoints: Checkpoints
    identity: RunIdentity
    policy: Policy
    weights: WeightSync
    write_description: Callable[[Path], None]  # writes a checkpoint's config and tokenizer

    async def save(self, progress: Progress) -> None:
        await self.checkpoints.save(progress, self.identity, self._write)

    async def require_updates(self, count: int) -> None:
        """Raise an error unless the policy holds the weights of exactly `count` updates since it started."""
        try:
            applied = await asyncio.wait_for(self.policy.applied_updates(), _ANSWER_TIMEOUT_S)
        except TimeoutError:
            raise ComponentError("policy", "a rank does not answer") from None
        if applied != count:
            raise ComponentError("policy", "the next step has left its weights half trained")

    async def _write(self, folder: Path) -> None:
        async with self.weights.training():
            await self.policy.save(folder)
        await in_thread(self.write_description, folder)
