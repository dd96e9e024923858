"""Rows become prompts. Every row is checked before a worker starts."""

from typing import Any

from nemo_rl.data.csv_file import STRUCTURED, decode_cell
from nemo_rl.data.rows import Rows
from nemo_rl.errors import InputError
from nemo_rl.types import Json, Prompt

_COLUMNS = ("responses_create_params", "messages", "prompt")


class Prompts:
    def __init__(self, key: str, paths: str | list[str], input_key: str | None = None) -> None:
        """`key` is the config key that named `paths`."""
        # A CSV header is read in lower case, however `input_key` spells it.
        self._columns = tuple(dict.fromkeys((input_key, input_key.lower()))) if input_key else _COLUMNS
        self._rows = Rows(key, [paths] if isinstance(paths, str) else paths, self._columns)
        self.agents: dict[str | None, str] = {}  # each `agent_ref` in the data, and where it is first seen
        for where, row in self._rows.scan():
            try:
                self._params(row)
                self.agents.setdefault(agent_of(row), where)
            except ValueError as error:
                raise InputError(f"{where}: {error}") from None
        if not len(self):
            raise InputError(f"{key}: {paths} has no rows")

    @property
    def fingerprint(self) -> str:
        return self._rows.fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        row = self._rows[index]
        return Prompt(index, row, self._params(row))

    def _params(self, row: Json) -> Json:
        column = next((name for name in self._columns if row.get(name) not in (None, "")), None)
        if column is None:
            if empty := [name for name in self._columns if name in row]:
                raise ValueError(f"{empty[0]} is empty; fill it in or remove the row")
            raise ValueError(
                f"no prompt in {' or '.join(self._columns)}; name its column with data.default.input_key. "
                f"The row has: {', '.join(row)}"
            )
        value = row[column]
        if isinstance(value, str) and column in STRUCTURED:
            value = decode_cell(column, value)
        if isinstance(value, dict):
            return {**value, "input": _items(value.get("input"), f"{column}.input")}
        return {"input": _items(value, column)}


def agent_of(row: Json) -> str | None:
    """The Gym agent that a row asks for."""
    reference = row.get("agent_ref")
    if reference in (None, ""):
        return None
    name = reference.get("name") if isinstance(reference, dict) else reference
    if not isinstance(name, str):
        raise ValueError('agent_ref must be {"name": AGENT}')
    return name


def _items(value: Any, name: str) -> list[Json]:
    if isinstance(value, str) and value.strip():
        return [{"role": "user", "content": value}]
    if not isinstance(value, list) or not value:
        raise ValueError(f"{name} must be a text or a list of messages, and not empty")
    for number, item in enumerate(value):
        # Parquet gives every message all the fields of the others, as nulls.
        fields = {field for field in item if item[field] is not None} if isinstance(item, dict) else set()
        if not ("type" in fields or ("role" in fields and fields & {"content", "tool_calls"})):
            raise ValueError(f"{name}[{number}] must be a message with a role and a content")
    return value
