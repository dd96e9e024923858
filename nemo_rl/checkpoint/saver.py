"""Saves a run's steps as checkpoints. Training waits for the ranks' snapshots, and goes on while they are written."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from nemo_rl.checkpoint.identity import RunIdentity
from nemo_rl.checkpoint.store import Checkpoints, Progress
from nemo_rl.concurrency import cancel, in_thread
from nemo_rl.errors import ComponentError
from nemo_rl.protocols import Policy, WeightSync

_ANSWER_TIMEOUT_S = 30  # A rank that is silent for longer after an error is taken to hang.


class Saver:
    """One save is under way at a time."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        identity: RunIdentity,
        policy: Policy,
        weights: WeightSync,
        write_description: Callable[[Path], None],
    ) -> None:
        """`write_description` writes a checkpoint's config and tokenizer."""
        self.checkpoints = checkpoints
        self._identity = identity
        self._policy = policy
        self._weights = weights
        self._write_description = write_description
        self._publishing: asyncio.Task[None] | None = None

    async def begin(self, progress: Progress) -> None:
        """Start to save the policy as it is now, once the save before has ended. Training may then go on."""
        await self.finish()
        await in_thread(self.checkpoints.clear_unfinished)
        with self.checkpoints.writing(progress.step) as folder:
            async with self._weights.training():
                await self._policy.begin_save(folder)
        self._publishing = asyncio.create_task(self._publish(progress))

    async def finish(self) -> None:
        """Wait until the save that is under way is published, or raise its error."""
        if publishing := self._publishing:
            await asyncio.wait([publishing])  # If training fails and cancels this, the save still goes on.
            self._publishing = None
            publishing.result()

    async def raise_if_failed(self) -> None:
        if self._publishing and self._publishing.done():
            await self.finish()

    async def abandon(self) -> None:
        """Give up the save that is under way, if there is one. It is never published."""
        if self._publishing:
            await cancel([self._publishing])

    async def require_updates(self, count: int) -> None:
        """Raise an error unless the policy holds the weights of exactly `count` updates since it started."""
        try:
            applied = await asyncio.wait_for(self._policy.applied_updates(), _ANSWER_TIMEOUT_S)
        except TimeoutError:
            raise ComponentError("policy", "a rank does not answer") from None
        if applied != count:
            raise ComponentError("policy", "the next step has left its weights half trained")

    async def _publish(self, progress: Progress) -> None:
        with self.checkpoints.writing(progress.step) as folder:
            await self._policy.finish_save()
            await in_thread(self._write_description, folder)
        await self.checkpoints.publish(progress, self._identity)
