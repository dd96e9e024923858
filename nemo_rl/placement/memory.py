"""Estimates of what a training rank and an engine need, in bytes. docs/speed.md compares them with measurements."""

import math
from dataclasses import dataclass
from itertools import pairwise

from nemo_rl.config.schema import Config, PolicyConfig
from nemo_rl.placement.activations import token_bytes_on_a_rank
from nemo_rl.placement.census import Census, Part
from nemo_rl.placement.layouts import vllm_stages

GIB = 2**30
MOST_SEQUENCES = 1024  # that one engine runs at once
FEWEST_TOKENS = 1024  # in a micro-batch
_FEWEST_TOKENS_IN_SYNC = 4096  # Sync would rather take turns than train on tiny micro-batches. Async cannot take turns.
_TRAINER_CONTEXT = 1.25 * GIB  # CUDA's, with its libraries' kernels
_COLLECTIVES = 2 * GIB  # an allowance for NCCL's buffers, in a process that is one of several ranks
_HEAD_CHUNK = 1 * GIB  # its logits and their gradient
_KEPT_HEAD_CHUNK = 1 * GIB  # more, for the gradient of a larger chunk
_OPTIMIZER_PIECES = 1.5 * GIB  # of an offloaded optimizer on their way, in memory that each stream keeps to itself
_BUCKET_ELEMENTS = 2 * 2**28  # both of them, as in weights/transport.py
_ENGINE_CONTEXT = 1.5 * GIB  # CUDA's, and the graphs
_ENGINE_SLACK = 0.06  # of the weights: a larger model has larger graphs, and leaves larger gaps
_PREFILL_TOKENS = 16384  # in one pass of an engine
_SAMPLING_BYTES = 16  # for each logit
_CONVOLUTION_STATE = 8  # an allowance, for each channel of a recurrent layer, for its last few inputs


@dataclass(frozen=True)
class TrainerMemory:
    """What one training rank needs of its GPU, and of the host. The defaults are those of no trainer at all."""

    fixed: int = 0  # CUDA's context and the weight bucket, which never leave the GPU
    state: int = 0  # the weights, and what the optimizer has on the GPU
    gradients: int = 0  # with whatever else an update adds, however small its micro-batches
    per_token: int = 1  # of a micro-batch
    longest_tokens: int = 0  # that a micro-batch may have to take, since a sequence is never cut
    fewest_tokens: int = 0  # that a micro-batch should have room for
    useful_tokens: int = 0  # beyond which a micro-batch is no faster
    step_tokens: int = 0  # the most that a whole step can have
    logits_per_token: int = 0  # if the head can keep them for the backward pass
    on_host: int = 0  # an offloaded optimizer
    snapshot: int = 0  # on the host, while a checkpoint is written

    @property
    def at_rest(self) -> int:
        return self.fixed + self.state

    def peak(self, micro_batch_tokens: int) -> int:
        return self.at_rest + self.gradients + self.most_tokens(micro_batch_tokens) * self.per_token

    def kept_logits(self, micro_batch_tokens: int) -> int:
        logits = self.most_tokens(micro_batch_tokens) * self.logits_per_token
        return logits + _KEPT_HEAD_CHUNK if logits else 0

    def most_tokens(self, micro_batch_tokens: int) -> int:
        return min(max(micro_batch_tokens, self.longest_tokens), self.step_tokens)


