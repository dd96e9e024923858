"""The activation of a gated feed-forward network, and its gradient, each in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def swiglu(x: Tensor) -> Tensor:
    """Return `silu(gate) * up`, which are the two halves of the last dimension of `x`."""
    return _Swiglu.apply(x.contiguous())


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        width = x.shape[-1] // 2
        output = x.new_empty(*x.shape[:-1], width)
        ctx.grid = (output.numel() // width, triton.cdiv(width, _BLOCK))
        _forward[ctx.grid](x, output, width, _BLOCK)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        to_x = torch.empty_like(x)
        _backward[ctx.grid](x, gradient.contiguous(), to_x, gradient.shape[-1], _BLOCK)
        return to_x


@triton.jit
def _forward(x: tl.tensor, output: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = columns < width
    gate = tl.load(x + 2 * row + columns, is_real).to(tl.float32)
    up = tl.load(x + 2 * row + width + columns, is_real)
    tl.store(output + row + columns, gate * tl.sigmoid(gate) * up, is_real)


@triton.jit
def _backward(x: tl.tensor, gradient: tl.tensor, to_x: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = columns < width
    gate = tl.load(x + 2 * row + columns, is_real).to(tl.float32)
    up = tl.load(x + 2 * row + width + columns, is_real)
    opening = tl.sigmoid(gate)
    passed = opening * tl.load(gradient + row + columns, is_real)
    tl.store(to_x + 2 * row + columns, passed * up * (1 + gate * (1 - opening)), is_real)
    tl.store(to_x + 2 * row + width + columns, passed * gate, is_real)
