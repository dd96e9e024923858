"""What a decoding step does between its products. Each kernel first adds up the parts that a product came in."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.overlap import OVERLAPPED, let_next_start, wait


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True)
class Heads:
    """What turns a product into queries, keys and values."""

    bias: Tensor | None
    norms: tuple[Norm, Norm] | None  # of each query and of each key, with the same `eps`
    rotations: Tensor  # [positions, width] the cosines, and then the sines


def add_and_norm(stream: Tensor, parts: Tensor, norm: Norm) -> Tensor:
    """Add `parts` [parts, rows, width] to the residual `stream` [rows, width] in place, and return it normalised."""
    rows, width = stream.shape
    output = stream.new_empty(rows, width)
    sizes = (len(parts), width, triton.next_power_of_2(width))
    _add_and_norm[(rows,)](stream, parts, norm.gain, norm.eps, output, *sizes, num_warps=8, **OVERLAPPED)
    return output


def rotate_and_store(parts: Tensor, heads: Heads, positions: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Write the keys and values of `parts` [parts, rows, features] to the cache, and return the queries.

    `cache` is [pages, key heads, page size, 2 * width], with a token's key and then its value. A row whose slot is
    negative is padding.
    """
    _, key_heads, page_size, double_width = cache.shape
    width = double_width // 2
    count, rows, features = parts.shape
    query_heads = features // width - 2 * key_heads
    queries = cache.new_empty(rows, query_heads, width)
    norms = (heads.norms[0].gain, heads.norms[1].gain, heads.norms[0].eps) if heads.norms else (None, None, 0.0)
    inputs = (parts, heads.bias, *norms, heads.rotations, positions)
    outputs = (queries, slots, cache, *cache.stride()[:3])
    sizes = (count, query_heads, key_heads, page_size, width // 2)
    _rotate_and_store[rows, features // width](*inputs, *outputs, *sizes, num_warps=1, **OVERLAPPED)
    return queries


@triton.jit
def _sum(parts: tl.tensor, columns: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Add up the parts of this program's row. The grid's first axis counts the rows."""
    total = tl.zeros(columns.shape, tl.float32)
    for part in tl.static_range(PARTS):
        row = part * tl.num_programs(0) + tl.program_id(0)
        total += tl.load(parts + row * WIDTH + columns, columns < WIDTH, 0.0)
    return total


@triton.jit
def _add_and_norm(
    stream: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    eps: float,
    output: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    let_next_start()
    columns = tl.arange(0, BLOCK)
    is_real = columns < WIDTH
    places = tl.program_id(0) * WIDTH + columns
    gains = tl.load(gain + columns, is_real)
    wait()
    x = tl.load(stream + places, is_real, 0.0) + _sum(parts, columns, PARTS, WIDTH)
    tl.store(stream + places, x, is_real)
    tl.store(output + places, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains, is_real)


@triton.jit
def _rotate_and_store(
    parts: tl.tensor,
    bias: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: float,
    rotations: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    page_stride: int,
    head_stride: int,
    token_stride: int,
    PARTS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """A program has one head of one row, as its two halves `a` and `b`, which are rotated into each other."""
    let_next_start()
    WIDTH: tl.constexpr = 2 * HALF
    FEATURES: tl.constexpr = (QUERY_HEADS + 2 * KEY_HEADS) * WIDTH
    row = tl.program_id(0)
    head = tl.program_id(1)
    is_query = head < QUERY_HEADS
    is_value = head >= QUERY_HEADS + KEY_HEADS
    half = tl.arange(0, HALF)
    columns = head * WIDTH + half
    slot = tl.load(slots + row)
    rotations += tl.load(positions + row) * WIDTH + half
    cos = tl.load(rotations)
    sin = tl.load(rotations + HALF)
    a = tl.zeros((HALF,), tl.float32)
    b = tl.zeros((HALF,), tl.float32)
    if bias is not None:
        a += tl.load(bias + columns)
        b += tl.load(bias + columns + HALF)
    wait()

    a += _sum(parts, columns, PARTS, FEATURES)
    b += _sum(parts, columns + HALF, PARTS, FEATURES)
    if not is_value:
        if query_gain is not None:
            gain = query_gain if is_query else key_gain
            scale = tl.rsqrt(tl.sum(a * a + b * b) / WIDTH + eps)
            a *= scale * tl.load(gain + half)
            b *= scale * tl.load(gain + half + HALF)
        a, b = a * cos - b * sin, b * cos + a * sin

    if is_query:
        target = queries + (row * QUERY_HEADS + head) * WIDTH
    else:
        target = cache + slot // PAGE * page_stride + slot % PAGE * token_stride
        target += (head - QUERY_HEADS) % KEY_HEADS * head_stride + tl.where(is_value, WIDTH, 0)
    tl.store(target + half, a, is_query | (slot >= 0))
    tl.store(target + half + HALF, b, is_query | (slot >= 0))
