"""Metrics as TensorBoard's scalars. Its package is imported late, since most runs do without it."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.types import Group

_SUFFIX = ".nemo-rl"  # It marks the event files that a resume may cut.
_RECORD_FRAME_BYTES = 16  # the length and two checksums around each event


class TensorBoardSink:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._folder = folder
        self._writer = _start_file(folder, first_step=resumed_step + 1 if resumed_step else 0)

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer = self._writer or _start_file(self._folder, first_step=step)
        try:
            self._writer.add_event(event)
            self._writer.flush()
        except Exception:
            with suppress(Exception):
                self._writer.close()
            self._writer = None  # A writer never recovers from a failed write, so the next step starts another file.
            raise

    def close(self, has_failed: bool = False) -> None:
        if self._writer:
            self._writer.close()


def _start_file(folder: Path, first_step: int) -> Any:
    """Returns a writer of a new event file, which tells a running TensorBoard to drop the steps from `first_step`."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder), filename_suffix=_SUFFIX)
    writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))
    return writer


def forget_after(folder: Path, last_step: int) -> None:
    """Cuts each of our event files at its first event past `last_step`, since not every reader drops those."""
    for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
        os.truncate(path, _size_up_to(path, last_step))


def _size_up_to(path: Path, last_step: int) -> int:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    size = 0
    for record in RawEventFileLoader(str(path)).Load():  # It stops before half an event.
        if Event.FromString(record).step > last_step:
            break
        size += len(record) + _RECORD_FRAME_BYTES
    return size
