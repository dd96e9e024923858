"""The RMS norm with which a block branches off the residual stream, in one pass with the sums on either side of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.overlap import processors

_PROGRAMS_PER_PROCESSOR = 4  # in the backward pass, where each sums its own rows' share of the gain's gradient


def branch_norm(stream: Tensor, change: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `stream + change`, and that normalised. Go on from the former, so that its gradient is added here."""
    return _BranchNorm.apply(stream.contiguous(), None if change is None else change.contiguous(), gain, eps)


class _BranchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, change: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        block = triton.next_power_of_2(len(gain))
        ctx.settings = {"eps": eps, "WIDTH": len(gain), "BLOCK": block, "num_warps": min(triton.cdiv(block, 512), 16)}
        ctx.rows = stream.numel() // len(gain)
        total = stream if change is None else torch.empty_like(stream)
        normalised = torch.empty_like(stream)
        _normalise[(ctx.rows,)](stream, change, gain, total, normalised, **ctx.settings)
        ctx.save_for_backward(total, gain)
        return total, normalised

    @staticmethod
    def backward(ctx: Any, to_total: Tensor, to_normalised: Tensor) -> tuple[Tensor | None, ...]:
        total, gain = ctx.saved_tensors
        programs = _PROGRAMS_PER_PROCESSOR * processors(total.device)
        to_stream = torch.empty_like(total)
        to_gain = gain.new_empty(programs, len(gain), dtype=torch.float32)
        given = (total, gain, to_total.contiguous(), to_normalised.contiguous(), ctx.rows)
        _norm_gradient[(programs,)](*given, to_stream, to_gain, **ctx.settings)
        return to_stream, to_stream if ctx.needs_input_grad[1] else None, to_gain.sum(0), None


@triton.jit
def _normalise(
    stream: tl.tensor,
    change: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    normalised: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    is_real = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(stream + places, is_real, 0.0)
    if change is not None:
        x += tl.load(change + places, is_real, 0.0)
        tl.store(total + places, x, is_real)
    x = x.to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normalised + places, unit * tl.load(gain + columns, is_real), is_real)


@triton.jit(do_not_specialize=["row_count"])
def _norm_gradient(
    total: tl.tensor,
    gain: tl.tensor,
    to_total: tl.tensor,
    to_normalised: tl.tensor,
    row_count: int,
    to_stream: tl.tensor,
    to_gain: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    is_real = columns < WIDTH
    gains = tl.load(gain + columns, is_real, 0.0)
    to_gains = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), row_count, tl.num_programs(0)):
        places = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(total + places, is_real, 0.0).to(tl.float32)
        gradient = tl.load(to_normalised + places, is_real, 0.0).to(tl.float32)
        bypassing = tl.load(to_total + places, is_real)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit = x * scale
        to_gains += gradient * unit
        to_unit = gradient * gains
        tl.store(to_stream + places, bypassing + scale * (to_unit - unit * (tl.sum(to_unit * unit) / WIDTH)), is_real)
    tl.store(to_gain + tl.program_id(0) * WIDTH + columns, to_gains, is_real)
