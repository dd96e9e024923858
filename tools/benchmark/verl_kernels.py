"""Stand-ins for the two kernels that verl takes from flash-attn, which has to be compiled for each version of torch."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_CAUSAL = (-1, 0)  # as a window: all to the left, and nothing to the right


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    position_ids: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend within each sequence of one packed row, with torch's own build of FlashAttention 2.

    As transformers wants it, the inputs are [1, heads, T, width] and the output is [1, T, heads, width].
    """
    if len(query) != 1 or sliding_window:
        raise ValueError("Packed attention needs verl's use_remove_padding, and a model without a sliding window.")
    offsets, longest = _sequences(position_ids)
    by_token = (each.squeeze(0).transpose(0, 1).to(value.dtype).contiguous() for each in (query, key, value))
    output = varlen_attn(*by_token, offsets, offsets, longest, longest, scale=scaling, window_size=_CAUSAL)
    return output.unsqueeze(0), None


@lru_cache(maxsize=1)  # It waits for the GPU, and all the layers of a pass ask with the same tensor.
def _sequences(position_ids: Tensor) -> tuple[Tensor, int]:
    """Return the offsets of the sequences, [sequences + 1], and the greatest length."""
    is_boundary = torch.nn.functional.pad(position_ids.flatten(), (0, 1)) == 0
    offsets = is_boundary.nonzero().flatten().int()
    return offsets, int(offsets.diff().max())


@torch.compile(dynamic=True)
def label_logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each label's logprob in float32, [T], from logits [T, vocabulary] and labels [T].

    Compiled, it makes no float32 copy of the logits. The gradient of a mask fuses, where that of `gather` would not.
    """
    logits = logits.float()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)
    return logits.where(is_label, 0).sum(1) - logits.logsumexp(1)
