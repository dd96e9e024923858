"""Says whether a run fits the cluster that its config describes, from the model's `config.json` alone."""

from collections.abc import Sequence

from nemo_rl.commands.finding import Finding
from nemo_rl.config.schema import ClusterConfig, Config, PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.placement.advice import describe_gpus, describe_savings, describe_shortage, propose_layout
from nemo_rl.placement.layouts import LayoutError
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node, count_gpus, host_memory
from nemo_rl.placement.plan import make_plan
from nemo_rl.types import ModelInfo

_ASSUMED_GPU_GIB = 79  # an H100's
_ASSUMED_CORES_PER_GPU = 16
_GPU = "GPU memory"
_HOST = "host memory"


def check_memory(config: Config) -> dict[str, Finding]:
    """Return findings by topic. They are for the config's nodes, since the machine that checks seldom trains."""
    from nemo_rl.models.files import read_shape  # It imports torch.

    model = read_shape(config.policy)
    judge = read_shape(config.for_judge().policy, "judge.model_name") if config.judge.is_served else None
    nodes = [_assumed_node(config.cluster, config.policy)] * config.cluster.num_nodes
    try:
        plan = make_plan(config, model, nodes, judge)
    except LayoutError as error:
        return {_GPU: Finding(f"{error}{_proposal(config, model, nodes, judge)}", "PROBLEM")}
    except InputError as error:
        return {_GPU: Finding(str(error), "PROBLEM")}
    choice = plan.choice
    if not choice:
        return {_GPU: Finding("none; this trains on the CPU")}
    if choice.fullness > 1:
        text = f"this layout {describe_shortage(choice)}.{_proposal(config, model, nodes, judge)}"
        return {_GPU if choice.memory.least > choice.memory.budget else _HOST: Finding(text, "PROBLEM")}
    host = f"about {choice.host_bytes / GIB:.0f} GiB on the fullest node, before rewards and Gym"
    if not (config.cluster.host_memory_gib or nodes[0].memory):
        host += "; cluster.host_memory_gib would plan for less"
    gpus = ". ".join(filter(None, [describe_gpus(plan), describe_savings(config, choice)]))
    return {_GPU: Finding(gpus), _HOST: Finding(host)}


def _proposal(config: Config, model: ModelInfo, nodes: Sequence[Node], judge: ModelInfo | None) -> str:
    if not nodes[0].gpus:
        return ""
    try:
        return f"\n{propose_layout(config, model, nodes, judge)}"
    except InputError:  # The fault is one that no layout of the policy mends, and it has been named.
        return ""


def _assumed_node(cluster: ClusterConfig, policy: PolicyConfig) -> Node:
    size = int((cluster.gpu_memory_gib or _ASSUMED_GPU_GIB) * GIB)
    count = _gpus_per_node(cluster, policy)
    gpu = Gpu("", size, max(size, _ASSUMED_GPU_GIB * GIB))
    is_this_machine = cluster.num_nodes == 1 and 0 < count <= count_gpus() and not cluster.host_memory_gib
    memory = host_memory() if is_this_machine else None
    return Node(_ASSUMED_CORES_PER_GPU * max(count, 1), (gpu,) * count, memory=memory)


def _gpus_per_node(cluster: ClusterConfig, policy: PolicyConfig) -> int:
    """Take the config's number, or else this machine's, or else as many as a back end for GPUs would need."""
    if cluster.gpus_per_node is not None:
        return cluster.gpus_per_node
    if visible := count_gpus():
        return visible
    needs_gpus = policy.backend == "megatron" or policy.generation.backend == "vllm"
    return (policy.num_workers or 1) if needs_gpus else 0
