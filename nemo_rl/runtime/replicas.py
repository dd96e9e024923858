"""Engine replicas as one `Engine`."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nemo_rl.runtime.workers import Worker
from nemo_rl.types import Generation, GenerationRequest

_REMEMBERED_GROUPS = 100_000


class Replicas:
    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self._loads = dict.fromkeys(workers, 0)  # requests in flight
        self._homes: OrderedDict[int, Worker] = OrderedDict()
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._idle.set()
        self._idle_since, self._idle_total = time.perf_counter(), 0.0

    @property
    def idle_seconds(self) -> float:
        return self._idle_total + (time.perf_counter() - self._idle_since if self._idle.is_set() else 0.0)

    async def generate(self, request: GenerationRequest) -> Generation:
        while not self._open.is_set():
            await self._open.wait()
        worker = self._home(request.group)
        self._idle_total = self.idle_seconds
        self._idle.clear()
        self._loads[worker] += 1
        try:
            return await worker.call("generate", request)
        finally:
            self._loads[worker] -= 1
            if not any(self._loads.values()):
                self._idle_since = time.perf_counter()
                self._idle.set()

    @asynccontextmanager
    async def held(self, drain: bool) -> AsyncIterator[None]:
        """New requests wait meanwhile. With `drain`, the running ones finish first."""
        was_open = self._open.is_set()
        self._open.clear()
        if drain:
            await self._idle.wait()
        yield
        if was_open:
            self._open.set()

    def _home(self, group: int) -> Worker:
        """A group stays on one replica, which has its prompt cached. A new one goes to the least loaded."""
        home = self._homes.setdefault(group, min(self._loads, key=self._loads.__getitem__))
        self._homes.move_to_end(group)
        self._loads[home] = self._loads.pop(home)  # to the back, so that ties go round
        if len(self._homes) > _REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return home
