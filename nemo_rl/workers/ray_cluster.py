"""Runs workers as Ray actors, on a cluster of our own or on one that is already running."""

import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

from nemo_rl.concurrency import Thread, in_thread, together
from nemo_rl.config.schema import ClusterConfig, PolicyConfig
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.placement.nodes import Node, count_gpus, survey, versions
from nemo_rl.placement.places import Place, ray_address
from nemo_rl.processes.children import Children, is_inherited
from nemo_rl.processes.local_ray import CLIENT_ENV, COMMON_ENV, LocalRay
from nemo_rl.types import Generation, GenerationRequest
from nemo_rl.workers.handles import Handle, RankHandle, WorkerDiedError
from nemo_rl.workers.host import EngineWorker, WorkerHost
from nemo_rl.workers.mailbox import Answers, Mailbox, MailboxServer

os.environ.update(COMMON_ENV if ray_address() else CLIENT_ENV)  # Ray reads these when it is imported.
# Ray 2.61 takes SIGTERM for a crash, and aborts the process 3 s later: in the middle of our save.
os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

log = logging.getLogger(__name__)

_WORKER_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_HOST_IP": "127.0.0.1",  # A replica never spans nodes.
}
_SET_BY_THE_NODE = ("RAY_", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "TMPDIR")  # prefixes of variables
_GENERATE = EngineWorker.generate.__name__
_IMPORTS = (WorkerHost.import_rank.__name__, WorkerHost.import_engine.__name__)
_STARTS = (WorkerHost.start_rank.__name__, WorkerHost.start_engine.__name__)


class _Actor:
    """A `WorkerHost` in a process of its own."""

    def __init__(self, env: dict[str, str], log_file: Path) -> None:
        for name in list(os.environ):
            if not (is_inherited(name) or name.startswith("RAY_")):
                del os.environ[name]  # A node that we did not start has handed down whatever it had.
        os.environ.update(env)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        self._host = WorkerHost()
        self._requests = MailboxServer[GenerationRequest, Generation](partial(self._host.call, _GENERATE))

    async def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in _IMPORTS:
            gc.disable()  # Collecting takes a tenth of an import's time, and finds next to nothing.
        result = await self._host.call(name, *args, **kwargs)
        if name in _IMPORTS:
            gc.freeze()
            gc.enable()
        if name in _STARTS:
            gc.collect()
            gc.freeze()  # Each full collection would walk all that was imported, for a third of a second.
        return result

    async def submit(self, arguments: dict[int, GenerationRequest]) -> None:
        await self._requests.submit(arguments)

    async def abort(self, numbers: list[int]) -> None:
        await self._requests.abort(numbers)

    async def collect(self) -> Answers[Generation]:
        return await self._requests.collect()


