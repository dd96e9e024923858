"""Estimates of what one token keeps for the backward pass, in bytes."""

from dataclasses import dataclass

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.placement.census import Census

_RECURRENT_BYTES_PER_CHANNEL = 48  # The scan is in float32, whatever the run's precision.
_MOST_KEY_COPIES = 16  # for each token, as in policy/attention.py
_UNEVEN_LOAD = 1.5  # an allowance for the rank whose experts are chosen most, against the mean


@dataclass(frozen=True)
class _BlockBytes:
    """What a token keeps inside one block of each kind, and in the norm before any block."""

    attention: float
    feed_forward: float
    recurrent: float
    norm: float

    def in_all(self, census: Census) -> float:
        blocks = census.blocks
        mixers = blocks.attention * self.attention + blocks.recurrent * self.recurrent
        return mixers + blocks.feed_forward * self.feed_forward + blocks.total * self.norm

    def in_largest_layer(self, census: Census) -> float:
        mixer = max(self.attention, self.recurrent) + self.norm
        feed_forward = self.feed_forward + self.norm
        has_both = census.blocks.total > census.model.num_layers
        return mixer + feed_forward if has_both else max(mixer, feed_forward)


def token_bytes(census: Census, width: int) -> int:
    """Estimate it for the whole model with no fused kernels, at `width` bytes a number."""
    return int(_unfused(census, width).in_all(census))


def token_bytes_on_a_rank(census: Census, width: int, policy: PolicyConfig, group_size: int) -> int:
    """Estimate it on a GPU, with the gradients of the layer that the backward pass is in.

    Pipeline stages save nothing: the first has a share of the layers, but a micro-batch under way for each stage.
    """
    parallel = policy.megatron_cfg
    is_fused = policy.backend == "megatron" and policy.compile is not False
    whole = _fused(census, width, policy, group_size) if is_fused else _unfused(census, width)
    tp_size = parallel.tensor_model_parallel_size
    ranks_between_blocks = tp_size if parallel.sequence_parallel or census.has_experts else 1
    own = _BlockBytes(
        whole.attention / tp_size,
        whole.feed_forward / tp_size,
        whole.recurrent / tp_size,
        whole.norm / ranks_between_blocks,
    )
    layer = own.in_largest_layer(census)
    kept = own.in_all(census)
    if policy.recomputes:  # each layer's input, which under autocast is in float32, and one layer
        input_width = width if policy.backend == "megatron" else 4
        kept = census.model.num_layers * census.model.hidden_size * input_width / ranks_between_blocks + layer
    return max(int(kept + layer) // parallel.context_parallel_size, 1)


def _unfused(census: Census, width: int) -> _BlockBytes:
    model = census.model
    feed_forward = 3 * model.intermediate_size
    if model.experts_per_token:  # An allowance for the copies that go to each expert and back, and are weighted.
        feed_forward += 5 * model.experts_per_token * model.hidden_size + model.intermediate_size
    return _BlockBytes(
        attention=(6 * model.hidden_size + 8 * model.kv_size) * width,
        feed_forward=feed_forward * width,
        recurrent=census.blocks.recurrent_width * _RECURRENT_BYTES_PER_CHANNEL,
        norm=2 * model.hidden_size * width,
    )


def _fused(census: Census, width: int, policy: PolicyConfig, group_size: int) -> _BlockBytes:
    """Count the tensors that compiled Megatron keeps. Each reply to a prompt has a copy of its keys and values."""
    model = census.model
    counts = model.divisible
    queries = model.kv_size * counts.attention_heads // counts.kv_heads if counts.kv_heads else model.hidden_size
    feed_forward = 3.0 * model.intermediate_size * width
    if model.experts_per_token:
        parallel = policy.megatron_cfg
        rows = model.experts_per_token * parallel.expert_tensor_parallel_size * model.hidden_size * width
        load = _UNEVEN_LOAD if parallel.expert_model_parallel_size > 1 else 1
        feed_forward = (feed_forward + rows) * load + 3 * census.blocks.shared_width * width + 4 * model.hidden_size
    return _BlockBytes(
        attention=(3 * queries + 2 * min(group_size, _MOST_KEY_COPIES) * model.kv_size) * width,
        feed_forward=feed_forward,
        recurrent=census.blocks.recurrent_width * _RECURRENT_BYTES_PER_CHANNEL,
        norm=2 * model.hidden_size * width,
    )
