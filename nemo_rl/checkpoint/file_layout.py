"""Lays out safetensors files, and says where in them each of a rank's pieces goes. docs/outputs.md has the format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nemo_rl.checkpoint.pieces import Piece, as_matrix
from nemo_rl.checkpoint.shards import INDEX, TYPES, slice_name
from nemo_rl.checkpoint.writer import File, Write

FILE_BYTES = 4 * 2**30
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


@dataclass(frozen=True)
class _Safetensors:
    file: File
    header: bytes
    offsets: Mapping[str, int]  # of each tensor in the file, in bytes


def into_whole_tensors(
    stem: Path, tensors: Mapping[str, Tensor], pieces: Iterable[Piece], with_headers: bool
) -> Iterator[Write]:
    """Place pieces in the files that `from_pretrained` reads, which all ranks fill together.

    `tensors` has the shape and type of every whole tensor, the same on all ranks. One rank writes the headers.
    """
    groups = _split_into_files(tensors)
    names = [f"{stem.name}-{number:05d}" for number in range(1, len(groups) + 1)] if len(groups) > 1 else [stem.name]
    files = [
        _lay_out(stem.with_name(f"{name}.safetensors"), group, {}) for name, group in zip(names, groups, strict=True)
    ]
    file_of = {name: each for each in files for name in each.offsets}
    if with_headers:
        yield from (Write.of_bytes(each.file, each.header) for each in files)
    if with_headers and len(files) > 1:
        weight_map = {name: each.file.path.name for name, each in file_of.items()}
        total = sum(each.nbytes for each in tensors.values())
        yield json_file(stem.with_suffix(INDEX), {"metadata": {"total_size": total}, "weight_map": weight_map})
    for piece in pieces:
        box = piece.box
        laid_out = file_of[box.name]
        dtype = tensors[box.name].dtype
        row_bytes = as_matrix(box.shape)[1] * dtype.itemsize
        offset = laid_out.offsets[box.name] + box.rows.start * row_bytes + box.columns.start * dtype.itemsize
        yield Write(laid_out.file, offset, row_bytes, piece.values, dtype)


def into_own_file(folder: Path, rank: int, pieces: Iterable[Piece]) -> Iterator[Write]:
    """Place pieces one after the other, in a file that no other rank writes to."""
    named = {slice_name(piece.box): piece for piece in pieces}
    whole_shapes = json.dumps({piece.box.name: piece.box.shape for piece in named.values()})
    tensors = {name: piece.values for name, piece in named.items()}
    laid_out = _lay_out(folder / f"rank_{rank}.safetensors", tensors, {"whole_shapes": whole_shapes})
    yield Write.of_bytes(laid_out.file, laid_out.header)
    for name, values in tensors.items():
        yield Write(laid_out.file, laid_out.offsets[name], values[0].nbytes, values, values.dtype)


def json_file(path: Path, content: object) -> Write:
    text = json.dumps(content).encode()
    return Write.of_bytes(File(path, len(text)), text)


def placeholder(shape: Iterable[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor that has a shape and a type, and no memory."""
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _split_into_files(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in sorted(tensors.items()):
        if size and size + tensor.nbytes > FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups


def _lay_out(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> _Safetensors:
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        starts[name] = end
        end += tensor.nbytes
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    offsets = {name: len(header) + start for name, start in starts.items()}
    return _Safetensors(File(path, len(header) + end), header, offsets)
