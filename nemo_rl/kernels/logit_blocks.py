"""Reads a row of logits a block at a time. The first axis of a kernel's grid counts the rows."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)


@triton.jit
def load_block(logits: tl.tensor, stride: int, size: int, block: tl.tensor) -> tl.tensor:
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    row = logits + tl.program_id(0).to(tl.int64) * stride
    return tl.load(row + tokens, tokens < size, -float("inf")).to(tl.float32)


@triton.jit
def log_sum_exp(x: tl.tensor) -> tl.tensor:
    shift = tl.maximum(x.max(), -1e30)  # A filter may have left nothing of a block.
    return shift + tl.log(tl.exp(x - shift).sum())
