"""Data files as one indexed sequence of rows."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from nemo_rl.errors import InputError
from nemo_rl.types import Json


class Rows:
    """Only an index is kept in memory. `scan` builds it, and must have run before anything else is asked."""

    def __init__(self, key: str, paths: list[str]) -> None:
        self._key, self._paths = key, [Path(path).expanduser().absolute() for path in paths]
        self._index: list[tuple[Path, int]] = []
        self._digest = hashlib.sha256()

    def scan(self) -> Iterator[tuple[str, Json]]:
        """Every row, with its file and line."""
        for path in self._paths:
            if not path.is_file():
                raise InputError(f"{self._key}: {path} is not a file")
            with path.open("rb") as file:
                offset = 0
                for number, line in enumerate(file, 1):
                    if line.strip():
                        row = _parse(line, f"{path}:{number}")
                        self._index.append((path, offset))
                        self._digest.update(json.dumps(row, sort_keys=True).encode())
                        yield f"{path}:{number}", row
                    offset += len(line)

    @property
    def fingerprint(self) -> str:
        """Of the rows, not of how they were saved. Checkpoints store it."""
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Json:
        path, offset = self._index[index]
        with path.open("rb") as file:
            file.seek(offset)
            return _parse(file.readline(), str(path))


def _parse(line: bytes, where: str) -> Json:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where}: not JSON: {error}") from None
    if not isinstance(row, dict):
        raise InputError(f"{where}: a row must be a JSON object")
    return row
