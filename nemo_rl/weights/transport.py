"""Buckets of weights, from a training rank to engines, never through the driver.

The ranks gather tensors into one flat buffer each. An engine in the same process or on the same GPU reads that very
buffer; any other receives a broadcast of it. While it does, the next bucket is gathered in the buffer's other half.
"""

import inspect
import socket
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.checkpoint.pieces import Piece, overlap
from nemo_rl.errors import ComponentError
from nemo_rl.types import ModelInfo
from nemo_rl.weights.buckets import Bucket, Manifest, buffer_elements, plan_buckets, span_of, tensors_in

_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class Broadcast:
    host: str
    port: int
    rank: int
    size: int
    elements: int
    dtype: torch.dtype


type Link = Tensor | tuple[Any, ...] | Broadcast  # the buffer, a CUDA IPC handle for it, or a place in a group


class BucketSource(Protocol):
    """One rank's part of what the engines load: the tensors of `ModelInfo.weight_shapes`."""

    def engine_group(self, name: str) -> Any:
        """Return the process group whose ranks together hold a tensor, or None if this rank has all of it."""

    def engine_pieces(self, names: Collection[str]) -> Iterator[Piece]:
        """Yield this rank's pieces of some tensors. Within their group, each number is in just one piece."""


def open_store(host: str) -> dist.TCPStore:
    """Open a store on a free port of `host`. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Sender:
    def __init__(self, model: ModelInfo, dtype: torch.dtype, device: torch.device) -> None:
        self._shapes = model.weight_shapes
        elements = buffer_elements(self._shapes.values(), dtype, device.type)
        self._buffer = torch.empty(elements, dtype=dtype, device=device)
        self._buckets: list[Bucket[Any]] = []  # planned at the first update
        self._staged = 0  # the index of the bucket that was packed last
        self._store: dist.TCPStore | None = None  # These three are for a broadcast.
        self._group_size = 0
        self._group: Any = None

    def offer(self, count: int, host: str | None) -> list[Link]:
        """Return links for `count` receivers: to a broadcast from `host`, or without one to the buffer itself."""
        buffer = self._buffer
        self._group = None
        if not host:
            return [reduce_tensor(buffer)[1] if buffer.is_cuda else buffer for _ in range(count)]
        self._store = open_store(host)
        self._group_size = count + 1
        return [
            Broadcast(host, self._store.port, rank, self._group_size, len(buffer), buffer.dtype)
            for rank in range(1, self._group_size)
        ]

    def accept(self) -> None:
        """Join the broadcast that was offered, if one was."""
        if self._store:
            self._group = _join_group(self._store, 0, self._group_size, self._buffer.device)

    def stage(self, source: BucketSource, first: bool) -> Manifest:
        """Pack the first bucket or the next, and return what is in it: nothing, after the last."""
        self._buckets = self._buckets or plan_buckets(self._shapes, source.engine_group, self._buffer)
        self._staged = 0 if first else self._staged + 1
        if self._staged >= len(self._buckets):
            return []
        self._gather(self._buckets[self._staged], source)
        return self._buckets[self._staged].manifest

    def send(self, source: BucketSource) -> Manifest | None:
        """Broadcast the staged bucket, if this rank does that. Meanwhile `stage` the next, or else return None."""
        manifest = self._buckets[self._staged].manifest
        sending = self._group and _broadcast(self._group, manifest, self._buffer)
        following = self._buckets[self._staged + 1 : self._staged + 2]
        is_in_the_way = following and overlap(*(span_of(m, self._buffer) for m in (manifest, following[0].manifest)))
        staged = None if is_in_the_way else self.stage(source, first=False)
        if sending:
            sending.wait()
            _synchronize(self._buffer)
        return staged

    @torch.no_grad()
    def _gather(self, bucket: Bucket[Any], source: BucketSource) -> None:
        """Each rank puts its pieces among zeros, so that one sum of the bits joins them, whatever the layout."""
        wholes = {name: Piece.whole(name, tensor) for name, tensor in tensors_in(bucket.manifest, self._buffer)}
        bits = _stretch(bucket.manifest, self._buffer).view(torch.int32)
        if bucket.group:
            bits.zero_()
        count = 0
        for piece in source.engine_pieces(wholes):
            wholes[piece.box.name].at(piece.box).copy_(piece.values)
            count += piece.box.size
        if bucket.group:
            total = torch.tensor(count, device=bits.device)
            dist.all_reduce(bits, group=bucket.group)
            dist.all_reduce(total, group=bucket.group)
            count = int(total)
        _synchronize(self._buffer)
        if count != sum(each.box.size for each in wholes.values()):
            names = list(wholes)
            raise ComponentError("weight sync", f"the ranks' parts do not make up {names[0]} to {names[-1]}")


class Receiver:
    def __init__(self, link: Link, device: torch.device) -> None:
        self._group = None
        if isinstance(link, Broadcast):
            self._buffer = torch.empty(link.elements, dtype=link.dtype, device=device)
            self._group = _join_group(dist.TCPStore(link.host, link.port), link.rank, link.size, device)
        elif isinstance(link, Tensor):
            self._buffer = link
        else:  # The sender knows this GPU by another index.
            handle = dict(zip(inspect.signature(rebuild_cuda_tensor).parameters, link, strict=True))
            self._buffer = rebuild_cuda_tensor(**{**handle, "storage_device": device.index or 0})

    @torch.no_grad()
    def receive(self, manifest: Manifest, load: Callable[[list[tuple[str, Tensor]]], object]) -> None:
        """Pass a bucket's tensors to `load`, which must copy them: once this returns, the sender overwrites them."""
        if self._group:
            _broadcast(self._group, manifest, self._buffer).wait()
        load(tensors_in(manifest, self._buffer))
        _synchronize(self._buffer)


def _stretch(manifest: Manifest, buffer: Tensor) -> Tensor:
    span = span_of(manifest, buffer)
    return buffer[span.start : span.stop]


def _broadcast(group: Any, manifest: Manifest, buffer: Tensor) -> Any:
    """Start to broadcast a bucket from the group's first member."""
    return group.broadcast([_stretch(manifest, buffer)], dist.BroadcastOptions())


def _join_group(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    """Make a process group of its own, since the trainer and the engine each have their default one."""
    if device.type == "cuda":
        return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    return dist.ProcessGroupGloo(store, rank, size, _TIMEOUT)


def _synchronize(buffer: Tensor) -> None:
    if buffer.is_cuda:
        torch.cuda.synchronize()
