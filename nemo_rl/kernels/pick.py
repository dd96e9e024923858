"""The logprobs of given tokens, and their gradient, each in one pass over the logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.logit_blocks import BLOCK, load_block, log_sum_exp


def pick(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the logprobs of `targets` [rows] in float32, given `logits` [rows, vocabulary]."""
    return _Pick.apply(logits, targets.contiguous(), 1 / temperature)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        rows, size = logits.shape
        ctx.grid = (rows, triton.cdiv(size, BLOCK.value))
        ctx.scale = scale
        of_blocks = logits.new_empty(ctx.grid, dtype=torch.float32)
        _block_totals[ctx.grid](logits, logits.stride(0), size, scale, of_blocks, num_warps=2)
        totals = of_blocks.logsumexp(1)
        ctx.save_for_backward(logits, targets, totals)
        return logits.gather(1, targets[:, None])[:, 0].float() * scale - totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, totals = ctx.saved_tensors
        to_logits = logits.new_empty(logits.shape)
        given = (logits, logits.stride(0), logits.shape[1], ctx.scale)
        _logit_gradient[ctx.grid](*given, targets, totals, gradient.contiguous(), to_logits)
        return to_logits, None, None


@triton.jit
def _block_totals(logits: tl.tensor, stride: int, size: int, scale: float, of_blocks: tl.tensor) -> None:
    block = tl.program_id(1)
    total = log_sum_exp(load_block(logits, stride, size, block) * scale)
    tl.store(of_blocks + tl.program_id(0) * tl.num_programs(1) + block, total)


@triton.jit
def _logit_gradient(
    logits: tl.tensor,
    stride: int,
    size: int,
    scale: float,
    targets: tl.tensor,
    totals: tl.tensor,
    gradient: tl.tensor,
    to_logits: tl.tensor,
) -> None:
    row = tl.program_id(0)
    block = tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    chances = tl.exp(load_block(logits, stride, size, block) * scale - tl.load(totals + row))
    slopes = tl.where(tokens == tl.load(targets + row), 1 - chances, -chances)
    tl.store(to_logits + row.to(tl.int64) * size + tokens, slopes * (scale * tl.load(gradient + row)), tokens < size)
