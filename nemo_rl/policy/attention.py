"""Attention over packed spans, in which a span's keys and values serve all the spans that continue it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from nemo_rl.algorithm.masks import MaskTable
from nemo_rl.kernels import HEAD_WIDTHS
from nemo_rl.kernels.tree_blocks import TreeBlocks
from nemo_rl.types import Ints, MicroBatch
from nemo_rl.upload import upload

# For torch's kernels, each span gets a copy of the keys and values that it sees. In a deep tree those would outgrow all
# other activations, so past this many for each token, they are made for some spans at a time, and twice.
MAX_KEY_COPIES = 16


@dataclass(eq=False)
class _Run:
    """Consecutive spans that one kernel takes."""

    key_index: Tensor | None  # for each span in turn, its prefixes' tokens and then its own; None if none is shared
    query_offsets: Tensor  # [spans + 1]
    key_offsets: Tensor
    query_lengths: list[int]
    key_lengths: list[int]


@dataclass(eq=False)  # If it were frozen, torch would compile the layers anew for each number of spans.
class Layout:
    """A micro-batch on its device."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    sources: Tensor  # [N]
    targets: Tensor  # [N]
    masks: MaskTable | None  # of the targets, if any was sampled under a grammar
    span_prefixes: list[int]
    query_lengths: list[int]
    has_kernels: bool  # whether ours may run

    @staticmethod
    def of(batch: MicroBatch, device: torch.device, has_kernels: bool = False) -> "Layout":
        return Layout(
            token_ids=upload(batch.token_ids, device, torch.int64),
            positions=upload(batch.positions, device, torch.int64),
            sources=upload(batch.sources, device, torch.int64),
            targets=upload(batch.targets, device, torch.int64),
            masks=None if batch.masks is None else MaskTable.of(batch.masks.tolist(), device),
            span_prefixes=batch.span_prefixes.tolist(),
            query_lengths=batch.span_lengths.tolist(),
            has_kernels=has_kernels,
        )

    @cached_property
    def blocks(self) -> TreeBlocks:
        """What our kernel needs."""
        return TreeBlocks.of(np.array(self.query_lengths), np.array(self.span_prefixes), self.token_ids.device)

    @cached_property
    def runs(self) -> list[_Run]:
        """What torch's kernels need."""
        device = self.token_ids.device

        def run(spans: slice) -> _Run:
            query_lengths = self.query_lengths[spans]
            key_lengths = [len(each) for each in seen[spans]]
            return _Run(
                key_index=upload(np.concatenate(seen[spans]), device) if max(self.span_prefixes) >= 0 else None,
                query_offsets=upload(np.cumsum([0, *query_lengths]), device, torch.int32),
                key_offsets=upload(np.cumsum([0, *key_lengths]), device, torch.int32),
                query_lengths=query_lengths,
                key_lengths=key_lengths,
            )

        seen = _tokens_seen(self.query_lengths, self.span_prefixes)
        return [run(spans) for spans in _runs_of_spans(seen, MAX_KEY_COPIES * len(self.token_ids))]


def _tokens_seen(lengths: list[int], prefixes: list[int]) -> list[Ints]:
    seen: list[Ints] = []
    for end, length, prefix in zip(accumulate(lengths), lengths, prefixes, strict=True):
        own = np.arange(end - length, end)
        seen.append(own if prefix < 0 else np.concatenate([seen[prefix], own]))
    return seen


def _runs_of_spans(seen: list[Ints], max_keys: int) -> Iterator[slice]:
    first = 0
    keys = 0
    for span, tokens in enumerate(seen):
        if keys + len(tokens) > max_keys:
            yield slice(first, span)
            first = span
            keys = 0
        keys += len(tokens)
    yield slice(first, len(seen))


@torch.compiler.disable
def attend(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, window: int | None
) -> Tensor:
    """Attend within each span and to its prefixes. Tensors are [T, heads, width].

    Keys and values may have fewer heads than the queries, and values may be narrower.
    """
    width = value.shape[-1]
    if width < key.shape[-1]:  # The fused kernels take only one width.
        value = pad(value, (0, key.shape[-1] - width))
    if layout.has_kernels and key.shape[-1] in HEAD_WIDTHS and not window:
        from nemo_rl.kernels.tree_attention import tree_attention

        return tree_attention(query, key, value, layout.blocks, scale)[..., :width]
    attend_run = partial(_attend_run, scale=scale, window=window)
    if len(layout.runs) == 1:
        return attend_run(query, key, value, layout.runs[0])[..., :width]
    queries = query.split([sum(run.query_lengths) for run in layout.runs])
    outputs = [
        checkpoint(attend_run, own, key, value, run, use_reentrant=False, preserve_rng_state=False)
        for own, run in zip(queries, layout.runs, strict=True)
    ]
    return torch.cat(outputs)[..., :width]


def _attend_run(
    query: Tensor, key: Tensor, value: Tensor, run: _Run, scale: float | None, window: int | None
) -> Tensor:
    if run.key_index is not None:
        key = key.index_select(0, run.key_index)
        value = value.index_select(0, run.key_index)
    if query.is_cuda and query.dtype != torch.float32:
        # Its causal mask is aligned bottom right, so a span sees the whole of what stands in front of its own keys.
        offsets = (run.query_offsets, run.key_offsets, max(run.query_lengths), max(run.key_lengths))
        output = varlen_attn(query, key, value, *offsets, scale=scale, window_size=(window - 1 if window else -1, 0))
        assert isinstance(output, Tensor)
        return output
    queries = query.split(run.query_lengths)
    keys = key.split(run.key_lengths)
    values = value.split(run.key_lengths)
    return torch.cat([_attend_span(q, k, v, scale, window) for q, k, v in zip(queries, keys, values, strict=True)])


def _attend_span(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    def attention(query: Tensor, **masking: Any) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
        return scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **masking)[0].transpose(0, 1)

    if len(key) == len(query) and not window:
        return attention(query, is_causal=True)
    # With the queries in reverse, each row of the mask is the row above, shifted by one. So the mask can be a view of
    # one line of numbers, where a matrix would take memory that is quadratic in the length.
    line = torch.full((len(key) + len(query) - 1,), -torch.inf, dtype=query.dtype, device=query.device)
    line[max(len(key) - window, 0) if window else 0 : len(key)] = 0
    return attention(query.flip(0), attn_mask=line.as_strided((len(query), len(key)), (1, 1))).flip(0)
