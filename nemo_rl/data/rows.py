"""Data files as one indexed sequence of rows."""

import errno
import hashlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from nemo_rl.data.csv_file import read_csv
from nemo_rl.data.encoding import TOO_DEEP, encode
from nemo_rl.data.json_file import read_json
from nemo_rl.data.sources import find_files
from nemo_rl.errors import InputError
from nemo_rl.types import Json

# Checkpoints store a digest of this spelling, so it can never change.
_CANONICAL = json.JSONEncoder(sort_keys=True)


class Rows:
    """Rows are copied to a nameless temporary file, so a run never reads its data files again, and memory holds only
    an offset for each. `scan` makes the copy, and must have run before anything else is asked.
    """

    def __init__(self, key: str, sources: list[str], prompt_columns: Sequence[str]) -> None:
        self._key, self._prompt_columns = key, prompt_columns
        self._paths = [path for source in sources for path in find_files(key, source)]
        self._offsets = array("Q", [0])
        self._digest = hashlib.sha256()
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.raw.close)  # not its buffer, which a full disk would fail to flush again

    def scan(self) -> Iterator[tuple[str, Json]]:
        """Every row, with its file and line."""
        for path in self._paths:
            try:
                count, version = len(self), _version(path)
                for where, row in self._read(path):
                    yield where, self._add(where, row)
                self._copy.flush()
                if _version(path) != version:
                    raise InputError(f"{self._key}: {path} changed while it was read; start again once it is written")
            except (OSError, UnicodeError) as error:
                full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
                hint = f"; TMPDIR ({tempfile.gettempdir()}) needs room for a copy" if full else ""
                raise InputError(f"{self._key}: cannot read {path}: {error}{hint}") from None
            if len(self) == count:
                raise InputError(f"{self._key}: {path} has no rows")

    @property
    def fingerprint(self) -> str:
        """Of the rows, not of how they were saved."""
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Json:
        index = range(len(self))[index]
        start, end = self._offsets[index : index + 2]
        return json.loads(os.pread(self._copy.fileno(), end - start, start))

    def _read(self, path: Path) -> Iterator[tuple[str, Json]]:
        if path.suffix.lower() in (".parquet", ".arrow"):
            from nemo_rl.data.arrow_file import read_arrow

            return read_arrow(path)
        return read_csv(path, self._prompt_columns) if path.suffix.lower() in (".csv", ".tsv") else read_json(path)

    def _add(self, where: str, row: Json) -> Json:
        try:
            data = encode(row)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        except RecursionError:
            raise InputError(f"{where}: {TOO_DEEP}") from None
        self._copy.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        row = json.loads(data)  # as it will be served: Arrow's dates and decimals are text by now
        self._digest.update(_CANONICAL.encode(row).encode())
        return row


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
