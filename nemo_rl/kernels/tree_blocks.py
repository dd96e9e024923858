"""Which blocks of keys each block of queries sees, in a micro-batch whose spans form trees."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.types import Ints
from nemo_rl.upload import upload

BLOCK = 64  # tokens
_HEADER = 4  # the entries in front of a row's visits


@dataclass(frozen=True)
class TreeBlocks:
    """Token i sees token j if `order[j] <= order[i] < reach[j]`.

    A row of `by_query` or `by_key` is one program's work: its own block, three bounds within the row, and the blocks
    that it visits. Those between the first two bounds need no mask, and those between the last two do.
    """

    order: Tensor  # [blocks * BLOCK] each token's place in a depth-first walk
    reach: Tensor  # the place at which that walk leaves the token's subtree
    by_query: Tensor
    by_key: Tensor

    @classmethod
    def of(cls, lengths: Ints, prefixes: Ints, device: torch.device) -> Self:
        """`lengths` and `prefixes` are those of the spans. A span's prefix stands before it."""
        padding = (0, -int(lengths.sum()) % BLOCK)
        order, reach = _walk(lengths, prefixes)
        order = np.pad(order, padding, constant_values=-1).reshape(-1, BLOCK)
        reach = np.pad(reach, padding, constant_values=-1).reshape(-1, BLOCK)
        some = _some_seen(lengths, prefixes, len(order))
        whole = (order.max(1) <= order.min(1)[:, None]) & (order.max(1)[:, None] < reach.min(1))
        arrays = (order.ravel(), reach.ravel(), _visits(some, whole), _visits(some.T, whole.T))
        return cls(*(upload(each.astype(np.int32, "C"), device) for each in arrays))


def _walk(lengths: Ints, prefixes: Ints) -> tuple[Ints, Ints]:
    """Return each token's order and reach."""
    sizes = lengths.copy()  # of each span's subtree
    for span in np.flatnonzero(prefixes >= 0)[::-1]:
        sizes[prefixes[span]] += sizes[span]
    starts = np.zeros_like(lengths)
    next_place = {-1: 0}  # for a continuation of each span
    for span, prefix in enumerate(prefixes.tolist()):
        starts[span] = next_place[prefix]
        next_place[prefix] += sizes[span]
        next_place[span] = starts[span] + lengths[span]
    shifts = starts - (lengths.cumsum() - lengths)
    return np.arange(lengths.sum()) + shifts.repeat(lengths), (starts + sizes).repeat(lengths)


def _some_seen(lengths: Ints, prefixes: Ints, count: int) -> NDArray[np.bool]:
    """Return [blocks, blocks]: whether a query of the one may see a key of the other."""
    by_span = np.zeros((len(lengths), count), bool)
    by_block = np.zeros((count, count), bool)
    for span, (end, length, prefix) in enumerate(zip(lengths.cumsum(), lengths, prefixes, strict=True)):
        blocks = slice((end - length) // BLOCK, (end - 1) // BLOCK + 1)
        if prefix >= 0:
            by_span[span] = by_span[prefix]
        by_span[span, blocks] = True
        by_block[blocks] |= by_span[span]
    return np.tril(by_block)


def _visits(some: NDArray[np.bool], whole: NDArray[np.bool]) -> Ints:
    """Return the programs' rows. The longest come first, so that none of them is left to run alone."""
    counts = some.sum(1)
    visited = np.argsort(-(some.astype(np.int8) + whole), axis=1, kind="stable")[:, : counts.max()]
    bounds = _HEADER + np.column_stack([np.zeros_like(counts), whole.sum(1), counts])
    return np.column_stack([np.arange(len(some)), bounds, visited])[np.argsort(-counts, kind="stable")]
