"""Decides what runs where, and with how much memory: every setting that a recipe may leave null."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nemo_rl.config.schema import Config
from nemo_rl.errors import InputError
from nemo_rl.placement.activations import token_bytes
from nemo_rl.placement.census import Census
from nemo_rl.placement.judges import Judges, judges_on_a_cpu, judges_on_gpus
from nemo_rl.placement.layouts import data_parallel_size
from nemo_rl.placement.memory import GIB, running_sequences
from nemo_rl.placement.nodes import Node
from nemo_rl.placement.places import Place, divide
from nemo_rl.placement.savings import Choice, Room, choose
from nemo_rl.placement.sharing import Sharing
from nemo_rl.types import EngineSpec, ModelInfo, PolicySpec

_CPU_RUN_EXTRA = 5 * GIB  # activations, caches, and the processes of the driver, the workers and Gym


@dataclass(frozen=True)
class Plan:
    ranks: list[tuple[PolicySpec, Place]]
    replicas: list[tuple[EngineSpec, Place]]
    dp_size: int  # data-parallel size
    micro_batch_tokens: int
    offload: bool  # whether trainer and engines take turns in GPU memory
    contended: bool = False  # whether both stay on the same GPUs, which either can keep busy
    judges: list[tuple[EngineSpec, Place]] = field(default_factory=list)
    trainer_bytes: int = 0  # expected on a GPU that trains, at the peak
    engine_bytes: int = 0  # expected on a GPU that generates, for all its replicas
    peak_bytes: int = 0  # expected on any one GPU
    choice: Choice | None = None  # the estimates behind a plan for GPUs


def make_plan(
    config: Config, model: ModelInfo, nodes: Sequence[Node], judge: ModelInfo | None = None, *, trains: bool = True
) -> Plan:
    """Plan a run, with the `judge` that it serves, if any. Unless it `trains`, no room is left for the ranks."""
    census = Census.of(model)
    judge_census = Census.of(judge) if judge else None
    training, generating = divide(config.policy, config.cluster, nodes, model)
    if not training[0].gpus:
        return _plan_on_cpus(config, census, nodes, training, generating, judge_census)
    room = find_room(config, nodes, training if trains else [], generating, judge_census)
    choice = choose(config, census, room)
    memory = choice.memory
    is_left_open = config.policy.generation.colocated.offload is None
    if config.grpo.lag and is_left_open and memory.sharing is Sharing.TOGETHER and memory.least > memory.budget:
        raise InputError(
            "grpo.async_grpo.enabled: trainer and engines do not fit on a GPU together; set "
            "policy.generation.colocated.enabled=false, or .offload=false to try anyway"
        )
    return _plan_on_gpus(choice, model, nodes, training, room)


def find_room(
    config: Config, nodes: Sequence[Node], training: Sequence[Place], generating: Sequence[Place], judge: Census | None
) -> Room:
    """Measure what a run on GPUs has, and place its judge."""
    cluster = config.cluster
    gpus = [nodes[place.node].gpus[index] for place in (*training, *generating) for index in place.gpus]
    gpu_budget = int(min((cluster.gpu_memory_gib or math.inf) * GIB, *(gpu.free for gpu in gpus)))
    gpu_bytes = max(gpu.total for gpu in gpus)
    host_budget = min((cluster.host_memory_gib or math.inf) * GIB, *(node.memory or math.inf for node in nodes))
    judges = Judges()
    if judge and config.judge.on_cpu:
        judges = judges_on_a_cpu(config, judge)
    elif judge:
        judges = judges_on_gpus(config, judge, generating, gpu_budget, gpu_bytes)
    return Room(training, generating, gpu_budget, gpu_bytes, host_budget, nodes[0].cores, judges)


def _plan_on_cpus(
    config: Config,
    census: Census,
    nodes: Sequence[Node],
    training: Sequence[Place],
    generating: Sequence[Place],
    judge: Census | None,
) -> Plan:
    policy = config.policy
    if policy.generation.backend == "vllm":
        raise InputError("policy.generation.backend: vllm needs an NVIDIA GPU; use torch")
    precision = policy.precision or "float32"
    engine = EngineSpec(config, census.model, "cpu", precision)
    replicas = _replicas(engine, generating, policy.generation.num_replicas or len(generating))
    # With LoRA, the merged weights would be made whole, and then copied.
    in_background = not policy.lora_cfg.enabled and _has_room_for_a_snapshot(config, census, nodes, len(replicas))
    rank = PolicySpec(config, census.model, "cpu", precision, saves_in_background=in_background)
    return Plan(
        ranks=_ranks(rank, nodes, training),
        replicas=replicas,
        dp_size=data_parallel_size(policy.megatron_cfg, len(training)),
        micro_batch_tokens=policy.sequence_packing.train_mb_tokens or max(GIB // token_bytes(census, 4), 256),
        offload=bool(policy.generation.colocated.offload),
        judges=judges_on_a_cpu(config, judge).replicas if judge else [],
    )


def _has_room_for_a_snapshot(config: Config, census: Census, nodes: Sequence[Node], replicas: int) -> bool:
    """Say whether a run on CPUs can keep a copy of its weights and optimizer, all in float32, beside what it needs."""
    saved = 1 + len(config.policy.optimizer.state_names)
    gradients = 1
    reference = config.loss_fn.reference_policy_kl_penalty > 0
    needed = 4 * census.size * (2 * saved + gradients + reference + replicas) / len(nodes) + _CPU_RUN_EXTRA
    allowed = config.cluster.host_memory_gib
    return needed <= (allowed * GIB if allowed else min(node.memory or math.inf for node in nodes))


def _plan_on_gpus(
    choice: Choice, model: ModelInfo, nodes: Sequence[Node], training: Sequence[Place], room: Room
) -> Plan:
    config = choice.config
    policy = config.policy
    memory = choice.memory
    precision = policy.precision or "bfloat16"
    count = policy.generation.num_replicas or memory.replicas * len(room.generating)
    cache = memory.cache_bytes()
    tokens = policy.sequence_packing.train_mb_tokens or memory.micro_batch_tokens(cache)
    logits = memory.kept_logits(tokens, cache)
    rank = PolicySpec(
        config,
        model,
        "cuda",
        precision,
        memory_bytes=memory.budget - memory.beside_trainer(cache) - GIB if config.cluster.gpu_memory_gib else None,
        stays_on_gpu=memory.sharing is Sharing.TURNS_IN_PLACE,
        saves_in_background=choice.saves_in_background,
        kept_targets=memory.trainer.most_tokens(tokens) if logits else 0,
    )
    engine = EngineSpec(
        config,
        model,
        "cuda",
        precision,
        max_sequences=memory.engine.sequences(running_sequences(config.grpo.in_flight, count), cache),
        kv_bytes=cache,
        memory_share=memory.engine.share(cache, room.gpu_bytes),
        sleeps=memory.sharing.takes_turns,
    )
    return Plan(
        ranks=_ranks(rank, nodes, training),
        replicas=_replicas(engine, room.generating, count),
        dp_size=data_parallel_size(policy.megatron_cfg, len(training)),
        micro_batch_tokens=tokens,
        offload=memory.sharing.takes_turns,
        contended=memory.sharing is Sharing.TOGETHER and _keeps_a_gpu_busy(config, model),
        judges=room.judges.replicas,
        trainer_bytes=memory.trainer.peak(tokens) + logits,
        engine_bytes=memory.engine_bytes(cache),
        peak_bytes=memory.peak(tokens, cache, logits),
        choice=choice,
    )


def _keeps_a_gpu_busy(config: Config, model: ModelInfo) -> bool:
    """Say whether generation does. A small model, or one without CUDA graphs, mostly waits for Python."""
    generation = config.policy.generation
    return generation.backend == "vllm" and not generation.vllm_cfg.enforce_eager and model.num_parameters >= 1e9


def _ranks(like: PolicySpec, nodes: Sequence[Node], places: Sequence[Place]) -> list[tuple[PolicySpec, Place]]:
    return [
        (replace(like, rank=rank, world_size=len(places), address=nodes[place.node].address), place)
        for rank, place in enumerate(places)
    ]


def _replicas(spec: EngineSpec, places: Sequence[Place], count: int) -> list[tuple[EngineSpec, Place]]:
    return [(spec, places[index % len(places)]) for index in range(count)]
