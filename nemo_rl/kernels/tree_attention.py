"""Attention over a tree of tokens, and its gradient. A prefix's keys are read where they are, and never copied.

Each program has one head of one block of tokens. No two add to the same place, so a pass always gives the same bits.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.tree_blocks import BLOCK, TreeBlocks

_BLOCK = tl.constexpr(BLOCK)
_LOG2_E = tl.constexpr(math.log2(math.e))
_VARYING = ["visits_stride", "length"]


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: TreeBlocks, scale: float | None) -> Tensor:
    """Tensors are [T, heads, width]. Keys and values may have fewer heads than the queries."""
    scale = scale or query.shape[2] ** -0.5
    return _TreeAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), tree, scale)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: TreeBlocks, scale: float) -> Tensor:
        length, heads, width = query.shape
        common = (tree.order, tree.reach, length, scale, heads, key.shape[1], width)
        ctx.by_query = (tree.by_query, tree.by_query.stride(0), *common)
        ctx.by_key = (tree.by_key, tree.by_key.stride(0), *common)
        ctx.grid = (heads, len(tree.by_query))
        output = torch.empty_like(query)
        log_sums = query.new_empty(heads, len(tree.order), dtype=torch.float32)
        _forward[ctx.grid](query, key, value, output, log_sums, *ctx.by_query)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        means = torch.empty_like(log_sums)  # of the gradient of a query's shares. The first kernel writes them.
        given = (query, key, value, gradient.contiguous(), log_sums, means)
        to_query = torch.empty_like(query)
        _query_gradient[ctx.grid](*given, output, to_query, *ctx.by_query)
        by_head = query.new_empty(2, *query.shape)
        _key_gradient[ctx.grid](*given, by_head[0], by_head[1], *ctx.by_key)
        to_key, to_value = by_head.unflatten(2, (key.shape[1], -1)).sum(3)
        return to_query, to_key, to_value, None, None


@triton.jit
def _places(
    tensor: tl.tensor, first: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Point to one head of the block of tokens that begins with `first`."""
    tensor += (first.to(tl.int64) * HEADS + head) * WIDTH
    return tensor + (tl.arange(0, _BLOCK)[:, None] * (HEADS * WIDTH) + tl.arange(0, WIDTH))


