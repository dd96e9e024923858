"""Which nodes and GPUs train, and which generate."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from nemo_rl.config.schema import ClusterConfig, PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.placement.layouts import require_layouts
from nemo_rl.placement.nodes import Node
from nemo_rl.types import ModelInfo


@dataclass(frozen=True)
class Place:
    node: int
    gpus: tuple[int, ...] = ()  # indices among the node's


def ray_address() -> str | None:
    """Return the address of the running Ray cluster to use, if there is one."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def divide(
    policy: PolicyConfig, cluster: ClusterConfig, nodes: Sequence[Node], model: ModelInfo | None = None
) -> tuple[list[Place], list[Place]]:
    """Return a place for each training rank, and the places that engine replicas take in turn.

    A parallel layout is refused if it does not suit those places, or the model if that is known.
    """
    on_gpus = bool(nodes[0].gpus)
    if on_gpus:
        places = [Place(index, (gpu,)) for index, node in enumerate(nodes) for gpu in range(len(node.gpus))]
    else:
        places = [Place(index) for index in range(len(nodes))]

    if policy.generation.colocated.enabled or (len(nodes) == 1 and not on_gpus):
        training = places[: policy.num_workers] if cluster.gpus_per_node is None else places
        generating = training
    else:
        apart = _count_generating(policy, nodes, len(places))
        training = places[:-apart]
        generating = places[-apart:]

    if not on_gpus:
        ranks = policy.num_workers or len(training)
        require_layouts(policy, model, ranks, engine_gpus=[])
        return [training[rank * len(training) // ranks] for rank in range(ranks)], generating
    if policy.num_workers not in (None, len(training)):
        raise InputError(f"policy.num_workers: training has {len(training)} GPUs, and needs one rank on each")
    require_layouts(policy, model, len(training), list(Counter(place.node for place in generating).values()))
    return training, in_teams(generating, policy.generation.vllm_cfg.gpus)


def _count_generating(policy: PolicyConfig, nodes: Sequence[Node], total: int) -> int:
    """Count the places, from the end, that only generate."""
    resources = policy.generation.colocated.resources
    if len(nodes) > 1:
        if resources.gpus_per_node not in (None, len(nodes[0].gpus)):
            raise InputError("policy.generation.colocated.resources.gpus_per_node: generation takes whole nodes")
        count = (resources.num_nodes or len(nodes) // 2) * (total // len(nodes))
    elif resources.gpus_per_node:
        count = resources.gpus_per_node
    else:
        count = total - policy.num_workers if policy.num_workers else total // 2
    if not 0 < count < total:
        raise InputError("policy.generation.colocated.enabled: training and generation each need a GPU or a node")
    return count


def in_teams(places: Sequence[Place], size: int) -> list[Place]:
    """Join single GPUs into places of `size` GPUs, each on one node."""
    return [Place(team[0].node, tuple(place.gpus[0] for place in team)) for team in batched(places, size)]
