"""TensorBoard's event files. Scalars need so little of the format that no library is worth its weight.

A file is a row of TFRecords, each an `Event` of tensorflow/core/util/event.proto.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

_HEADER = struct.Struct("<QI")  # the event's length, and that number's checksum
_STEP_AT = 10  # Our events start with the time's tag and 8 bytes, and the step's tag.
_SESSION_START = b"\x08\x01"


class TensorBoardSink:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        self._first_step = resumed_step + 1 if resumed_step else 0
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.nemo-rl"

    def open(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        self._append(self._first_step, _field(3, b"brain.Event:2"))
        self._append(self._first_step, _field(7, _SESSION_START))  # A running TensorBoard drops the steps from here.

    def write(self, step: int, metrics: Mapping[str, float], samples: object) -> None:
        with np.errstate(over="ignore"):  # Past float32's range, a value becomes infinite.
            values = [_field(1, name.encode()) + b"\x15" + np.float32(x).tobytes() for name, x in metrics.items()]
        self._append(step, _field(5, b"".join(_field(1, value) for value in values)))

    def close(self) -> None:
        """Nothing is held open."""

    def _append(self, step: int, content: bytes) -> None:
        event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
        header = _HEADER.pack(len(event), _checksum(struct.pack("<Q", len(event))))
        with self._path.open("ab") as file:
            file.write(header + event + struct.pack("<I", _checksum(event)))


def forget_after(folder: Path, step: int) -> None:
    """Cuts each of our files at its first event past `step`, or at half an event."""
    for path in folder.glob("events.out.tfevents.*.nemo-rl"):
        data, kept = path.read_bytes(), 0
        while (start := kept + _HEADER.size) <= len(data):
            end = start + _HEADER.unpack_from(data, kept)[0] + 4
            if end > len(data) or _read_varint(data[start + _STEP_AT : end]) > step:
                break
            kept = end
        if kept:
            os.truncate(path, kept)
        else:
            path.unlink()


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(data: bytes) -> int:
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            break
    return value


def _crc_entry(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def _checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
