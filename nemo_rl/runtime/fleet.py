"""Starts the trainer's ranks and the engine replicas of a plan, side by side."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_rl.concurrency import in_thread, together
from nemo_rl.runtime.children import Children
from nemo_rl.runtime.plan import Plan
from nemo_rl.runtime.ranks import Ranks
from nemo_rl.runtime.replicas import Replicas
from nemo_rl.runtime.weight_sync import BucketSync
from nemo_rl.runtime.workers import Host, Worker, call_all

if TYPE_CHECKING:
    from nemo_rl.runtime.actors import Actors


class Fleet:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._actors: Actors | None = None
        self._hosts: list[Host] = []

    async def start(self, plan: Plan, policy_class: str, engine_class: str, checkpoint: Path | None) -> None:
        """The classes are named as `module:Class`, and imported only where they run."""
        if not plan.in_process:
            await in_thread(__import__, "nemo_rl.runtime.actors")
            from nemo_rl.runtime.actors import Actors

            self._actors = Actors(self._children)
            await self._actors.start(plan.num_gpus, len(plan.ranks) + len(plan.replicas))
        ranks = [self._spawn(f"policy rank {i}", gpu) for i, (_, gpu) in enumerate(plan.ranks)]
        engines = [self._spawn(f"engine {i}", gpu) for i, (_, gpu) in enumerate(plan.replicas)]
        tensor_parallel = plan.ranks[0][0].config.policy.megatron_cfg.tensor_model_parallel_size
        self.policy, self.engine = Ranks(ranks, plan.num_shares, tensor_parallel), Replicas(engines)
        self.weights = BucketSync(ranks, self.engine, plan)

        async def start_policy() -> None:
            await together(*(w.call("create", policy_class, s) for w, (s, _) in zip(ranks, plan.ranks, strict=True)))
            await self.policy.load(checkpoint)
            if plan.offload:
                await call_all(ranks, "offload")

        async def start_engines() -> None:
            await call_all(engines, "create", engine_class, plan.replicas[0][0])
            await call_all(engines, "load")

        # In one process, transformers cannot load two models at once; with offload, they would not fit.
        if plan.in_process or plan.offload:
            await start_policy()
            await start_engines()
        else:
            await together(start_policy(), start_engines())
        await self.weights.connect()

    async def watch(self) -> None:
        """Raises when a worker's process dies, and never returns."""
        await (self._actors.watch() if self._actors else asyncio.Event().wait())

    async def close(self) -> None:
        for host in self._hosts:
            host.close()
        if self._actors:
            await self._actors.close()

    def _spawn(self, name: str, gpu: int | None) -> Worker:
        if self._actors:
            return self._actors.spawn(name, gpu)
        self._hosts.append(Host())
        return Worker(name, self._hosts[-1].call)
