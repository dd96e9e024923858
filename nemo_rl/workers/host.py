"""The worker's side of a handle. Only this module names the back ends, and it imports them only where they run."""

import asyncio
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from nemo_rl.checkpoint.receipts import Receipt
from nemo_rl.concurrency import Thread
from nemo_rl.types import EngineSpec, Floats, Generation, GenerationRequest, MicroBatch, PolicySpec, UpdateResult

if TYPE_CHECKING:  # These import torch, which must wait until a worker has its environment variables.
    from torch.distributed import TCPStore

    from nemo_rl.weights.buckets import Manifest
    from nemo_rl.weights.transport import Link


class RankWorker(Protocol):
    """What the driver calls on a training rank. `policy.worker.PolicyWorker` explains each method."""

    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats] | None: ...

    def accumulate(self, batches: Sequence[MicroBatch], keep: float) -> dict[str, float]: ...

    def update(self, batches: Sequence[MicroBatch], lr: float, keep: float = 0.0) -> UpdateResult: ...

    def applied_updates(self) -> int | None: ...

    def begin_save(self, folder: Path) -> None: ...

    async def finish_save(self) -> list[Receipt]: ...

    def offload(self, gradients_only: bool) -> None: ...

    def onload(self) -> None: ...

    def offer_links(self, count: int, broadcast: bool) -> "list[Link]": ...

    def accept_links(self) -> None: ...

    def stage_bucket(self, first: bool) -> "Manifest": ...

    def send_bucket(self) -> "Manifest | None": ...


class EngineWorker(Protocol):
    """What the driver calls on an engine replica. `weights.sync.WeightTarget` explains the methods for weights."""

    @classmethod
    async def start(cls, spec: EngineSpec) -> "EngineWorker": ...

    async def generate(self, request: GenerationRequest) -> Generation: ...

    async def connect(self, links: "list[Link]") -> None: ...

    async def pause(self) -> None:
        """Compute nothing until an update has finished. New requests wait with the running ones."""

    async def begin_update(self) -> None: ...

    async def load_bucket(self, manifest: "Manifest") -> None: ...

    async def finish_update(self, version: int) -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self, weights_only: bool) -> None: ...


class WorkerHost:
    """Starts one worker and runs calls on it: blocking ones in order on one thread, and coroutines on the loop."""

    def __init__(self) -> None:
        self._thread = Thread()
        self._store: TCPStore | None = None  # only on rank 0 of several
        self._worker: RankWorker | EngineWorker | None = None
        self._engine_context: AbstractContextManager[None] = nullcontext()  # in which an engine starts

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Run a method of this host, or else of its worker. Handles take the name from the method itself."""
        function = getattr(self if hasattr(self, method) else self._worker, method)
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        return await self._thread.run(partial(function, *args, **kwargs))

    def import_rank(self) -> None:
        """Import what every rank needs, so that none has to begin with it after the rendezvous is open."""
        import nemo_rl.policy.worker  # noqa: F401

    def open_rendezvous(self, address: str) -> tuple[str, int]:
        """Open the store where the ranks meet, and return its host and port. This is for rank 0."""
        from nemo_rl.weights.transport import open_store

        self._store = open_store(address)
        return address, self._store.port

    def start_rank(self, spec: PolicySpec, rendezvous: tuple[str, int] | None, checkpoint: Path | None) -> None:
        """Load the policy. A lone rank has no `rendezvous`."""
        from torch.distributed import TCPStore

        from nemo_rl.policy.worker import PolicyWorker

        store = TCPStore(*rendezvous) if rendezvous and spec.rank > 0 else self._store
        rank: RankWorker = PolicyWorker(spec, store, checkpoint)
        self._worker = rank

    def import_engine(self, backend: str) -> None:
        """Import an engine. That is slow but takes no GPU memory, so it need not wait for the trainer."""
        if backend == "vllm":
            from nemo_rl.engines.vllm_core import EarlyCore

            self._engine_context = EarlyCore().offered()
        _engine_class(backend)

    async def start_engine(self, spec: EngineSpec) -> None:
        with self._engine_context:
            self._worker = await _engine_class(spec.config.policy.generation.backend).start(spec)

    async def watch(self) -> None:
        """Never return, so that the caller hears when this process dies."""
        await asyncio.Event().wait()

    def close(self) -> None:
        self._thread.close()


def _engine_class(backend: str) -> type[EngineWorker]:
    if backend == "vllm":
        from nemo_rl.engines.vllm_engine import VllmEngine

        return VllmEngine
    from nemo_rl.engines.torch_engine import TorchEngine

    return TorchEngine
