"""Writes one rank's numbers at their places in a checkpoint's files: at once, or from a snapshot beside training."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_rl.checkpoint.pieces import CHUNK_ELEMENTS
from nemo_rl.checkpoint.receipts import Receipt
from nemo_rl.concurrency import Thread

_SLAB_BYTES = 2**30
_ALIGNMENT = 64
_SAMPLE_BYTES = 64


@dataclass(frozen=True)
class File:
    path: Path
    size: int  # in bytes, once all ranks have written


@dataclass(frozen=True)
class Write:
    file: File
    offset: int  # of the first row, in bytes
    pitch: int  # from the start of one row to that of the next, in bytes
    values: Tensor  # [rows, columns], on any device
    dtype: torch.dtype  # in the file

    @staticmethod
    def of_bytes(file: File, content: bytes) -> "Write":
        """Return the write of a file's first bytes."""
        return Write(file, 0, len(content), torch.frombuffer(bytearray(content), dtype=torch.uint8)[None], torch.uint8)


class CheckpointWriter:
    """Writes one rank's part of one checkpoint after another."""

    def __init__(self, in_background: bool) -> None:
        self.written: Future[list[Receipt]] | None = None  # of the latest checkpoint
        self._in_background = in_background
        self._snapshot = _Snapshot()
        self._copied: Future[list[Write]] | None = None

    def begin(self, writes: Iterator[Write]) -> None:
        """Return once the model may run again. Its tensors may change only after `wait_for_snapshot`."""
        if self.written:  # It is still under way if another rank's has failed.
            wait([self.written])
        self.written = self._write_in_background(writes) if self._in_background else _write_now(writes)

    def wait_for_snapshot(self) -> None:
        if self._copied:
            wait([self._copied])

    def _write_in_background(self, writes: Iterator[Write]) -> Future[list[Receipt]]:
        """Copy what is on a GPU now, since its memory may be given up. What is on the host is copied by the thread."""
        self._snapshot.clear()
        copies = []
        on_host = []
        for write in writes:
            if write.values.is_cpu:
                on_host.append(write)
            else:
                copies.append(self._snapshot.copy(write))
        files = _OpenFiles()
        with ExitStack() as on_failure:
            on_failure.callback(files.close)
            for write in copies + on_host:  # Opened later, a path might be that of the next run's save.
                files.open(write.file)
            on_failure.pop_all()
        thread = Thread()
        copied = self._copied = thread.submit(lambda: [self._snapshot.copy(write) for write in on_host])
        written = thread.submit(lambda: files.write_and_close(copies + copied.result()))
        thread.close()
        return written


def _write_now(writes: Iterator[Write]) -> Future[list[Receipt]]:
    written: Future[list[Receipt]] = Future()
    try:
        written.set_result(_OpenFiles().write_and_close(writes))
    except OSError as error:
        written.set_exception(error)
        deque(writes, maxlen=0)  # Making them may take collectives, in which the other ranks wait.
    return written


class _Snapshot:
    """Host memory for copies. It is kept for the next save, since touching new pages takes most of a copy's time."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self._unused: list[Tensor] = []  # the end of each slab

    def clear(self) -> None:
        self._unused = list(self._slabs)

    def copy(self, write: Write) -> Write:
        size = write.values.numel() * write.dtype.itemsize
        index = next((index for index, each in enumerate(self._unused) if len(each) >= size), len(self._slabs))
        if index == len(self._slabs):  # From numpy, which asks for huge pages.
            self._slabs.append(torch.from_numpy(np.empty(max(size, _SLAB_BYTES), np.uint8)))
            self._unused.append(self._slabs[-1])
        room = self._unused[index]
        self._unused[index] = room[size + -size % _ALIGNMENT :]
        return replace(write, values=room[:size].view(write.dtype).view(write.values.shape).copy_(write.values))


class _OpenFiles:
    def __init__(self) -> None:
        self._descriptors: dict[File, int] = {}
        self._receipts: dict[File, Receipt] = {}

    def open(self, file: File) -> int:
        if file not in self._descriptors:
            file.path.parent.mkdir(parents=True, exist_ok=True)
            # Write-only and at its full length, or NFS may send whole pages, over the bytes of another node.
            self._descriptors[file] = os.open(file.path, os.O_WRONLY | os.O_CREAT, 0o666)
            os.ftruncate(self._descriptors[file], file.size)
        return self._descriptors[file]

    def write_and_close(self, writes: Iterable[Write]) -> list[Receipt]:
        try:
            for write in writes:
                for offset, content in _runs_of_bytes(write):
                    self._put(write.file, offset, content)
            for descriptor in self._descriptors.values():
                os.fsync(descriptor)
        finally:
            self.close()
        return list(self._receipts.values())

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _put(self, file: File, offset: int, content: memoryview) -> None:
        descriptor = self.open(file)
        done = 0
        while done < len(content):
            done += os.pwrite(descriptor, content[done:], offset + done)
        before = self._receipts[file].written_bytes if file in self._receipts else 0
        self._receipts[file] = Receipt(file.path, file.size, before + done, offset, bytes(content[:_SAMPLE_BYTES]))


def _runs_of_bytes(write: Write) -> Iterator[tuple[int, memoryview]]:
    """Yield each stretch of bytes that follow each other in the file, with its offset."""
    offset = write.offset
    for chunk in write.values.split(max(CHUNK_ELEMENTS // write.values.shape[1], 1)):
        rows = chunk.to("cpu", write.dtype).reshape(-1).view(torch.uint8).numpy().reshape(len(chunk), -1)
        if rows.shape[1] == write.pitch:
            yield offset, rows.reshape(-1).data
        else:
            yield from ((offset + index * write.pitch, row.data) for index, row in enumerate(rows))
        offset += len(rows) * write.pitch
