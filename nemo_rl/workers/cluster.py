"""Where workers run: in the driver's own process, or as Ray actors."""

import importlib
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Protocol

from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import ClusterConfig, PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.placement.nodes import Node, count_gpus, survey
from nemo_rl.placement.places import Place, ray_address
from nemo_rl.processes.children import Children
from nemo_rl.workers.handles import Handle
from nemo_rl.workers.host import WorkerHost


class Cluster(Protocol):
    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def in_process(self) -> bool:
        """Whether the workers share the driver's process."""

    def spawn[H: Handle](self, kind: type[H], name: str, place: Place, threads: int) -> H:
        """Make a host for one worker, in place of any earlier one of that name, and return a handle on it."""

    async def share[T](self, value: T) -> T:
        """Return what to pass to handles in place of `value`. It is serialised once, and goes to each node once."""


class InProcessCluster:
    in_process = True

    def __init__(self, timeout_s: float, cleanup: AsyncExitStack) -> None:
        self.nodes = [survey()]
        self._timeout_s = timeout_s
        self._cleanup = cleanup

    def spawn[H: Handle](self, kind: type[H], name: str, place: Place, threads: int) -> H:
        host = WorkerHost()
        self._cleanup.callback(host.close)
        return kind(name, place, host.call, self._timeout_s)

    async def share[T](self, value: T) -> T:
        return value


async def reserve_cluster(
    config: ClusterConfig, policy: PolicyConfig, children: Children, cleanup: AsyncExitStack
) -> Cluster:
    """Reserve the run's nodes until `cleanup` closes, which also ends every worker on them."""
    if config.num_nodes > 1 and not ray_address():
        raise InputError("cluster.num_nodes: set RAY_ADDRESS to a running Ray cluster, as tools/ray.sub does")
    if not await _needs_ray(config, policy):
        return InProcessCluster(config.worker_timeout_s, cleanup)
    await in_thread(importlib.import_module, "nemo_rl.workers.ray_cluster")  # Ray's import would block the loop.
    from nemo_rl.workers.ray_cluster import reserve_on_ray

    return await reserve_on_ray(config, policy, children, cleanup)


async def _needs_ray(config: ClusterConfig, policy: PolicyConfig) -> bool:
    """Say whether the run is more than one trainer and one colocated engine on this machine's CPU."""
    gpus = await in_thread(count_gpus) if config.gpus_per_node is None else config.gpus_per_node
    has_several = (policy.num_workers or 1) > 1 or (policy.generation.num_replicas or 1) > 1
    return bool(ray_address()) or gpus > 0 or has_several or not policy.generation.colocated.enabled
