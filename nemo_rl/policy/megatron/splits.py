"""How a micro-batch's T tokens are split among ranks, and the exchanges that undo it.

Each context-parallel rank has one contiguous piece. With sequence parallelism, its tensor-parallel ranks split that
piece again between the layers' matrices. Where tokens meet, the context-parallel ranks trade their pieces for heads.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_rl.types import MicroBatch


def padded(batch: MicroBatch) -> MicroBatch:
    """Add a span that predicts nothing, so that the ranks can have equally many tokens."""
    count = -len(batch.token_ids) % parallel_state.get_tensor_and_context_parallel_group().size()
    if not count:
        return batch
    routes = batch.routes
    return replace(
        batch,
        token_ids=np.pad(batch.token_ids, (0, count)),
        span_lengths=np.append(batch.span_lengths, count),
        span_prefixes=np.append(batch.span_prefixes, -1),
        routes=None if routes is None else np.pad(routes, [(0, count), (0, 0), (0, 0)], constant_values=-1),
    )


def context_piece(length: int) -> slice:
    return _piece(length, parallel_state.get_context_parallel_group())


def sequence_piece(length: int) -> slice:
    """Return the tokens that this rank has between layers, with sequence parallelism."""
    return _piece(length, parallel_state.get_tensor_and_context_parallel_group())


def _piece(length: int, group: Any) -> slice:
    size = length // group.size()
    return slice(group.rank() * size, (group.rank() + 1) * size)


def to_tensor_ranks(x: Tensor, sequence_parallel: bool) -> Tensor:
    """Give each tensor-parallel rank the whole of the context piece. Their gradients are summed."""
    if sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(x)
    return tensor_parallel.copy_to_tensor_model_parallel_region(x)


def from_tensor_ranks(x: Tensor, sequence_parallel: bool) -> Tensor:
    """Sum the tensor-parallel ranks' parts of a product."""
    if sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(x)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(x)


def to_heads(x: Tensor) -> Tensor:
    """Trade this rank's tokens of all heads [T / ranks, heads, ...] for all tokens of `own_heads`."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return x
    by_rank = _for_each_rank(x, dim=1).transpose(0, 1)
    return tensor_parallel.all_to_all(group, by_rank.flatten(0, 1))


def to_tokens(x: Tensor) -> Tensor:
    """Undo `to_heads`."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return x
    by_rank = tensor_parallel.all_to_all(group, x).unflatten(0, (group.size(), -1))
    return by_rank.transpose(0, 1).flatten(1, 2)


def own_heads(x: Tensor) -> Tensor:
    """Return this rank's part of a weight [heads, ...]."""
    return _for_each_rank(x, dim=0)[parallel_state.get_context_parallel_rank()]


def _for_each_rank(x: Tensor, dim: int) -> Tensor:
    """Split the heads in `dim` into [ranks, heads of one]. Ranks share one if they are too few."""
    ranks = parallel_state.get_context_parallel_world_size()
    if x.shape[dim] < ranks:
        x = x.repeat_interleave(ranks // x.shape[dim], dim)
    return x.unflatten(dim, (ranks, -1))


def joined_targets(own: Tensor, places: Tensor, count: int) -> Tensor:
    """Put together the `count` targets' values, of which this context-parallel rank has those at `places`."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return own
    spread = torch.zeros(count, dtype=own.dtype, device=own.device).index_copy(0, places, own)
    # Each rank then computes the whole loss, and takes the gradient of its own targets from it.
    return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, group=group)
