"""The product of a few rows with a large matrix, whose time is that of reading the matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.overlap import OVERLAPPED, let_next_start, processors, wait
from nemo_rl.kernels.swiglu import swiglu

TILE = 64  # A matrix's sizes must be multiples of this.
_MOST_ROWS = 128  # With more, cuBLAS is quicker.
_MOST_GATED_ROWS = 64
_LEAST_PART = 512  # inputs
_SHARED_MEMORY = 200 * 1024  # bytes, of a multiprocessor's 227 KiB


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return [parts, rows, outputs], whose sum is `x @ weight.T`.

    A narrow matrix has too few tiles to occupy the GPU, so each part takes a stretch of the inputs.
    """
    if len(x) > _MOST_ROWS:
        return (x @ weight.T)[None]
    outputs, inputs = weight.shape
    count = max(min(processors(x.device) * TILE // outputs, inputs // _LEAST_PART), 1)
    step = TILE if inputs % (2 * TILE) else 2 * TILE
    length = triton.cdiv(inputs // step, count) * step
    parts = x.new_empty(triton.cdiv(inputs, length), len(x), outputs, dtype=torch.float32)
    _launch(x, weight, parts, length, (TILE, step), gated=False)
    return parts


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `swiglu(x @ weight.T)`."""
    if len(x) > _MOST_GATED_ROWS:
        return swiglu(x @ weight.T)
    outputs, inputs = weight.shape
    tile = TILE  # Each reads all of `x` again, so there should be no more than run at once.
    while tile < 4 * TILE and outputs // tile > processors(x.device) and not outputs % (2 * tile):
        tile *= 2
    output = x.new_empty(len(x), outputs // 2)
    _launch(x, weight, output, inputs, (tile, TILE), gated=True)
    return output


def _launch(x: Tensor, weight: Tensor, output: Tensor, part_length: int, tile: tuple[int, int], gated: bool) -> None:
    """A program reads its weights a `tile` at a time, with as many loads under way as will fit."""
    outputs, inputs = weight.shape
    rows = max(triton.next_power_of_2(len(x)), 16)
    stages = min(_SHARED_MEMORY // ((tile[0] + rows) * tile[1] * x.element_size()), 6)
    options = {"num_stages": stages, "num_warps": max(tile[0] // 32, 4), **OVERLAPPED}
    grid = (outputs // tile[0], triton.cdiv(inputs, part_length))
    _product[grid](x, weight, output, len(x), inputs, part_length, gated, rows, *tile, **options)


@triton.jit(do_not_specialize=["row_count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    row_count: int,
    input_count: int,
    part_length: int,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    output_count = tl.num_programs(0) * OUTPUTS
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    if GATED:  # A gate's row is followed by its partner's.
        outputs = outputs // 2 + outputs % 2 * (output_count // 2)
    part = tl.program_id(1)
    start = part * part_length
    rows = tl.arange(0, ROWS)[:, None]
    weight += outputs[:, None] * input_count + start
    x += tl.minimum(rows, row_count - 1) * input_count + start
    wait()
    let_next_start()

    # The weights are the left factor, of which the tensor cores want 64 rows.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(0, tl.minimum(part_length, input_count - start), INPUTS):
        inputs = first + tl.arange(0, INPUTS)
        total = tl.dot(tl.load(weight + inputs), tl.load(x + inputs).T, total)

    if GATED:
        gate, up = total.T.reshape(ROWS, OUTPUTS // 2, 2).split()
        columns = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        tl.store(output + rows * (output_count // 2) + columns, gate * tl.sigmoid(gate) * up, rows < row_count)
    else:
        tl.store(output + (part * row_count + rows) * output_count + outputs, total.T, rows < row_count)
