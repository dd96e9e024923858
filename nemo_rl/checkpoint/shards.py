"""Reads any piece of the tensors in safetensors files, a chunk at a time. docs/outputs.md has the format.

The files are not mapped, as safetensors' own reader would do: what has been read would then count as the process's.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nemo_rl.checkpoint.pieces import Block, Box, Piece, Shape
from nemo_rl.errors import InputError

INDEX = ".safetensors.index.json"
TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_SLICE = re.compile(r"(.*)\[(\d+):(\d+),(\d+):(\d+)\]")


def slice_name(box: Box) -> str:
    """Return the name of a piece in one rank's file."""
    return f"{box.name}[{box.rows.start}:{box.rows.stop},{box.columns.start}:{box.columns.stop}]"


@dataclass(frozen=True, slots=True)
class _Extent:
    """One entry of a file: a whole tensor, or the piece that a rank has saved."""

    box: Box
    path: Path
    offset: int  # in bytes
    stored_type: str

    def read(self, rows: range) -> Piece:
        dtype = TYPES[self.stored_type]
        row_bytes = len(self.box.columns) * dtype.itemsize
        offset = self.offset + (rows.start - self.box.rows.start) * row_bytes
        raw = torch.from_numpy(np.fromfile(self.path, np.uint8, len(rows) * row_bytes, offset=offset))
        return Piece(replace(self.box, rows=rows), raw.view(dtype).view(len(rows), len(self.box.columns)))


class Shards(Mapping[str, Tensor]):
    """The tensors in the files that start with `stem`, or in the ranks' files in a folder of that name, if any."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._extents: dict[str, list[_Extent]] = defaultdict(list)
        # By its box, so that a copy of one file cannot make up for another that is missing.
        for box, extent in {each.box: each for path in _files(stem) for each in _extents(path)}.items():
            self._extents[box.name].append(extent)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        tensor = torch.empty(self.shape(name), dtype=self.dtype(name), device="cpu")
        self.read_into(Piece.whole(name, tensor))
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def shape(self, name: str) -> Shape:
        return self._extents[name][0].box.shape

    def dtype(self, name: str) -> torch.dtype:
        return TYPES[self.stored_type(name)]

    def stored_type(self, name: str) -> str:
        """Return safetensors' name for a tensor's type, such as "BF16"."""
        return self._extents[name][0].stored_type

    def add_parts(self, name: str, blocks: Iterable[Block]) -> None:
        """Offer the tensors that lie end to end in one of the files' under their own names too."""
        [extent] = self._extents[name]
        for block in blocks:
            offset = extent.offset + block.start * self.dtype(name).itemsize
            self._extents.setdefault(block.box.name, [replace(extent, box=block.box, offset=offset)])

    def read_into(self, piece: Piece) -> None:
        """Fill a piece, of any type and on any device."""
        box = piece.box
        if box.name in self and self.shape(box.name) != box.shape:
            raise _unusable(self._stem, f"has {box.name} in the shape {self.shape(box.name)}, not {box.shape}")
        filled = 0
        for extent in self._extents.get(box.name, ()):
            common = box.overlap(extent.box)
            for chunk in common.chunks() if common.size else ():
                piece.at(chunk).copy_(extent.read(chunk.rows).at(chunk).to(piece.values.device))
            filled += common.size
        if filled != box.size:
            raise _unusable(self._stem, f"lacks {box.name}, or a part of it")


def fill(pieces: Iterable[Piece], source: Mapping[str, Tensor]) -> None:
    """Load pieces from files, or from whole tensors in memory."""
    for piece in pieces:
        if isinstance(source, Shards):
            source.read_into(piece)
        else:
            piece.values.copy_(Piece.whole(piece.box.name, source[piece.box.name]).at(piece.box))


def open_saved(stem: Path) -> Shards:
    """Open one state of a checkpoint."""
    try:
        return Shards(stem)
    except (OSError, ValueError, SafetensorError) as error:
        raise _unusable(stem, f"cannot be read ({error})") from None


def _unusable(stem: Path, problem: str) -> InputError:
    return InputError(f"checkpointing.checkpoint_dir: the checkpoint's {stem} {problem}. Resume from another one")


def _files(stem: Path) -> list[Path]:
    """Like transformers, prefer the single file to an index."""
    if stem.with_suffix(".safetensors").exists():
        return [stem.with_suffix(".safetensors")]
    if stem.with_suffix(INDEX).exists():
        names = json.loads(stem.with_suffix(INDEX).read_bytes())["weight_map"].values()
        return [stem.with_name(name) for name in sorted(set(names))]
    return sorted(stem.glob("rank_*.safetensors"))


def _extents(path: Path) -> Iterator[_Extent]:
    with safe_open(path, "numpy"), path.open("rb") as file:  # The first checks the header, and the file's length.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    whole_shapes = json.loads((header.pop("__metadata__", None) or {}).get("whole_shapes", "{}"))
    for key, entry in header.items():
        box = Box.whole(key, entry["shape"])
        if whole_shapes and (found := _SLICE.fullmatch(key)):
            top, bottom, left, right = map(int, found.groups()[1:])
            box = Box(found[1], tuple(whole_shapes[found[1]]), range(top, bottom), range(left, right))
        yield _Extent(box, path, data_offset + entry["data_offsets"][0], entry["dtype"])
