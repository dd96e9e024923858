"""Attention of each sequence's newest token over a paged cache.

A few long sequences would leave most of the GPU idle. So they are cut into stretches, each of which is one program's
work, and a second kernel merges the stretches' results.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.overlap import OVERLAPPED, let_next_start, processors, wait

_TOKENS = tl.constexpr(64)  # that a program reads at a time
_MERGED = tl.constexpr(8)  # stretches at a time
_PROGRAMS_PER_PROCESSOR = 3
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Stretches:
    """How a step's sequences are cut. All layers use the same."""

    table: Tensor  # [stretches, 3] the row, the first token and the end. A spare stretch is empty.
    of_row: Tensor  # [rows, 2] its first stretch, and how many it has


def cut(lengths: Tensor, key_heads: int) -> Stretches:
    """Cut sequences of `lengths` [rows]. The GPU does it, since one CUDA graph is replayed for any lengths.

    The kernels that use the result read it before they `wait`. So an ordinary kernel must run in between.
    """
    rows = len(lengths)
    wanted = triton.cdiv(_PROGRAMS_PER_PROCESSOR * processors(lengths.device), key_heads)
    stretches = Stretches(lengths.new_empty(wanted + rows, 3), lengths.new_empty(rows, 2))
    block = max(triton.next_power_of_2(rows), 1024)
    _cut[(wanted + rows,)](lengths, rows, wanted, stretches.table, stretches.of_row, block)
    return stretches


def attend(queries: Tensor, cache: Tensor, pages: Tensor, stretches: Stretches, scale: float) -> Tensor:
    """`queries` and the result are [rows, heads, width]. `pages` [rows, most pages] lists each row's in `cache`.

    `cache` is [pages, key heads, page size, 2 * width]. A row of length 0 is padding, and gets zeros.
    """
    rows, heads, width = queries.shape
    _, key_heads, page_size, _ = cache.shape
    count = len(stretches.table)
    means = queries.new_empty(count, heads, width, dtype=torch.float32)
    log_weights = queries.new_empty(count, heads, dtype=torch.float32)
    group = heads // key_heads
    inputs = (queries, cache, *cache.stride()[:3], pages, pages.stride(0), stretches.table, scale)
    sizes = (group, max(triton.next_power_of_2(group), 16), page_size, width)
    _attend_stretch[key_heads, count](*inputs, means, log_weights, *sizes, num_warps=2, num_stages=3, **OVERLAPPED)
    output = torch.empty_like(queries)
    _merge[rows, heads](means, log_weights, stretches.of_row, output, width, num_warps=1, **OVERLAPPED)
    return output


@triton.jit(do_not_specialize=["row_count", "wanted"])
def _cut(
    lengths: tl.tensor, row_count: int, wanted: int, table: tl.tensor, of_row: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Each program works out all rows' stretches, and writes down one."""
    stretch = tl.program_id(0)
    rows = tl.arange(0, ROWS)
    length = tl.load(lengths + rows, rows < row_count, 0)
    blocks = tl.cdiv(length, _TOKENS)
    counts = tl.cdiv(blocks, tl.maximum(tl.cdiv(blocks.sum(), wanted), 1))
    firsts = counts.cumsum() - counts
    if stretch == 0:
        tl.store(of_row + 2 * rows, firsts, rows < row_count)
        tl.store(of_row + 2 * rows + 1, counts, rows < row_count)
    index = stretch - firsts
    is_owner = (index >= 0) & (index < counts)
    starts = index * blocks // tl.maximum(counts, 1) * _TOKENS
    ends = tl.minimum((index + 1) * blocks // tl.maximum(counts, 1) * _TOKENS, length)
    tl.store(table + 3 * stretch, tl.where(is_owner, rows, 0).sum())
    tl.store(table + 3 * stretch + 1, tl.where(is_owner, starts, 0).sum())
    tl.store(table + 3 * stretch + 2, tl.where(is_owner, ends, 0).sum())


@triton.jit
def _attend_stretch(
    queries: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    head_stride: int,
    token_stride: int,
    pages: tl.tensor,
    pages_stride: int,
    table: tl.tensor,
    scale: float,
    means: tl.tensor,
    log_weights: tl.tensor,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program has one key head, and the `GROUP` of queries that share it."""
    key_head = tl.program_id(0)
    stretch = tl.program_id(1)
    row = tl.load(table + 3 * stretch)
    start = tl.multiple_of(tl.load(table + 3 * stretch + 1), _TOKENS)
    end = tl.load(table + 3 * stretch + 2)
    wait()
    if start == end:
        return

    head_count = tl.num_programs(0) * GROUP
    heads = key_head * GROUP + tl.arange(0, PADDED_GROUP)
    is_head = tl.arange(0, PADDED_GROUP) < GROUP
    features = tl.arange(0, WIDTH)
    query = tl.load(queries + (row * head_count + heads[:, None]) * WIDTH + features, is_head[:, None], 0.0)
    most = tl.full((PADDED_GROUP,), -float("inf"), tl.float32)
    weights = tl.zeros((PADDED_GROUP, _TOKENS), tl.float32)
    total = tl.zeros((PADDED_GROUP, WIDTH), tl.float32)
    for first in range(start, end, _TOKENS):
        tokens = first + tl.arange(0, _TOKENS)
        is_real = tokens < end
        page = tl.load(pages + row * pages_stride + tokens // PAGE, is_real, 0).to(tl.int64)
        keys = (cache + key_head * head_stride + page * page_stride + tokens % PAGE * token_stride)[:, None] + features
        key = tl.load(keys, is_real[:, None], 0.0)
        value = tl.load(keys + WIDTH, is_real[:, None], 0.0)
        scores = tl.where(is_real, tl.dot(query, key.T) * (scale * _LOG2_E), -float("inf"))
        new_most = tl.maximum(most, scores.max(1))
        shares = tl.exp2(scores - new_most[:, None])
        decay = tl.exp2(most - new_most)[:, None]
        weights = weights * decay + shares
        total = tl.dot(shares.to(value.dtype), value, total * decay)
        most = new_most
    let_next_start()

    weight = weights.sum(1)
    own = stretch * head_count + heads
    tl.store(means + own[:, None] * WIDTH + features, total / weight[:, None], is_head[:, None])
    tl.store(log_weights + own, most + tl.log2(weight), is_head)


@triton.jit
def _merge(means: tl.tensor, log_weights: tl.tensor, of_row: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr) -> None:
    let_next_start()
    row = tl.program_id(0)
    head = tl.program_id(1)
    head_count = tl.num_programs(1)
    start = tl.load(of_row + 2 * row)
    end = start + tl.load(of_row + 2 * row + 1)
    features = tl.arange(0, WIDTH)
    wait()

    most = -float("inf")
    weight = 0.0
    total = tl.zeros((WIDTH,), tl.float32)
    for first in range(start, end, _MERGED):
        stretches = first + tl.arange(0, _MERGED)
        own = stretches * head_count + head
        scores = tl.load(log_weights + own, stretches < end, -float("inf"))
        mean = tl.load(means + own[:, None] * WIDTH + features, stretches[:, None] < end, 0.0)
        new_most = tl.maximum(most, scores.max())
        shares = tl.exp2(scores - new_most)
        decay = tl.exp2(most - new_most)
        weight = weight * decay + shares.sum()
        total = total * decay + tl.sum(mean * shares[:, None], 0)
        most = new_most
    tl.store(output + (row * head_count + head) * WIDTH + features, total / tl.maximum(weight, 1.0))
