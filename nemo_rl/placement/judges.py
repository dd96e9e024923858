"""Where a served judge runs, and with how much memory. It never sleeps, so the others get what it leaves."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl.config.schema import Config
from nemo_rl.placement.census import Census
from nemo_rl.placement.layouts import require_judge_layout
from nemo_rl.placement.memory import engine_memory, running_sequences
from nemo_rl.placement.places import Place, in_teams
from nemo_rl.types import EngineSpec

_CACHE_SHARE = 0.1  # of a GPU, at the most, unless the user gives it more


@dataclass(frozen=True)
class Judges:
    replicas: list[tuple[EngineSpec, Place]] = field(default_factory=list)
    gpu_bytes: int = 0  # on the fullest GPU
    host_bytes: int = 0  # of weights, on the first node


def judges_on_a_cpu(config: Config, judge: Census) -> Judges:
    count = config.judge.num_replicas
    spec = EngineSpec(config.for_judge(), judge.model, "cpu", "float32")
    return Judges([(spec, Place(0))] * count, host_bytes=int(4 * judge.size * count))


def judges_on_gpus(config: Config, judge: Census, generating: Sequence[Place], budget: int, gpu_bytes: int) -> Judges:
    """Put the replicas on the last GPUs that generate. `budget` is what a run may use of a GPU's `gpu_bytes`."""
    vllm = config.judge.vllm_cfg
    gpus = [Place(place.node, (gpu,)) for place in generating for gpu in place.gpus]
    require_judge_layout(vllm, judge.model, list(Counter(place.node for place in gpus).values()))
    teams = in_teams(gpus, vllm.gpus)[::-1]
    count = config.judge.num_replicas
    per_gpu = math.ceil(count / len(teams))

    # No two of its prompts need have anything in common.
    own = config.for_judge()
    memory = engine_memory(own.changed({"policy.generation.max_new_tokens": None}), judge, places=count)
    cache = min(memory.wanted_cache, budget * _CACHE_SHARE / per_gpu)
    if vllm.gpu_memory_utilization:
        cache = vllm.gpu_memory_utilization * gpu_bytes / per_gpu - memory.loaded
    kv_bytes = max(int(cache), memory.least_cache)
    spec = EngineSpec(
        own,
        judge.model,
        "cuda",
        own.policy.precision or "bfloat16",
        max_sequences=memory.sequences(running_sequences(config.grpo.in_flight, count), kv_bytes),
        kv_bytes=kv_bytes,
        memory_share=memory.share(kv_bytes, gpu_bytes),
    )
    return Judges([(spec, teams[index % len(teams)]) for index in range(count)], per_gpu * (memory.loaded + kv_bytes))
