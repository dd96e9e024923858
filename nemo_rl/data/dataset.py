"""One dataset of the config as prompts. Every row is checked before a worker starts."""

import logging
from collections.abc import Hashable
from dataclasses import replace

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.data.files import read_rows
from nemo_rl.data.row import Row
from nemo_rl.data.row_format import AgentRowFormat, RowFormat, agent_of, surprises
from nemo_rl.data.sources import find_files
from nemo_rl.data.store import RowStore
from nemo_rl.errors import InputError
from nemo_rl.types import Json, Prompt

log = logging.getLogger(__name__)

_MAX_SHAPES = 1000
# The parameters of a request whose values differ from row to row, and never decide whether it can be played.
_FREE_PARAMS = ("input", "tools", "metadata", "seed", "user")


class DatasetPrompts:
    """The prompts of one dataset, made on demand from the run's own copy of its rows."""

    def __init__(self, section: str, config: DatasetConfig, for_agent: bool = False) -> None:
        """Read and check every row. `section` is where the config named this dataset, such as `data.train`."""
        key = f"{section}.data_path"
        sources = [config.data_path] if isinstance(config.data_path, str) else config.data_path
        if not sources:
            raise InputError(f"{key}: {sources} has no rows")
        self.agents: dict[str | None, str] = {}  # each `agent_ref` in the data, and where it is first seen
        self._first_of_shape: dict[Hashable, int] = {}
        self._warned: set[str] = set()
        self._for_agent = for_agent
        self._name = config.name or ""
        self._columns: set[str] = set()
        self._has_output_key = bool(config.output_key)
        self._agent_ref = config.agent_ref
        self._format = AgentRowFormat(config) if for_agent else RowFormat(config)
        paths = [path for source in sources for path in find_files(key, source)]
        self._rows = RowStore(read_rows(key, paths, self._format.prompt_columns), self._check)

    @property
    def fingerprint(self) -> str:
        return self._rows.fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        return self._prompt(index, self._rows[index])

    def one_of_each_shape(self) -> list[Prompt]:
        """Give the first prompt of each shape. What a chat template makes of one, it makes of the others."""
        return [self[index] for index in self._first_of_shape.values()]

    def _prompt(self, index: int, row: Row) -> Prompt:
        prompt = self._format.prompt(index, row)
        prompt = replace(prompt, dataset=self._name, columns=self._columns, has_output_key=self._has_output_key)
        if self._agent_ref and not agent_of(prompt.data):
            return replace(prompt, data=prompt.data | {"agent_ref": {"name": self._agent_ref}})
        return prompt

    def _check(self, index: int, row: Row) -> None:
        prompt = self._prompt(index, row)
        self._columns.update(row.values)
        if self._for_agent:
            return
        agent = agent_of(prompt.data)
        if self._agent_ref not in (None, agent) and agent not in self.agents:
            log.warning("%s, and any row like it: its own agent_ref, %s, overrules its dataset's.", row.where, agent)
        self.agents.setdefault(agent, row.where)
        if len(self._first_of_shape) < _MAX_SHAPES:
            self._first_of_shape.setdefault(_shape_of(prompt.params), index)
        for surprise in surprises(prompt):
            if surprise not in self._warned:
                self._warned.add(surprise)
                log.warning("%s, and any row like it: %s.", row.where, surprise)


def _shape_of(params: Json) -> Hashable:
    """Reduce a request to what may be refused about it: the order of its roles, its kinds of tool, its parameters."""
    items = tuple(_shape_of_item(item) for item in params["input"])
    tools = frozenset(frozenset(tool) for tool in params.get("tools") or ())
    others = repr([(name, value) for name, value in params.items() if name not in _FREE_PARAMS])
    return items, tools, others


def _shape_of_item(item: Json) -> Hashable:
    fields = frozenset((name, type(value)) for name, value in item.items() if value)
    return item.get("role") or item["type"], fields, len(item.get("tool_calls") or ())
