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
_LEAST_PART = 768  # inputs
_SHARED_MEMORY = 200 * 1024  # bytes, of a multiprocessor's 227 KiB


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return [parts, rows, outputs], whose sum is `x @ weight.T`.

    A narrow matrix has too few tiles to occupy the GPU, so each part takes a stretch of the inputs.
    """
    if len(x) > _MOST_ROWS:
        return (x @ weight.T)[None]
    outputs, inputs = weight.shape
    tiles = outputs // TILE
    count = max(min(processors(x.device) // tiles, inputs // _LEAST_PART), 1)
    rows = _padded_rows(x)
    if tiles > processors(x.device):
        step, stages = TILE, 4
    else:  # Each program has a multiprocessor to itself, and keeps as many loads under way as will fit.
        step = TILE if inputs % (2 * TILE) else 2 * TILE
        stages = min(_SHARED_MEMORY // ((TILE + rows) * step * x.element_size()), 6)
    length = triton.cdiv(inputs // step, count) * step
    parts = x.new_empty(triton.cdiv(inputs, length), len(x), outputs, dtype=torch.float32)
    _product[tiles, len(parts)](
        x, weight, parts, len(x), inputs, length, False, rows, TILE, step, num_stages=stages, **OVERLAPPED
    )
    return parts


def gated_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `swiglu(x @ weight.T)`."""
    if len(x) > _MOST_GATED_ROWS:
        return swiglu(x @ weight.T)
    outputs, inputs = weight.shape
    rows = _padded_rows(x)
    tile, stages = (TILE, 5) if rows < TILE else (2 * TILE, 4)  # Each tile reads all of `x` again.
    output = x.new_empty(len(x), outputs // 2)
    _product[(outputs // tile,)](
        x, weight, output, len(x), inputs, inputs, True, rows, tile, TILE, num_stages=stages, **OVERLAPPED
    )
    return output


def _padded_rows(x: Tensor) -> int:
    return max(triton.next_power_of_2(len(x)), 16)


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
    if ROWS > 64:  # Otherwise the next kernel's programs would be in this one's way.
        let_next_start()

    # The weights are the left factor, of which the tensor cores want 64 rows.
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(0, tl.minimum(part_length, input_count - start), INPUTS):
        inputs = first + tl.arange(0, INPUTS)
        total = tl.dot(tl.load(weight + inputs), tl.load(x + inputs).T, total)
    let_next_start()

    if GATED:
        gate, up = total.T.reshape(ROWS, OUTPUTS // 2, 2).split()
        columns = tl.program_id(0) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        tl.store(output + rows * (output_count // 2) + columns, gate * tl.sigmoid(gate) * up, rows < row_count)
    else:
        tl.store(output + (part * row_count + rows) * output_count + outputs, total.T, rows < row_count)
