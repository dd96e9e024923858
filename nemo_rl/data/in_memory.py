"""Rows that a Python program holds become a data file, so that they are read and checked as any others are."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.data.strict_json import encode
from nemo_rl.errors import InputError

type Rows = Iterable[Mapping[str, Any]]

_STEM = "rows-given-to-train"


def write_rows(name: str, rows: Rows, folder: Path) -> Path:
    """Write dicts, a Hugging Face `Dataset` or a pandas table into `folder`. `name` is the argument that held them."""
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))
        raise InputError(f"{name}: takes a list of rows, or one split of a dataset. This is a mapping of {keys}")
    if isinstance(rows, str | Path):
        raise InputError(f"{name}: takes the rows themselves; name a file in the config's data_path")
    file = folder / f"{name}-{_STEM}"
    table: Any = rows
    # Parquet's reader knows which nulls only fill up a column. But `to_parquet` skips a `Dataset`'s transform.
    if hasattr(table, "to_parquet") and not _has_transform(table):
        try:
            table.to_parquet(file.with_suffix(".parquet"))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}: {error}") from None
        return file.with_suffix(".parquet")
    with file.with_suffix(".jsonl").open("wb") as lines:
        for index, row in enumerate(rows):
            lines.write(_as_line(f"{name}[{index}]", row))
    return file.with_suffix(".jsonl")


def is_written_rows(data_path: object) -> bool:
    """Say whether a `data_path` names such a file, which has another path at each start."""
    return isinstance(data_path, str) and Path(data_path).stem.endswith(_STEM)


def _has_transform(table: Any) -> bool:
    dataset_format = getattr(table, "format", None)
    return isinstance(dataset_format, dict) and dataset_format["type"] == "custom"


def _as_line(where: str, row: object) -> bytes:
    if not isinstance(row, Mapping):
        raise InputError(f"{where}: is a {type(row).__name__}; a row is a dict, such as {{'prompt': 'What is 2 + 2?'}}")
    try:
        return encode(dict(row)) + b"\n"
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