class _ActorClient:
    """Delivers a handle's calls to an `_Actor`, and turns Ray's errors into ours."""

    def __init__(self, name: str, actor: Any, log_file: Path) -> None:
        self.mailbox = Mailbox[GenerationRequest, Generation](self)
        self._name = name
        self._actor = actor
        self._log_file = log_file

    async def invoke(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == _GENERATE:
            return await self._generate(*args, **kwargs)
        await self.mailbox.delivered()  # A call must not overtake the requests that were made before it.
        return await self._result(self._actor.call.remote(method, *args, **kwargs))

    async def submit(self, arguments: dict[int, GenerationRequest]) -> None:
        await self._result(self._actor.submit.remote(arguments))

    async def abort(self, numbers: list[int]) -> None:
        await self._result(self._actor.abort.remote(numbers))

    async def collect(self) -> Answers[Generation]:
        return await self._result(self._actor.collect.remote())

    def kill(self) -> None:
        ray.kill(self._actor)

    async def _generate(self, request: GenerationRequest) -> Generation:
        try:
            return await self.mailbox.call(request)
        except RuntimeError as error:
            raise ComponentError(self._name, f"{error}Its output is in {self._log_file}") from None

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise error.cause from None
            raise ComponentError(self._name, f"{error}\nIts output is in {self._log_file}") from None
        except ray.exceptions.RayError as error:
            message = f"its process died. Its output is in {self._log_file}. Ray says: {error}"
            raise WorkerDiedError(self._name, message) from None


class RayCluster:
    in_process = False

    def __init__(
        self,
        nodes: Sequence[Node],
        strategies: Sequence[Any],
        children: Children,
        timeout_s: float,
        rank_env: dict[str, str],
    ) -> None:
        """`strategies` has, for each node, the scheduling strategy that puts an actor there."""
        self.nodes = nodes
        self._strategies = strategies
        self._children = children
        self._timeout_s = timeout_s
        self._rank_env = rank_env
        self._latest: dict[str, _ActorClient] = {}  # by the worker's name
        self._mailboxes: list[Mailbox[GenerationRequest, Generation]] = []  # those of replaced actors too
        self._sharing = Thread()

    def spawn[H: Handle](self, kind: type[H], name: str, place: Place, threads: int) -> H:
        if name in self._latest:
            self._latest[name].kill()
        log_file = self._children.log_dir / f"{name.replace(' ', '_')}.log"
        # The placement group holds the GPUs and the plan assigns them, so an actor asks Ray for nothing.
        options = {"num_cpus": 0, "max_concurrency": 2**20, "scheduling_strategy": self._strategies[place.node]}
        env = (self._rank_env if kind is RankHandle else {}) | self.worker_env(place, threads)
        actor = ray.remote(_Actor).options(**options).remote(env, log_file)
        client = _ActorClient(name, actor, log_file)
        self._latest[name] = client
        self._mailboxes.append(client.mailbox)
        return kind(name, place, client.invoke, self._timeout_s)

    async def share[T](self, value: T) -> T:
        """Ray replaces a reference among a call's arguments with its value, whose arrays the worker reads in place."""
        return cast(T, await self._sharing.run(ray.put, value))

    def worker_env(self, place: Place, threads: int) -> dict[str, str]:
        """Return the environment variables of a worker. Those that the user passes on win over our defaults."""
        node = self.nodes[place.node]
        passed_on = {name: value for name, value in self._children.env.items() if not name.startswith(_SET_BY_THE_NODE)}
        return {
            **_WORKER_ENV,
            "GLOO_SOCKET_IFNAME": node.interface,
            "NCCL_SOCKET_IFNAME": node.interface,
            "OMP_NUM_THREADS": str(threads),
            "HOME": str(Path.home()),  # Ray's own processes have a private one. Workers need their caches.
            **passed_on,
            "CUDA_VISIBLE_DEVICES": ",".join(node.gpus[index].id for index in place.gpus),
        }

    async def close(self) -> None:
        await together(*(mailbox.close() for mailbox in self._mailboxes))
        await self._sharing.run(self._sharing.close)  # Ray must not shut down under a `put`.


def rank_env(policy: PolicyConfig) -> dict[str, str]:
    """Megatron's tensor parallelism wants kernels to start in order. That would keep FSDP from overlapping them."""
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if policy.megatron_cfg.tensor_model_parallel_size > 1 else {}


async def reserve_on_ray(
    config: ClusterConfig, policy: PolicyConfig, children: Children, cleanup: AsyncExitStack
) -> RayCluster:
    """Join the cluster at `RAY_ADDRESS` or else start one, and reserve the run's nodes on it."""
    address = ray_address()
    if not address:
        local_ray = LocalRay("ray", children, children.env)
        cleanup.push_async_callback(local_ray.close)
        address = await local_ray.start(os.cpu_count() or 1, count_gpus(), store_bytes=2**30)
    cleanup.push_async_callback(_leave_ray)
    try:
        async with asyncio.timeout(config.worker_timeout_s):
            # On the main thread, `ray.init` would take over SIGTERM.
            await in_thread(_join_ray, address)
            nodes, strategies = await _reserve_nodes(config.num_nodes, config.gpus_per_node)
    except TimeoutError:
        message = f"cluster.num_nodes={config.num_nodes} were not free within cluster.worker_timeout_s"
        raise ComponentError("ray", message) from None
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise ComponentError("ray", f"cannot use the cluster at {address}: {error}") from None
    _require_our_versions(nodes)
    cluster = RayCluster(nodes, strategies, children, config.worker_timeout_s, rank_env(policy))
    cleanup.push_async_callback(cluster.close)
    return cluster


def _join_ray(address: str) -> None:
    """Connect to Ray, but keep the debugger: Ray 2.61 would have `breakpoint()` wait for its own, or do nothing."""
    debugger = os.environ.get("PYTHONBREAKPOINT", "")  # Empty means pdb.
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    os.environ["PYTHONBREAKPOINT"] = debugger


async def _leave_ray() -> None:
    """Disconnect from Ray, which then ends this driver's actors and frees its placement group."""
    if ray.is_initialized():
        await asyncio.wait_for(in_thread(ray.shutdown), 10)


async def _reserve_nodes(count: int, gpus: int | None) -> tuple[list[Node], list[Any]]:
    """Reserve `count` nodes with `gpus` GPUs each. Return the nodes, and a scheduling strategy for each."""
    gpus_by_node = await _wait_for_nodes(count)
    available = sorted(gpus_by_node, reverse=True)[count - 1]
    if gpus is None:
        gpus = available
    if gpus > available:
        raise InputError(f"cluster.gpus_per_node: {gpus} GPUs are wanted, and {available} visible")
    bundle = {"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}
    group = placement_group([bundle] * count, "STRICT_SPREAD")
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]
    nodes = await together(*(survey_node(strategy, gpus) for strategy in strategies))
    # Ray assigns bundles in any order. Our node comes first, so that engines set apart do not share Gym's cores.
    here = ray.util.get_node_ip_address()
    order = sorted(range(count), key=lambda index: (nodes[index].address != here, nodes[index].address))
    return [nodes[index] for index in order], [strategies[index] for index in order]


async def _wait_for_nodes(count: int) -> list[int]:
    """Wait until Ray has `count` nodes that run work, and return the number of GPUs on each that it has."""

    def gpus_by_node() -> list[int]:
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [int(each.get("GPU", 0)) for each in resources if "CPU" in each]

    found = gpus_by_node()
    if len(found) < count:
        log.info("Waiting for %d nodes; Ray has %d.", count, len(found))
    while len(found) < count:
        await asyncio.sleep(1)
        found = gpus_by_node()
    return found


async def survey_node(strategy: Any, gpus: int) -> Node:
    """Survey the node that `strategy` leads to, in a process that ends afterwards and so frees the GPUs."""
    task = ray.remote(num_cpus=0, num_gpus=gpus, max_calls=1)(_survey)
    return await task.options(scheduling_strategy=strategy).remote(gpus)


def _survey(gpus: int) -> Node:
    return survey(ray.util.get_node_ip_address(), gpus)


def _require_our_versions(nodes: Sequence[Node]) -> None:
    for node in nodes:
        for name, ours in versions().items():
            if node.versions[name] != ours:
                raise ComponentError(f"node {node.address}", f"has {name} {node.versions[name]}, and we {ours}")
