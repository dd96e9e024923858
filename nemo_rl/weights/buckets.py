"""Splits a model's tensors into buckets, and gives each its place in a buffer that holds two at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.checkpoint.pieces import Shape

type Manifest = list[tuple[str, list[int], int]]  # each tensor of a bucket: name, shape, and start in the buffer

BUCKET_ELEMENTS = {"cuda": 2**28, "cpu": 2**24}
_ALIGNMENT = 8  # Each tensor starts at a multiple of so many elements.


@dataclass(frozen=True)
class Bucket[G]:
    manifest: Manifest
    group: G  # of the ranks that together hold its tensors


def buffer_elements(shapes: Iterable[Shape], dtype: torch.dtype, device_type: str) -> int:
    """Return the length of a buffer for two buckets. The largest tensor must fit it, since engines load whole ones."""
    sizes = [_room(shape, dtype) for shape in shapes]
    return max(*sizes, min(sum(sizes), 2 * BUCKET_ELEMENTS[device_type]))


def plan_buckets[G: Hashable](
    shapes: Mapping[str, Shape], group_of: Callable[[str], G], buffer: Tensor
) -> list[Bucket[G]]:
    """The buckets lie at the buffer's two ends in turn, and each takes up to half of it, or else one large tensor."""
    sizes = {name: _room(shape, buffer.dtype) for name, shape in shapes.items()}
    limit = len(buffer) if sum(sizes.values()) <= len(buffer) else len(buffer) // 2
    by_group: dict[G, list[list[str]]] = {}
    taken: dict[G, int] = {}  # by each group's last bucket
    for name, size in sizes.items():
        group = group_of(name)
        if group not in taken or taken[group] + size > limit:
            by_group.setdefault(group, []).append([])
            taken[group] = 0
        by_group[group][-1].append(name)
        taken[group] += size

    buckets: list[Bucket[G]] = []
    for group, contents in by_group.items():
        for names in contents:
            start = len(buffer) - sum(sizes[name] for name in names) if len(buckets) % 2 else 0
            manifest = []
            for name in names:
                manifest.append((name, list(shapes[name]), start))
                start += sizes[name]
            buckets.append(Bucket(manifest, group))
    return buckets


def span_of(manifest: Manifest, buffer: Tensor) -> range:
    """Return the elements of the buffer that a bucket takes."""
    _, last_shape, last_start = manifest[-1]
    return range(manifest[0][2], last_start + _room(last_shape, buffer.dtype))


def tensors_in(manifest: Manifest, buffer: Tensor) -> list[tuple[str, Tensor]]:
    return [
        (name, buffer[start:].view(_wire_type(shape, buffer.dtype))[: math.prod(shape)].view(shape))
        for name, shape, start in manifest
    ]


def _wire_type(shape: Sequence[int], buffer_type: torch.dtype) -> torch.dtype:
    """Vectors travel in float32. They are small, and engines keep some so, such as a router's bias."""
    return buffer_type if len(shape) > 1 else torch.float32


def _room(shape: Sequence[int], buffer_type: torch.dtype) -> int:
    """Return how many of the buffer's elements a tensor takes."""
    elements = math.prod(shape) * _wire_type(shape, buffer_type).itemsize // buffer_type.itemsize
    return math.ceil(elements / _ALIGNMENT) * _ALIGNMENT
