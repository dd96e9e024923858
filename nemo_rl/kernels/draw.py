"""Draws a token from each row of logits, and gives its logprob.

A draw by Gumbel noise takes a random number for each logit, which costs far more than reading them. So a block of the
vocabulary is drawn first, by its total probability, and then a token within it. The distribution is the same.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_rl.kernels.logit_blocks import BLOCK, load_block, log_sum_exp


def draw(
    logits: Tensor, owners: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return tokens and logprobs for `logits` [rows, vocabulary], to which the temperature has been applied.

    `owners` [rows] gives each row's index into `temperatures` and `seeds`. At a temperature of 0 the likeliest token
    is taken. Otherwise the noise depends on the seed and on the row's entry in `positions`, and on nothing else.
    """
    rows, size = logits.shape
    blocks = triton.cdiv(size, BLOCK.value)
    summaries = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    given = (logits, logits.stride(0), size, summaries)
    _summarise[rows, blocks](*given, num_warps=2)
    noise = (owners, temperatures, seeds, positions.contiguous())
    _draw[(rows,)](*given, *noise, tokens, logprobs, triton.next_power_of_2(blocks), num_warps=8)
    return tokens, logprobs


@triton.jit
def _gumbel(seed: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """The largest noise comes from uniform numbers near 0, where float32 is fine enough for a rare token."""
    uniform = tl.maximum(tl.rand(seed, counters), 2.0**-32)
    exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
    return -tl.log(exponential)


@triton.jit
def _summarise(logits: tl.tensor, stride: int, size: int, summaries: tl.tensor) -> None:
    x = load_block(logits, stride, size, tl.program_id(1))
    summaries += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(summaries, x.max())
    tl.store(summaries + 1, log_sum_exp(x))


@triton.jit
def _draw(
    logits: tl.tensor,
    stride: int,
    size: int,
    summaries: tl.tensor,
    owners: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    owner = tl.load(owners + row)
    is_greedy = tl.load(temperatures + owner) == 0
    seed = tl.load(seeds + owner)
    counter = tl.load(positions + row).to(tl.int64) << 32  # The tokens' noise counts up from here, then the blocks'.

    count = tl.cdiv(size, BLOCK)
    blocks = tl.arange(0, BLOCKS)
    summaries += 2 * (row * count + blocks)
    maxima = tl.load(summaries, blocks < count, -float("inf"))
    totals = tl.load(summaries + 1, blocks < count, -float("inf"))
    block = tl.argmax(tl.where(is_greedy, maxima, totals + _gumbel(seed, counter + count * BLOCK + blocks)), 0)

    x = load_block(logits, stride, size, block)
    within = tl.arange(0, BLOCK)
    choice = tl.argmax(tl.where(is_greedy, x, x + _gumbel(seed, counter + block * BLOCK + within)), 0)
    tl.store(tokens + row, tl.minimum(block * BLOCK + choice, size - 1))  # in range, even if the logits are NaN
    tl.store(logprobs + row, tl.where(within == choice, x, 0.0).sum() - log_sum_exp(totals))