@dataclass(frozen=True)
class EngineMemory:
    """What an engine replica needs of each of its GPUs."""

    weights: int
    asleep: int  # what never leaves the GPU
    working: int  # activations and logits
    least_cache: int
    wanted_cache: int  # all replicas on a GPU together, for every rollout in flight
    per_sequence: int  # of the cache, whatever the sequence's length; 0 without recurrent layers
    sleeping_copy: int  # on the host

    @property
    def loaded(self) -> int:
        """All but the KV cache."""
        return self.weights + self.asleep + self.working

    def sequences(self, wanted: int, cache: int) -> int:
        """Limit the sequences that run at once. vLLM does not start without a recurrent state for each of them."""
        return min(wanted, cache // self.per_sequence) if self.per_sequence else wanted

    def share(self, cache: int, gpu_bytes: int) -> float:
        """Return vLLM's `gpu_memory_utilization`.

        Given a cache's size, vLLM only checks that this share is free. By then it has its own context, which therefore
        is left out.
        """
        return min((self.weights + cache) / gpu_bytes, 1.0)


@dataclass(frozen=True)
class _State:
    """The bytes on a rank that follow from the number of parameters."""

    weights: float
    optimizer: float  # what offloading moves to the host
    gradients: float


def trainer_memory(config: Config, census: Census, ranks: int) -> TrainerMemory:
    policy = config.policy
    grpo = config.grpo
    has_reference = config.loss_fn.reference_policy_kl_penalty > 0
    state = (_megatron_state if policy.backend == "megatron" else _torch_state)(policy, census, has_reference, ranks)
    on_host = state.optimizer if policy.optimizer_cpu_offload else 0
    context = policy.max_total_sequence_length
    asked_tokens = policy.sequence_packing.train_mb_tokens
    group_size = grpo.num_generations_per_prompt
    is_a_tree = config.is_one_reply and not census.model.plain_reason
    reply_tokens = min(policy.max_new_tokens, context) if is_a_tree else context
    per_token = token_bytes_on_a_rank(census, _width(policy), policy, group_size)
    # A micro-batch gains from its size until the GPU's work hides Python's, which is late for a small model.
    useful_bytes = (40 if census.size < 2e9 else 24) * GIB
    return TrainerMemory(
        fixed=int(_TRAINER_CONTEXT + _COLLECTIVES * (ranks > 1) + _bucket_bytes(policy, census)),
        state=int(state.weights + state.optimizer - on_host),
        gradients=int(state.gradients + _HEAD_CHUNK + _OPTIMIZER_PIECES * bool(on_host)),
        per_token=per_token,
        longest_tokens=max(asked_tokens or 0, context),
        fewest_tokens=asked_tokens or (FEWEST_TOKENS if grpo.lag else _FEWEST_TOKENS_IN_SYNC),
        useful_tokens=useful_bytes // per_token,
        step_tokens=grpo.num_prompts_per_step * (context + (group_size - 1) * reply_tokens),
        logits_per_token=census.model.vocab_size * _width(policy) if _may_keep_logits(policy) else 0,
        on_host=int(on_host),
        snapshot=int(_saved_bytes(policy, census) / ranks) if config.checkpointing.enabled else 0,
    )


def engine_memory(config: Config, census: Census, places: int) -> EngineMemory:
    """`places` is the number of GPUs, or of teams of GPUs, among which the rollouts are divided."""
    policy = config.policy
    grpo = config.grpo
    model = census.model
    blocks = census.blocks
    width = _width(policy)
    vllm = policy.generation.vllm_cfg
    tp_size = vllm.tensor_parallel_size
    stages = vllm_stages(model.num_layers, vllm.pipeline_parallel_size)
    stage_share = max(map(len, stages)) / model.num_layers
    weights = max(stage.weights.share() for stage in census.stages(stages)) * width / tp_size

    kv_ranks = min(tp_size, model.divisible.kv_heads or tp_size)  # Ranks beyond the key heads repeat them.
    per_token = math.ceil(2 * blocks.attention * model.kv_size * width * stage_share / kv_ranks)
    # A recurrent layer's state is float32. vLLM gives attention pages of that size too, and the last is partly empty.
    page = blocks.recurrent_width * (model.state_size + _CONVOLUTION_STATE) * 4 / tp_size
    per_sequence = math.ceil((blocks.recurrent + blocks.attention) * page * stage_share)
    context = policy.max_total_sequence_length
    unshared_tokens = policy.max_new_tokens if config.is_one_reply and not blocks.recurrent else context
    rollout_tokens = min(unshared_tokens + context / grpo.num_generations_per_prompt, context)

    prefill = 3 * model.intermediate_size / tp_size + (4 + model.experts_per_token) * model.hidden_size
    logits = running_sequences(grpo.in_flight, places) * model.vocab_size
    received = 0 if policy.generation.colocated.enabled else _bucket_bytes(policy, census)
    return EngineMemory(
        weights=int(weights),
        asleep=int(_ENGINE_CONTEXT + _COLLECTIVES * (vllm.gpus > 1) + received),
        working=int(_PREFILL_TOKENS * prefill * width + logits * _SAMPLING_BYTES + weights * _ENGINE_SLACK),
        least_cache=max(2 * ((context + 16) * per_token + per_sequence), GIB // 4),
        wanted_cache=math.floor(grpo.in_flight * (rollout_tokens * per_token + per_sequence) / places),
        per_sequence=per_sequence,
        # vLLM pins each tensor's copy through torch, which rounds its size up to a power of two.
        sleeping_copy=int(weights * (2 if policy.generation.backend == "vllm" else 1)),
    )


def running_sequences(in_flight: int, replicas: int) -> int:
    """Return how many sequences a replica should be able to run at once."""
    return min(max(math.ceil(in_flight / replicas / 64) * 64, 128), MOST_SEQUENCES)


def _may_keep_logits(policy: PolicyConfig) -> bool:
    """Only a compiled head without filters keeps no more than the logits. Those who save memory by hand want none."""
    is_filtered = policy.generation.top_k is not None or policy.generation.top_p < 1
    is_saving = policy.recomputes or policy.sequence_packing.train_mb_tokens
    is_split = policy.megatron_cfg.tensor_model_parallel_size > 1  # Each rank would keep all of them.
    return policy.backend == "megatron" and policy.compile is not False and not (is_filtered or is_saving or is_split)


def _megatron_state(policy: PolicyConfig, census: Census, has_reference: bool, ranks: int) -> _State:
    """Count the fullest stage. Data- and context-parallel ranks repeat weights and gradients, and divide Adam."""
    parallel = policy.megatron_cfg
    width = _width(policy)
    lora = policy.lora_cfg
    pp_size = parallel.pipeline_model_parallel_size
    tp_size = parallel.tensor_model_parallel_size
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    optimizer_width = 4 * (len(policy.optimizer.state_names) + (width < 4))  # In float32 a weight is its own master.
    # One tensor's gradient at a time is made in the weights' precision, and then added to the float32 one.
    layer_experts = max(layer.weights.experts for layer in census.layers) * 2 / 3
    head = census.model.vocab_size * census.model.hidden_size / tp_size
    passing = 2 * max(head, layer_experts / expert_ranks) + 1.5 * head  # Each of the head's chunks leaves a gap too.

    def state_of(stage: Part) -> _State:
        held = stage.weights.share(tp_size, expert_ranks)
        trained = lora.dim * stage.adapter.share(tp_size, expert_ranks) if lora.enabled else held
        in_stage = lora.dim * stage.adapter.share() if lora.enabled else stage.weights.share()
        optimized = in_stage * pp_size / ranks if policy.optimizer.is_adam else trained
        return _State(
            # With an adapter, the reference is the same model without it.
            weights=(held + trained * (lora.enabled or has_reference)) * width,
            optimizer=optimized * optimizer_width,
            gradients=trained * 4 + (0 if lora.enabled else passing * width),
        )

    ends = [math.ceil(census.model.num_layers * stage / pp_size) for stage in range(pp_size + 1)]
    stages = census.stages([range(start, end) for start, end in pairwise(ends)])
    return max(map(state_of, stages), key=lambda state: state.weights + state.optimizer + state.gradients)


def _torch_state(policy: PolicyConfig, census: Census, has_reference: bool, ranks: int) -> _State:
    """FSDP divides all but what it has gathered, and the rounded weights that the backward pass keeps."""
    width = _width(policy)
    size = census.size
    moments = 4 * len(policy.optimizer.state_names)
    layer = max(each.weights.share() for each in census.layers)
    head = census.model.vocab_size * census.model.hidden_size
    gathered = 0.0
    if ranks > 1:  # the embedding, the head and two layers; in the plain layout, all layers at once
        gathered = size if census.model.plain_reason else min(2 * head + 2 * layer, size)
    if policy.lora_cfg.enabled:
        adapter = policy.lora_cfg.dim * census.whole.adapter.share() / ranks
        return _State(size * width / ranks + adapter * 4, adapter * moments, gathered * width + adapter * 4)
    rounded = 0 if width == 4 else head + layer if policy.recomputes else size
    return _State(
        weights=size * 4 * (1 + has_reference) / ranks,
        optimizer=size * moments / ranks,
        gradients=size * 4 / ranks + rounded * width + gathered * 8 + max(head, layer) * (4 + width),
    )


def _saved_bytes(policy: PolicyConfig, census: Census) -> float:
    """Count a checkpoint: the float32 model, with any adapter beside it, and the optimizer's states."""
    states = len(policy.optimizer.state_names)
    if policy.lora_cfg.enabled:
        return 4 * (census.size + policy.lora_cfg.dim * census.whole.adapter.share() * (1 + states))
    return 4 * census.size * (1 + states)


def _bucket_bytes(policy: PolicyConfig, census: Census) -> float:
    return max(census.largest_tensor, min(census.size, _BUCKET_ELEMENTS)) * _width(policy)


def _width(policy: PolicyConfig) -> int:
    return 4 if policy.precision == "float32" else 2
