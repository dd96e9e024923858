"""The real model for `nemo-rl check`: one engine, on the machine that checks, if that can run it."""

import importlib.util
from contextlib import AsyncExitStack
from pathlib import Path

from nemo_rl.commands.engines_alone import WITHOUT_TRAINER, start_engines_alone
from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import Config
from nemo_rl.errors import InputError
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import count_gpus, host_memory
from nemo_rl.placement.places import ray_address
from nemo_rl.processes.children import Children
from nemo_rl.startup import StartedModel, load_model_info
from nemo_rl.workers.cluster import reserve_cluster
from nemo_rl.workers.replicas import Replicas

_FREE_SHARE = 0.9  # A GPU with less free memory has other work, which an engine beside it could starve.
_HOST_SHARE = 0.5


async def start_real_model(
    config: Config, parameters: int, children: Children, cleanup: AsyncExitStack
) -> StartedModel[Replicas]:
    """Start the policy and the judge, which have `parameters` in all. An `InputError` says why they cannot run here."""
    gpus = await in_thread(_count_gpus_needed, config)
    _require_machine(config, gpus, parameters)
    one_engine = {
        "cluster.num_nodes": 1,
        "cluster.gpus_per_node": gpus,
        "policy.generation.num_replicas": 1,
        "judge.num_replicas": 1,
        "grpo.num_prompts_per_step": 1,
    }
    config = config.changed(WITHOUT_TRAINER | one_engine)
    if origin := config.checkpointing.resume_from:
        if not Path(origin, "model").is_dir():
            raise InputError(f"checkpointing.resume_from: {origin} has no model/")
        config = config.changed({"policy.model_name": str(Path(origin, "model"))})
    cluster = await reserve_cluster(config.cluster, config.policy, children, cleanup)
    for gpu in cluster.nodes[0].gpus:
        if gpu.free < _FREE_SHARE * gpu.total and not config.cluster.gpu_memory_gib:
            raise InputError(f"GPU {gpu.id} is in use; cluster.gpu_memory_gib would let the model share it")
    return await start_engines_alone(config, await in_thread(load_model_info, config.policy), cluster)


def _count_gpus_needed(config: Config) -> int:
    generation = config.policy.generation
    per_node = config.cluster.gpus_per_node
    if generation.backend != "vllm" and not (count_gpus() if per_node is None else per_node):
        return 0
    judge = config.judge
    return max(generation.vllm_cfg.gpus, judge.vllm_cfg.gpus if judge.is_served and not judge.on_cpu else 0)


def _require_machine(config: Config, gpus: int, parameters: int) -> None:
    backend = config.policy.generation.backend
    if ray_address():
        raise InputError("RAY_ADDRESS names a cluster, from which `check` takes nothing. `nemo-rl eval` does")
    if gpus and gpus > (visible := count_gpus()):
        raise InputError(
            f"{config.policy.model_name} needs {gpus} GPU{'s' * (gpus > 1)} with policy.generation.backend={backend}, "
            f"and this machine has {visible or 'none'}"
        )
    if not importlib.util.find_spec(backend):
        raise InputError(f"policy.generation.backend: {backend} is not installed")
    if not gpus and 4 * parameters > _HOST_SHARE * host_memory():
        size = f"{4 * parameters / GIB:.0f} of this machine's {host_memory() / GIB:.0f} GiB"
        raise InputError(f"on the CPU, the weights for {config.policy.model_name} would take {size}")
