"""Where the numbers that one rank holds lie in the whole tensors of a Hugging Face checkpoint.

Loading, saving and weight sync all copy such pieces, so none of them needs a tensor whole. A stored tensor counts as a
matrix: its last dimension is the columns, and a vector is one column.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

type Shape = tuple[int, ...]

CHUNK_ELEMENTS = 2**23  # how much passes through host memory at a time, between a file and a piece


def as_matrix(shape: Shape) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


@dataclass(frozen=True)
class Box:
    """A rectangle in a stored tensor."""

    name: str
    shape: Shape  # of the whole tensor
    rows: range
    columns: range

    @staticmethod
    def whole(name: str, shape: Iterable[int]) -> "Box":
        shape = tuple(shape)
        rows, columns = as_matrix(shape)
        return Box(name, shape, range(rows), range(columns))

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def overlap(self, other: "Box") -> "Box":
        return replace(self, rows=overlap(self.rows, other.rows), columns=overlap(self.columns, other.columns))

    def chunks(self) -> Iterator["Box"]:
        """Split the box so that the whole rows of each part make about `CHUNK_ELEMENTS`."""
        step = max(CHUNK_ELEMENTS // max(as_matrix(self.shape)[1], 1), 1)
        return (replace(self, rows=self.rows[first : first + step]) for first in range(0, len(self.rows), step))


@dataclass(frozen=True)
class Piece:
    """A box and its numbers. They are often a view of a rank's own tensor, so that writing to them loads it."""

    box: Box
    values: Tensor  # [rows, columns]

    @staticmethod
    def whole(name: str, tensor: Tensor) -> "Piece":
        return Piece(Box.whole(name, tensor.shape), tensor.reshape(as_matrix(tensor.shape)))

    def at(self, box: Box) -> Tensor:
        """Return a view of the numbers of a box that lies inside this one."""
        rows = self.values.narrow(0, box.rows.start - self.box.rows.start, len(box.rows))
        return rows.narrow(1, box.columns.start - self.box.columns.start, len(box.columns))


@dataclass(frozen=True)
class Block:
    """A box whose numbers follow each other, row by row, in a flattened tensor that a model holds."""

    box: Box
    start: int  # in the flattened tensor


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def share(size: int, rank: int, ranks: int) -> range:
    """Return one rank's part of `size` things that all of them have."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def within(blocks: Iterable[Block], span: range) -> list[Block]:
    """Return the blocks of a tensor that is `span` of the flattened one. It may begin or end amid a row."""
    kept = []
    for block in blocks:
        left = overlap(range(block.start, block.start + block.box.size), span)
        width = len(block.box.columns)
        while left:
            row, column = divmod(left.start - block.start, width)
            whole_rows = 0 if column else len(left) // width
            rows = block.box.rows[row : row + max(whole_rows, 1)]
            box = replace(block.box, rows=rows, columns=block.box.columns[column : column + len(left)])
            kept.append(Block(box, left.start - span.start))
            left = left[box.size :]
    return kept


def pieces_of(tensor: Tensor, blocks: Iterable[Block]) -> Iterator[Piece]:
    flat = tensor.detach().view(-1)
    for block in blocks:
        box = block.box
        yield Piece(box, flat[block.start : block.start + box.size].view(len(box.rows), len(box.columns)))


def pieces_in_span(tensor: Tensor, blocks: Iterable[Block], span: range) -> Iterator[Piece]:
    return pieces_of(tensor.detach().view(-1)[span.start : span.stop], within(blocks, span))
