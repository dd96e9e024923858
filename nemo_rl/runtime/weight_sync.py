"""Moves weights from the trainer to the engines, and lets the two take turns where they do not fit together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nemo_rl.concurrency import together
from nemo_rl.errors import ComponentError
from nemo_rl.runtime.plan import Plan
from nemo_rl.runtime.replicas import Replicas
from nemo_rl.runtime.workers import Worker, call_all


class BucketSync:
    def __init__(self, ranks: list[Worker], replicas: Replicas, plan: Plan) -> None:
        self._ranks, self._replicas, self._engines, self._plan = ranks, replicas, replicas.workers, plan
        spec = plan.ranks[0][0]
        self._shapes, self._in_flight = spec.model.weight_shapes, spec.config.grpo.async_grpo.in_flight_weight_updates

    async def connect(self) -> None:
        """Rank 0 broadcasts to all engines; or else each reads from the rank on its own GPU."""
        plan = self._plan
        for index, rank in enumerate(self._ranks):
            sources = [0 if plan.broadcast else gpu or 0 for _, gpu in plan.replicas]
            engines = [engine for engine, source in zip(self._engines, sources, strict=True) if source == index]
            if engines:
                links = await rank.call("offer_links", len(engines), plan.broadcast)
                joining = (engine.call("connect", link) for engine, link in zip(engines, links, strict=True))
                await together(rank.call("accept_links"), *joining)

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        if not self._plan.offload:
            yield
            return
        async with self._replicas.held(drain=True):
            await call_all(self._engines, "sleep")
            await call_all(self._ranks, "onload")
            yield
            await call_all(self._ranks, "offload")
            await call_all(self._engines, "wake", False)

    async def publish(self, version: int) -> None:
        if self._plan.offload:
            await call_all(self._ranks, "release_cache")
            await call_all(self._engines, "wake", True)
        # The first bucket is staged before the engines stop.
        manifest, sent = (await call_all(self._ranks, "stage_bucket"))[0], {}
        async with self._replicas.held(drain=not self._in_flight):
            await call_all(self._engines, "begin_update")
            while manifest:
                await together(self._ranks[0].call("send_bucket"), call_all(self._engines, "load_bucket", manifest))
                sent.update({name: tuple(shape) for name, shape in manifest})
                manifest = (await call_all(self._ranks, "stage_bucket"))[0]
            if wrong := sorted({name for name, _ in sent.items() ^ self._shapes.items()}):
                raise ComponentError("weight sync", f"missing, unknown or misshapen: {', '.join(wrong[:5])}")
            await call_all(self._engines, "finish_update", version)
