"""What runs where, and with how much memory: every setting that a recipe may leave null."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass

from nemo_rl.config.schema import Config
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.types import EngineSpec, ModelInfo, PolicySpec

GIB = 2**30
_TRAINER_EXTRA = 3 * GIB  # CUDA's context, the head's chunk and the weight bucket
_ENGINE_EXTRA = 2 * GIB  # context, graphs and activations
_MAX_ACTIVATIONS = 24 * GIB  # A larger micro-batch is no faster.


@dataclass(frozen=True)
class Gpu:
    free: int
    total: int


@dataclass(frozen=True)
class Plan:
    ranks: list[tuple[PolicySpec, int | None]]  # each with the index of its GPU
    replicas: list[tuple[EngineSpec, int | None]]
    num_gpus: int
    num_shares: int  # data-parallel size
    micro_batch_tokens: int
    in_process: bool
    broadcast: bool  # whether weights must be sent, and not just read in place
    offload: bool


def find_gpus(config: Config) -> list[Gpu]:
    import torch

    if config.cluster.gpus_per_node == 0 or not torch.cuda.device_count():
        return []
    # In a child, so that the driver never holds GPU memory.
    code = "import torch; print([list(torch.cuda.mem_get_info(i)) for i in range(torch.cuda.device_count())])"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=600)
    if result.returncode:
        raise ComponentError("GPU", f"found, but not usable (cluster.gpus_per_node=0 takes the CPU):\n{result.stderr}")
    return [Gpu(*memory) for memory in json.loads(result.stdout.splitlines()[-1])]


def make_plan(config: Config, model: ModelInfo, gpus: list[Gpu]) -> Plan:
    policy, generation = config.policy, config.policy.generation
    if not gpus:
        return _on_cpu(config, model)
    training, generating = _divide(config, len(gpus))
    used = max(*training, *generating) + 1
    memory = _Memory(config, model, gpus[:used], len(training), len(generating))
    per_gpu = math.ceil((generation.num_replicas or 0) / len(generating)) or memory.best_replicas()
    count = generation.num_replicas or per_gpu * len(generating)
    if per_gpu > 1 and not generation.colocated.enabled:
        raise InputError("policy.generation.num_replicas: at most one for each GPU unless colocated")
    offload = generation.colocated.offload
    if offload is None:
        offload = generation.colocated.enabled and not memory.fits(per_gpu)
    if offload and config.grpo.lag:
        raise InputError(
            "grpo.async_grpo.enabled: trainer and engines do not fit on a GPU together; set "
            "policy.generation.colocated.enabled=false, or .offload=false to try anyway"
        )
    kv_bytes, tokens = memory.split(per_gpu, shared=generation.colocated.enabled and not offload)
    precision = policy.precision or "bfloat16"
    share = (memory.engine + kv_bytes) / gpus[0].total
    engine = EngineSpec(config, model, "cuda", precision, _max_sequences(config, count), kv_bytes, share, offload)
    beside = per_gpu * (memory.engine + kv_bytes) if generation.colocated.enabled and not offload else 0
    cap = memory.budget - beside - GIB if config.cluster.gpu_memory_gib else None
    return Plan(
        ranks=[(PolicySpec(config, model, "cuda", precision, i, len(training), cap), i) for i in training],
        replicas=[(engine, generating[i % len(generating)]) for i in range(count)],
        num_gpus=used,
        num_shares=_shares(config, len(training)),
        micro_batch_tokens=policy.sequence_packing.train_mb_tokens or tokens,
        in_process=False,
        broadcast=not generation.colocated.enabled,
        offload=offload,
    )


def _on_cpu(config: Config, model: ModelInfo) -> Plan:
    policy, generation = config.policy, config.policy.generation
    if generation.backend == "vllm":
        raise InputError("policy.generation.backend: vllm needs an NVIDIA GPU; use torch")
    if config.cluster.gpus_per_node:
        raise InputError("cluster.gpus_per_node: no GPU is visible; 0 or null takes the CPU")
    precision, ranks, replicas = policy.precision or "float32", policy.num_workers or 1, generation.num_replicas or 1
    in_process = ranks == replicas == 1 and generation.colocated.enabled
    return Plan(
        ranks=[(PolicySpec(config, model, "cpu", precision, rank, ranks), None) for rank in range(ranks)],
        replicas=[(EngineSpec(config, model, "cpu", precision), None)] * replicas,
        num_gpus=0,
        num_shares=_shares(config, ranks),
        micro_batch_tokens=policy.sequence_packing.train_mb_tokens or max(GIB // _token_bytes(model, 4), 256),
        in_process=in_process,
        broadcast=not in_process,
        offload=bool(generation.colocated.offload),
    )


def _divide(config: Config, visible: int) -> tuple[range, range]:
    """The GPUs that train, and those that generate."""
    colocated, workers = config.policy.generation.colocated, config.policy.num_workers
    total = config.cluster.gpus_per_node or (workers if colocated.enabled else None) or visible
    if total > visible:
        raise InputError(f"cluster.gpus_per_node, policy.num_workers: {total} GPUs are wanted, and {visible} visible")
    apart = (
        0 if colocated.enabled else colocated.resources.gpus_per_node or (total - workers if workers else total // 2)
    )
    if not colocated.enabled and not 0 < apart < total:
        raise InputError(f"policy.generation.colocated.enabled: {total} GPUs cannot be divided that way")
    if workers not in (None, total - apart):
        raise InputError(f"policy.num_workers: training has {total - apart} GPUs, and needs one rank on each")
    return range(total - apart), range(total - apart if apart else 0, total)


def _shares(config: Config, ranks: int) -> int:
    megatron = config.policy.megatron_cfg
    shares, rest = divmod(ranks, megatron.tensor_model_parallel_size * megatron.pipeline_model_parallel_size)
    if rest:
        raise InputError(f"policy.megatron_cfg: tensor times pipeline parallel size must divide the {ranks} ranks")
    return shares


def _in_flight(config: Config) -> int:
    return config.grpo.num_prompts_per_step * config.grpo.num_generations_per_prompt * (config.grpo.lag + 1)


def _max_sequences(config: Config, replicas: int) -> int:
    return min(max(math.ceil(_in_flight(config) / replicas / 64) * 64, 128), 1024)


def _token_bytes(model: ModelInfo, width: int) -> int:
    """The activations that one token keeps for the backward pass."""
    return len(model.windows) * (12 * model.hidden_size + 3 * model.intermediate_size + 8 * model.kv_size) * width


class _Memory:
    """Estimates for one GPU, in bytes."""

    def __init__(self, config: Config, model: ModelInfo, gpus: list[Gpu], ranks: int, generating: int) -> None:
        self._config, self._model, self._generating = config, model, generating
        policy, megatron = config.policy, config.policy.megatron_cfg
        width, size = 4 if policy.precision == "float32" else 2, model.num_parameters
        self._total = gpus[0].total
        self.budget = int(min(min(gpu.free for gpu in gpus), (config.cluster.gpu_memory_gib or math.inf) * GIB))
        self.engine = size * width + _ENGINE_EXTRA

        split = ranks // _shares(config, ranks)
        has_reference = config.loss_fn.reference_policy_kl_penalty > 0
        if policy.backend == "megatron":  # weights and gradients on every share; the optimizer divided among them
            states = size * (width + 4 + width * has_reference) // split + size * 12 // ranks
        else:  # all divided, and autocast's copy of the weights
            states = size * (16 + 4 * has_reference) // ranks + size * width
        self._trainer = states + _TRAINER_EXTRA
        self._token = _token_bytes(model, width) // megatron.tensor_model_parallel_size
        if megatron.activation_checkpointing:
            self._token = 2 * self._token // len(model.windows) + len(model.windows) * model.hidden_size * width

        context, kv_token = policy.max_total_sequence_length, 2 * len(model.windows) * model.kv_size * width
        own = policy.max_new_tokens if config.env.name == "python" else context  # Only Gym plays several turns.
        each = min(own + context / config.grpo.num_generations_per_prompt, context)
        self._kv_wanted = int(_in_flight(config) * each * kv_token / generating)
        self._kv_least = 2 * (context + 16) * kv_token
        self._least_tokens = policy.sequence_packing.train_mb_tokens or max(context, 4096)

    def fits(self, replicas: int) -> bool:
        engines = replicas * (self.engine + self._kv_least) + min(self._kv_wanted, self.budget // 8)
        return self._trainer + self._least_tokens * self._token + engines <= self.budget

    def best_replicas(self) -> int:
        """A small model is bound by its engine's CPU loop, so several engines use a GPU better than one."""
        generation = self._config.policy.generation
        if generation.backend != "vllm" or not generation.colocated.enabled:
            return 1
        by_size = 4 if self._model.num_parameters < 1e9 else 2 if self._model.num_parameters < 4e9 else 1
        by_cores = len(os.sched_getaffinity(0)) // (3 * self._generating)
        most = min(by_size, by_cores, _in_flight(self._config) // (64 * self._generating))
        return next((count for count in range(most, 1, -1) if self.fits(count)), 1)

    def split(self, replicas: int, shared: bool) -> tuple[int, int]:
        """Each replica's KV cache, and the tokens of a micro-batch."""
        usable = int(self.budget * 0.95)
        spare = usable - replicas * self.engine - (self._trainer + self._least_tokens * self._token if shared else GIB)
        kv = min(self._kv_wanted, spare * 2 // 3 if shared else spare)
        if share := self._config.policy.generation.vllm_cfg.gpu_memory_utilization:
            kv = int(min(share * self._total, usable)) - replicas * self.engine
        kv = max(kv // replicas, self._kv_least, GIB // 4)
        room = usable - self._trainer - (replicas * (self.engine + kv) if shared else replicas * GIB)
        return kv, min(max(min(room, _MAX_ACTIVATIONS) // self._token, 1024), 65536)
