"""The four seams. The loop knows back ends through these alone."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from nemo_rl.types import Floats, Generation, GenerationRequest, MicroBatch, Outcome, Rollout, UpdateResult


class Policy(Protocol):
    """The model under training, however many ranks hold it. Micro-batches are dealt to them in turn."""

    async def logprobs(self, batches: Sequence[MicroBatch], *, reference: bool = False) -> list[Floats]:
        """The logprob of every target, under the current weights or the reference model."""

    async def accumulate(self, batches: Sequence[MicroBatch], keep: float) -> Mapping[str, float]:
        """Multiply the gradient by `keep`, add that of the batches, and return their sums. The weights stay."""

    async def update(self, batches: Sequence[MicroBatch], lr: float, keep: float = 0.0) -> UpdateResult:
        """Do as `accumulate` does, and make one optimizer step."""

    async def applied_updates(self) -> int | None:
        """How many updates have changed the weights since it started; None if a failure has left them in doubt."""

    async def begin_save(self, folder: Path) -> None:
        """Start to write the present weights and optimizer state under `folder`. Training may go on after this."""

    async def finish_save(self) -> None:
        """Wait until they are whole on the disk. This needs no GPU, so it may run outside `WeightSync.training`."""


class Engine(Protocol):
    async def generate(self, request: GenerationRequest) -> Generation:
        """Sample a reply. Cancelling the call aborts it."""


class WeightSync(Protocol):
    def training(self) -> AbstractAsyncContextManager[None]:
        """The policy may be used only inside this: where both do not fit, the engines sleep meanwhile."""

    async def publish(self, version: int) -> None:
        """Give every engine the policy's weights. Called inside `training`."""


class Playable(Protocol):
    """What rollouts need of an environment."""

    def __str__(self) -> str:
        """What a rollout waits for, as a message would name it."""

    async def run(self, rollout: Rollout) -> Outcome:
        """Play one rollout from a fresh start, or raise `RolloutError`; `ContextOverflowError` if it has no room."""


class Environment(Playable, Protocol):
    async def start(self) -> None: ...

    async def close(self) -> None:
        """Release everything, even after a `start` that failed or was cancelled."""