@triton.jit
def _load(places: tl.tensor, count: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """Load a block, of whose tokens `count` exist. One that needs no mask has them all."""
    return tl.load(places, tl.arange(0, _BLOCK)[:, None] < count, 0.0) if MASKED else tl.load(places)


@triton.jit
def _sees(order: tl.tensor, reach: tl.tensor, query_order: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return (tl.load(order + keys) <= query_order) & (query_order < tl.load(reach + keys))


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    visits: tl.tensor,
    visits_stride: int,
    order: tl.tensor,
    reach: tl.tensor,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    visits += tl.program_id(1) * visits_stride
    first = tl.load(visits) * _BLOCK
    own = first + tl.arange(0, _BLOCK)
    own_order = tl.load(order + own)[:, None]
    q = _load(_places(query, first, head, HEADS, WIDTH), length - first, True)

    most = tl.full((_BLOCK,), -1e30, tl.float32)  # A query may see nothing of the first blocks.
    weight = tl.zeros((_BLOCK,), tl.float32)
    total = tl.zeros((_BLOCK, WIDTH), tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + 1 + MASKED), tl.load(visits + 2 + MASKED)):
            other = tl.load(visits + visit) * _BLOCK
            k = _load(_places(key, other, key_head, KEY_HEADS, WIDTH), length - other, MASKED)
            v = _load(_places(value, other, key_head, KEY_HEADS, WIDTH), length - other, MASKED)
            scores = tl.dot(q, k.T)
            if MASKED:
                scores = tl.where(_sees(order, reach, own_order, other + tl.arange(0, _BLOCK)), scores, -float("inf"))
            new_most = tl.maximum(most, scores.max(1) * (scale * _LOG2_E))
            shares = tl.exp2(scores * (scale * _LOG2_E) - new_most[:, None])
            decay = tl.exp2(most - new_most)
            weight = weight * decay + shares.sum(1)
            total = tl.dot(shares.to(v.dtype), v, total * decay[:, None])
            most = new_most

    weight = tl.where(own < length, weight, 1.0)
    tl.store(_places(output, first, head, HEADS, WIDTH), total / weight[:, None], own[:, None] < length)
    tl.store(log_sums + head * tl.num_programs(1) * _BLOCK + own, tl.where(own < length, most + tl.log2(weight), 0.0))


@triton.jit(do_not_specialize=_VARYING)
def _query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    output: tl.tensor,
    to_query: tl.tensor,
    visits: tl.tensor,
    visits_stride: int,
    order: tl.tensor,
    reach: tl.tensor,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    of_head = head * tl.num_programs(1) * _BLOCK
    visits += tl.program_id(1) * visits_stride
    first = tl.load(visits) * _BLOCK
    own = first + tl.arange(0, _BLOCK)
    own_order = tl.load(order + own)[:, None]
    q = _load(_places(query, first, head, HEADS, WIDTH), length - first, True)
    g = _load(_places(gradient, first, head, HEADS, WIDTH), length - first, True)
    mean = tl.sum(g.to(tl.float32) * _load(_places(output, first, head, HEADS, WIDTH), length - first, True), 1)
    tl.store(means + of_head + own, mean)
    log_sum = tl.load(log_sums + of_head + own)[:, None]

    total = tl.zeros((_BLOCK, WIDTH), tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + 1 + MASKED), tl.load(visits + 2 + MASKED)):
            other = tl.load(visits + visit) * _BLOCK
            k = _load(_places(key, other, key_head, KEY_HEADS, WIDTH), length - other, MASKED)
            v = _load(_places(value, other, key_head, KEY_HEADS, WIDTH), length - other, MASKED)
            shares = tl.exp2(tl.dot(q, k.T) * (scale * _LOG2_E) - log_sum)
            if MASKED:
                shares = tl.where(_sees(order, reach, own_order, other + tl.arange(0, _BLOCK)), shares, 0.0)
            to_scores = shares * (tl.dot(g, v.T) - mean[:, None])
            total = tl.dot(to_scores.to(k.dtype), k, total)
    tl.store(_places(to_query, first, head, HEADS, WIDTH), total * scale, own[:, None] < length)


@triton.jit(do_not_specialize=_VARYING)
def _key_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    to_key: tl.tensor,
    to_value: tl.tensor,
    visits: tl.tensor,
    visits_stride: int,
    order: tl.tensor,
    reach: tl.tensor,
    length: int,
    scale: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write what one head of the queries adds to the gradient of its keys and values. Rows are keys here."""
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    of_head = head * tl.num_programs(1) * _BLOCK
    visits += tl.program_id(1) * visits_stride
    first = tl.load(visits) * _BLOCK
    own = first + tl.arange(0, _BLOCK)[:, None]
    own_order = tl.load(order + own)
    own_reach = tl.load(reach + own)
    k = _load(_places(key, first, key_head, KEY_HEADS, WIDTH), length - first, True)
    v = _load(_places(value, first, key_head, KEY_HEADS, WIDTH), length - first, True)

    key_total = tl.zeros((_BLOCK, WIDTH), tl.float32)
    value_total = tl.zeros((_BLOCK, WIDTH), tl.float32)
    for MASKED in tl.static_range(2):
        for visit in range(tl.load(visits + 1 + MASKED), tl.load(visits + 2 + MASKED)):
            other = tl.load(visits + visit) * _BLOCK
            others = other + tl.arange(0, _BLOCK)
            q = _load(_places(query, other, head, HEADS, WIDTH), length - other, MASKED)
            g = _load(_places(gradient, other, head, HEADS, WIDTH), length - other, MASKED)
            shares = tl.exp2(tl.dot(k, q.T) * (scale * _LOG2_E) - tl.load(log_sums + of_head + others))
            if MASKED:
                others_order = tl.load(order + others)
                shares = tl.where((own_order <= others_order) & (others_order < own_reach), shares, 0.0)
            value_total = tl.dot(shares.to(g.dtype), g, value_total)
            to_scores = shares * (tl.dot(v, g.T) - tl.load(means + of_head + others))
            key_total = tl.dot(to_scores.to(q.dtype), q, key_total)
    tl.store(_places(to_key, first, head, HEADS, WIDTH), key_total * scale, own < length)
    tl.store(_places(to_value, first, head, HEADS, WIDTH), value_total, own < length)
