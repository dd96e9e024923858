"""Mamba-2's convolution and recurrence over packed spans, in which a span's last state seeds all that continue it.

Each span is cut into chunks. Within a chunk the recurrence is a masked matrix product, like attention. The state that
enters a chunk is a weighted sum of what its ancestors wrote: the chunks before it in its span, and its prefixes'.

Shapes use T tokens, Z chunks of L tokens, H heads of width P in G groups, states of size N and a kernel of size K.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus
from torch.utils.checkpoint import checkpoint

from nemo_rl.models.layers import Mamba
from nemo_rl.policy.attention import Layout
from nemo_rl.policy.kernels import for_any_length
from nemo_rl.upload import upload


@dataclass(frozen=True)
class ScanWeights:
    kernel: Tensor  # [channels, K]
    kernel_bias: Tensor | None  # [channels]
    dt_bias: Tensor  # [H]
    a_log: Tensor  # [H]
    skip: Tensor  # [H], Mamba's D


@dataclass(frozen=True)
class _Chunks:
    windows: Tensor  # [Z, K - 1 + L] each chunk's tokens after the K - 1 that precede them; T where there is none
    places: Tensor  # [T] where each token is among the Z * L
    ancestors: Tensor  # [Z, Z] whether the second chunk's state reaches the first


@torch.compiler.disable
def scan(channels: Tensor, dt: Tensor, weights: ScanWeights, shape: Mamba, layout: Layout, compiled: bool) -> Tensor:
    """Return the heads' outputs [T, H * P]. `channels` has x, B and C side by side, and `dt` is [T, H].

    There may be fewer heads and groups than in `shape`, if other ranks have the rest.
    """
    chunks = _cut(layout, shape.chunk_size, shape.kernel_size)
    within_chunks, read_states = _kernels(compiled)

    def run(channels: Tensor, dt: Tensor) -> Tensor:
        steps = softplus(dt.float() + weights.dt_bias.float())
        # The row after the last token is 0, and a step of 0 leaves the state as it is.
        steps = pad(steps, (0, 0, 0, 1))[chunks.windows[:, shape.kernel_size - 1 :]]
        windows = pad(channels, (0, 0, 0, 1))[chunks.windows]
        outputs, written, readers, decays = within_chunks(windows, steps, weights=weights, shape=shape)
        entering = _carry(written, decays[..., -1], chunks.ancestors)
        return read_states(outputs, entering, readers, decays).flatten(0, 1).index_select(0, chunks.places)

    with torch.autocast(channels.device.type, enabled=False):
        # What the backward pass needs is many times the inputs' size, and quick to compute again.
        return checkpoint(run, channels, dt, use_reentrant=False, preserve_rng_state=False)


@lru_cache(maxsize=8)  # All layers of a micro-batch ask for the same.
def _cut(layout: Layout, size: int, kernel_size: int) -> _Chunks:
    offsets = np.cumsum([0, *layout.query_lengths])
    nothing = offsets[-1]
    counts = -(-np.diff(offsets) // size)
    firsts = np.cumsum([0, *counts])
    windows = []
    places = []
    tails = {-1: np.full(kernel_size - 1, nothing)}  # the last K - 1 tokens up to the end of each span
    ancestors = np.zeros((firsts[-1], firsts[-1]), bool)
    for span, prefix in enumerate(layout.span_prefixes):
        tokens = np.arange(offsets[span], offsets[span + 1])
        own = slice(firsts[span], firsts[span + 1])
        ancestors[own, own] = np.tri(counts[span], k=-1)
        if prefix >= 0:
            last_chunk = firsts[prefix + 1] - 1
            ancestors[own] |= ancestors[last_chunk]
            ancestors[own, last_chunk] = True
        row = np.concatenate([tails[prefix], tokens])
        tails[span] = row[len(tokens) :]
        row = np.append(row, np.full(-len(tokens) % size, nothing))
        windows.append(np.lib.stride_tricks.sliding_window_view(row, kernel_size - 1 + size)[::size])
        places.append(firsts[span] * size + np.arange(len(tokens)))
    arrays = (np.concatenate(windows), np.concatenate(places), ancestors)
    return _Chunks(*(upload(array, layout.token_ids.device) for array in arrays))


def _within_chunks(windows: Tensor, steps: Tensor, weights: ScanWeights, shape: Mamba) -> tuple[Tensor, ...]:
    """Run each chunk from an empty state. `steps` is [Z, L, H].

    Return its outputs [Z, G, H/G, L, P], its last state [Z, G, H/G, N, P], its C [Z, G, 1, L, N], and the logarithm
    of how much of an entering state is left at each token [Z, G, H/G, L].
    """
    _, size, heads = steps.shape
    width = heads * shape.head_width
    groups = (windows.shape[-1] - width) // (2 * shape.state_size)
    convolved = _convolve(windows, weights, size)
    x, writers, readers = convolved.split([width, groups * shape.state_size, groups * shape.state_size], dim=-1)
    x = x.unflatten(-1, (groups, -1, shape.head_width)).movedim(1, 3)
    writers, readers = (each.unflatten(-1, (groups, 1, -1)).movedim(1, 3) for each in (writers, readers))
    steps = steps.unflatten(-1, (groups, -1)).movedim(1, 3)

    decays = (steps * -weights.a_log.float().exp().view(groups, -1, 1)).cumsum(-1)
    causal = torch.ones(size, size, dtype=torch.bool, device=x.device).tril()
    left = torch.where(causal, decays[..., :, None] - decays[..., None, :], -torch.inf).exp()
    mixing = (readers @ writers.mT) * left * steps[..., None, :]
    outputs = mixing.to(x.dtype) @ x + weights.skip.float().view(groups, -1, 1, 1) * x
    left_at_the_end = (decays[..., -1:] - decays).exp() * steps
    written = writers.mT @ (x * left_at_the_end[..., None]).to(x.dtype)
    return outputs, written, readers, decays


def _convolve(windows: Tensor, weights: ScanWeights, size: int) -> Tensor:
    taps = weights.kernel.float().unbind(1)
    total = sum(windows[:, shift : shift + size] * tap for shift, tap in enumerate(taps))
    if weights.kernel_bias is not None:
        total = total + weights.kernel_bias
    assert isinstance(total, Tensor)
    return silu(total).to(windows.dtype)


def _carry(written: Tensor, decays: Tensor, ancestors: Tensor) -> Tensor:
    """Return the state that enters each chunk. `decays` [Z, G, H/G] is over a whole chunk."""
    own = decays.flatten(1).double()  # Sums over a long sequence are subtracted, which float32 would not survive.
    before = ancestors.double() @ own
    between = before.T[:, :, None] - (before + own).T[:, None, :]
    left = torch.where(ancestors, between.float(), -torch.inf).exp()
    states = written.flatten(1, 2).flatten(2).transpose(0, 1)
    return (left.to(states.dtype) @ states).transpose(0, 1).reshape(written.shape)


def _read_states(outputs: Tensor, entering: Tensor, readers: Tensor, decays: Tensor) -> Tensor:
    """Add what the entering states contribute, and return [Z, L, H * P]."""
    total = outputs + (readers @ entering) * decays.exp()[..., None]
    return total.to(readers.dtype).movedim(3, 1).flatten(2)


@cache
def _kernels(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if compiled:
        return for_any_length(_within_chunks), for_any_length(_read_states)
    return _within_chunks, _read_states
