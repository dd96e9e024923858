"""Rows from Parquet, and from the Arrow files that `datasets` saves."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl.data.encoding import DECODER, unique
from nemo_rl.errors import InputError
from nemo_rl.types import Json

_BATCH = 64


def read_arrow(path: Path) -> Iterator[tuple[str, Json]]:
    number = 0
    try:
        with path.open("rb") as file:
            for batch in _batches(path, file):
                types = unique([(field.name, field.type) for field in batch.schema])
                with_json = {name: kind for name, kind in types.items() if "arrow.json" in str(kind)}
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{path}, row {number}", row | {k: _decoded(row[k], kind) for k, kind in with_json.items()}
    except (pa.ArrowException, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as {path.suffix[1:]} after {number} rows: {error}") from None


def _batches(path: Path, file: Any) -> Iterator[Any]:
    if path.suffix.lower() == ".parquet":
        # Without these, a whole row group is read at once, and one group may be the whole file.
        yield from pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH, use_threads=False)
    else:
        for batch in pa.ipc.open_stream(file):
            yield from (batch.slice(start, _BATCH) for start in range(0, len(batch), _BATCH))


def _decoded(value: Any, kind: Any) -> Any:
    """Arrow's JSON type, in which `datasets` keeps fields of mixed types, arrives as text."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return DECODER.decode(value)
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value] if isinstance(value, list) else value
