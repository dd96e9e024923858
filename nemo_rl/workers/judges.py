"""The engines of a judge. They load their weights from its files, and no weight sync knows of them."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence

from nemo_rl.concurrency import both, together
from nemo_rl.placement.places import Place
from nemo_rl.placement.plan import Plan
from nemo_rl.types import EngineSpec, Generation, GenerationRequest
from nemo_rl.workers.cluster import Cluster
from nemo_rl.workers.handles import EngineHandle, WorkerDiedError

log = logging.getLogger(__name__)

_MAX_RESTARTS = 3  # of one replica, with no reply in between


class JudgeEngines:
    """An `Engine` whose replicas take groups in turn. One that has died is started again by the next request."""

    def __init__(self, cluster: Cluster, replicas: Sequence[tuple[EngineSpec, Place]], threads: int) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._threads = threads
        self._starts: dict[int, asyncio.Task[EngineHandle]] = {}  # the latest of each replica
        self._restarts = [0] * len(replicas)

    async def start(self) -> None:
        for index in range(len(self._replicas)):
            self._starts[index] = asyncio.create_task(self._start(index))
            if self._cluster.in_process:  # transformers cannot load two models at once.
                await self._starts[index]
        await together(*self._starts.values())

    async def generate(self, request: GenerationRequest) -> Generation:
        index = request.group % len(self._replicas)
        while True:
            start = self._starts[index]
            try:
                engine = await asyncio.shield(start)
                generation = await engine.generate(request)
            except WorkerDiedError as error:
                if self._starts[index] is start:  # No other request has noticed yet.
                    self._restart(index, error)
            else:
                self._restarts[index] = 0
                return generation

    def _restart(self, index: int, death: WorkerDiedError) -> None:
        if self._restarts[index] == _MAX_RESTARTS:
            raise death
        self._restarts[index] += 1
        log.warning("%s died, and is started again.", death.component)
        self._starts[index] = asyncio.create_task(self._start(index))

    async def _start(self, index: int) -> EngineHandle:
        spec, place = self._replicas[index]
        engine = self._cluster.spawn(EngineHandle, f"judge {index}", place, self._threads)
        await engine.import_engine(spec.config.policy.generation.backend)
        await engine.start_engine(spec)
        return engine


async def start_with_judge[W](workers: Awaitable[W], cluster: Cluster, plan: Plan) -> tuple[W, JudgeEngines]:
    """Start the plan's judges, which may be none, beside the other `workers`."""
    everyone = len(plan.ranks) + len(plan.replicas) + len(plan.judges)
    threads = max(sum(node.cores for node in cluster.nodes) // everyone, 1)
    engines = JudgeEngines(cluster, plan.judges, threads)
    if cluster.in_process:
        started = await workers
        await engines.start()
    else:
        started, _ = await both(workers, engines.start())
    return started, engines
