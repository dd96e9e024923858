"""Makes one `Engine` of the engine replicas."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nemo_rl.engine_load import EngineLoad
from nemo_rl.errors import ComponentError
from nemo_rl.types import Generation, GenerationRequest
from nemo_rl.workers.handles import EngineHandle, WorkerDiedError, find_dead

_REMEMBERED_GROUPS = 100_000


class Replicas:
    def __init__(self, handles: list[EngineHandle]) -> None:
        self.handles = handles
        self._in_flight = dict.fromkeys(range(len(handles)), 0)  # requests by replica, the last one chosen last
        self._replica_of_group: OrderedDict[int, int] = OrderedDict()
        self._accepting = asyncio.Event()
        self._accepting.set()
        self._idle = asyncio.Event()
        self._idle.set()
        self.load = EngineLoad()

    async def generate(self, request: GenerationRequest) -> Generation:
        """Sample a reply. If its replica dies, the next one that can samples it again, with the same seed."""
        while True:
            if not self._accepting.is_set():
                await self._accepting.wait()
            elif not self._living():
                await asyncio.sleep(0.5)
            else:
                with suppress(WorkerDiedError):
                    return await self._send(self._choose_replica(request.group), request)

    @asynccontextmanager
    async def held(self, drain: bool) -> AsyncIterator[None]:
        """Make new requests wait meanwhile, and for good if this fails. With `drain`, the running ones finish first."""
        was_accepting = self._accepting.is_set()
        self._accepting.clear()
        if drain:
            await self._drain()
        yield
        if was_accepting:
            self._accepting.set()

    async def with_living(self, work: Callable[[list[EngineHandle]], Awaitable[None]]) -> None:
        """Run `work` on the living replicas. If one of them dies meanwhile, start over without it."""
        while living := self._living():
            try:
                await work(living)
                return
            except ComponentError:
                if not await find_dead(living):
                    raise

    async def idle(self) -> None:
        """Wait until no request is running."""
        await self._idle.wait()

    def replace(self, index: int, handle: EngineHandle) -> None:
        self.handles[index] = handle

    def _living(self) -> list[EngineHandle]:
        return [handle for handle in self.handles if handle.alive]

    async def _drain(self) -> None:
        try:
            await asyncio.wait_for(self.idle(), self.handles[0].timeout_s)
        except TimeoutError:
            busy = next(self.handles[index] for index, requests in self._in_flight.items() if requests)
            raise ComponentError(busy.name, "its requests did not finish within cluster.worker_timeout_s") from None

    async def _send(self, index: int, request: GenerationRequest) -> Generation:
        self.load.add(1)
        self._idle.clear()
        self._in_flight[index] += 1
        try:
            return await self.handles[index].generate(request)
        finally:
            self._in_flight[index] -= 1
            self.load.add(-1)
            if not self.load.requests:
                self._idle.set()

    def _choose_replica(self, group: int) -> int:
        """Keep a group on one replica, which has its prompt cached. Give a new group to the least loaded."""
        chosen = self._replica_of_group.pop(group, None)
        if chosen is None or not self.handles[chosen].alive:
            living = [index for index in self._in_flight if self.handles[index].alive]
            chosen = min(living, key=lambda index: self._in_flight[index])
        self._replica_of_group[group] = chosen
        if len(self._replica_of_group) > _REMEMBERED_GROUPS:
            self._replica_of_group.popitem(last=False)
        self._in_flight[chosen] = self._in_flight.pop(chosen)  # Moving it to the end makes ties go round.
        return chosen
