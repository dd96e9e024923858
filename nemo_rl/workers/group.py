"""Starts the training ranks and the engine replicas side by side, watches them, and restarts those that can be."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nemo_rl.concurrency import both, first, together
from nemo_rl.errors import ComponentError
from nemo_rl.placement.places import Place
from nemo_rl.placement.plan import Plan
from nemo_rl.weights.sync import BucketSync
from nemo_rl.workers.cluster import Cluster
from nemo_rl.workers.handles import EngineHandle, Handle, RankHandle, WorkerDiedError, find_dead
from nemo_rl.workers.precedence import Precedence
from nemo_rl.workers.ranks import Ranks
from nemo_rl.workers.replicas import Replicas

log = logging.getLogger(__name__)

_MAX_RESTARTS = 3  # of one replica, within one step


@dataclass(frozen=True)
class WorkerGroup:
    """The running workers of a training run."""

    cluster: Cluster
    plan: Plan
    policy: Ranks
    engine: Replicas
    weights: BucketSync[EngineHandle]
    precedence: Precedence | None  # if the two sides contend for their GPUs

    async def supervise(self, work: Awaitable[None]) -> None:
        """Run `work`. Meanwhile a dead engine is replaced, and a dead rank ends the work."""
        watching = [rank.watch() for rank in self.policy.handles]
        restarting = [self._restart_when_dead(index) for index in range(len(self.plan.replicas))]
        try:
            await first(work, *watching, *restarting)
        except ComponentError:
            dead = [] if self.cluster.in_process else await find_dead(self.policy.handles)
            if dead:
                raise dead[0] from None
            raise

    async def _restart_when_dead(self, index: int) -> None:
        deaths_by_version: Counter[int] = Counter()
        while True:
            engine = self.engine.handles[index]
            try:
                if engine.alive:
                    await engine.watch()
                else:
                    await self.weights.replace_engine(index, partial(_start_engine, self.cluster, self.plan, index))
            except WorkerDiedError as error:
                deaths_by_version[self.weights.version] += 1
                if error.component != engine.name or deaths_by_version[self.weights.version] > _MAX_RESTARTS:
                    raise
                log.warning("%s died, and is started again.", error.component)


async def start_workers(cluster: Cluster, plan: Plan, checkpoint: Path | None) -> WorkerGroup:
    """Start the plan's ranks, from `checkpoint` if there is one, and its replicas."""
    if cluster.in_process:  # transformers cannot load two models at once.
        policy = await _start_ranks(cluster, plan, checkpoint)
        engine = await start_engines(cluster, plan)
    else:
        starting_ranks = asyncio.create_task(_start_ranks(cluster, plan, checkpoint))
        room = starting_ranks if plan.offload else None
        policy, engine = await both(starting_ranks, start_engines(cluster, plan, room))
    spec, place = plan.ranks[0]
    shares_gpus = bool(place.gpus) and spec.config.policy.generation.colocated.enabled
    in_flight_updates = spec.config.grpo.async_grpo.in_flight_weight_updates
    weights = BucketSync(
        policy.handles,
        engine,
        spec.model.weight_shapes,
        offload=plan.offload,
        broadcast=not (cluster.in_process or shares_gpus),
        in_flight_updates=in_flight_updates,
    )
    precedence = Precedence(engine, in_flight_updates) if plan.contended else None
    return WorkerGroup(cluster, plan, policy, engine, weights, precedence)


async def start_engines(cluster: Cluster, plan: Plan, room: Awaitable[object] | None = None) -> Replicas:
    """Start the plan's replicas. They import at once, but take no GPU memory until `room` has ended."""
    return Replicas(await together(*(_start_engine(cluster, plan, index, room) for index in range(len(plan.replicas)))))


async def _start_engine(
    cluster: Cluster, plan: Plan, index: int, room: Awaitable[object] | None = None
) -> EngineHandle:
    spec, place = plan.replicas[index]
    engine = _spawn(cluster, plan, EngineHandle, f"engine {index}", place)
    await engine.import_engine(spec.config.policy.generation.backend)
    if room:
        await room
    await engine.start_engine(spec)
    return engine


async def _start_ranks(cluster: Cluster, plan: Plan, checkpoint: Path | None) -> Ranks:
    specs = [spec for spec, _ in plan.ranks]
    ranks = [_spawn(cluster, plan, RankHandle, f"policy rank {spec.rank}", place) for spec, place in plan.ranks]
    await together(*(rank.import_rank() for rank in ranks))
    rendezvous = await ranks[0].open_rendezvous(specs[0].address) if len(ranks) > 1 else None
    await together(*(rank.start_rank(spec, rendezvous, checkpoint) for rank, spec in zip(ranks, specs, strict=True)))
    if plan.offload:
        await together(*(rank.offload(gradients_only=False) for rank in ranks))
    parallel = specs[0].config.policy.megatron_cfg
    stage_ranks = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    return Ranks(ranks, plan.dp_size, stage_ranks, cluster.share)


def _spawn[H: Handle](cluster: Cluster, plan: Plan, kind: type[H], name: str, place: Place) -> H:
    """Make a worker's host, with as many threads as an even split of its node's cores gives it."""
    on_its_node = [other for _, other in (*plan.ranks, *plan.replicas) if other.node == place.node]
    threads = max(cluster.nodes[place.node].cores // len(on_its_node), 1)
    return cluster.spawn(kind, name, place, threads)
