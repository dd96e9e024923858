"""Workers as Ray actors, each on the GPU that the plan gives it."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

from nemo_rl.concurrency import in_thread, together
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.runtime.children import Children
from nemo_rl.runtime.local_ray import CLIENT_ENV, LocalRay
from nemo_rl.runtime.workers import Host, Worker

os.environ.update(CLIENT_ENV)  # Ray reads these when it is imported.

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_WORKER_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron's tensor parallelism counts on it.
    "TOKENIZERS_PARALLELISM": "false",
}


class _Actor(Host):
    def __init__(self, env: dict[str, str], log: Path) -> None:
        super().__init__()
        os.environ.update(env)
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    async def live(self) -> None:
        await asyncio.Event().wait()


class Actors:
    def __init__(self, children: Children) -> None:
        self._children, self._ray = children, LocalRay("ray", children, children.env)
        self._actors: dict[str, Any] = {}

    async def start(self, gpus: int, processes: int) -> None:
        address = await self._ray.start(cpus=processes, gpus=gpus, store_bytes=2**30)
        options = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
        await in_thread(lambda: ray.init(**options))  # On the main thread it would take over SIGTERM.
        self._gpus = placement_group([{"GPU": 1}] * gpus) if gpus else None
        threads = str(max((os.cpu_count() or 1) // processes, 1))
        # Ray's own processes have a private HOME. Workers need the real one, for their caches.
        self._env = {**_WORKER_ENV, "OMP_NUM_THREADS": threads, "HOME": str(Path.home())}
        self._env |= {name: value for name, value in self._children.env.items() if name in self._env}

    def spawn(self, name: str, gpu: int | None) -> Worker:
        options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": 2**20}
        if gpu is not None:
            options |= {"num_gpus": 0.01, "scheduling_strategy": PlacementGroupSchedulingStrategy(self._gpus, gpu)}
        actor = self._actors[name] = ray.remote(_Actor).options(**options).remote(self._env, self._log(name))

        async def invoke(method: str, *args: Any) -> Any:
            reference = actor.call.remote(method, *args)
            try:
                return await reference
            except asyncio.CancelledError:
                ray.cancel(reference)
                raise
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, InputError):
                    raise error.cause from None
                raise ComponentError(name, f"{error.traceback_str}\nIts output is in {self._log(name)}") from None
            except ray.exceptions.RayError:
                raise self._died(name) from None

        return Worker(name, invoke)

    async def watch(self) -> None:
        """Raises as soon as any actor dies, even one that nobody is waiting for."""

        async def watch(name: str) -> None:
            try:
                await self._actors[name].live.remote()
            except ray.exceptions.RayError:
                raise self._died(name) from None

        await together(*map(watch, self._actors))

    async def close(self) -> None:
        try:
            if ray.is_initialized():
                await asyncio.wait_for(in_thread(ray.shutdown), 10)
        finally:
            await self._ray.close()

    def _log(self, name: str) -> Path:
        return self._children.log_dir / f"{name.replace(' ', '_')}.log"

    def _died(self, name: str) -> ComponentError:
        return ComponentError(name, f"its process died. Its output is in {self._log(name)}")
