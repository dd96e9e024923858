"""The `data` section as the prompts for training and validation: datasets, split, repeated and joined."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.dataset import DatasetPrompts
from nemo_rl.data.mix import Mix
from nemo_rl.errors import InputError
from nemo_rl.types import Prompt

_DEFAULT_ENV = EnvConfig()


@dataclass(frozen=True)
class _Selection:
    """Some rows of a dataset, perhaps several times over."""

    dataset: DatasetPrompts
    config: DatasetConfig
    env: EnvConfig
    rows: Sequence[int]
    repeat: int = 1
    how_picked: str = ""  # empty if `rows` are all of them; it enters the fingerprint, so its wording cannot change

    def __len__(self) -> int:
        return len(self.rows) * self.repeat

    def __getitem__(self, index: int) -> Prompt:
        return replace(self.dataset[self.rows[index % len(self.rows)]], env=self.env)

    @property
    def fingerprint(self) -> str:
        repeats = f" x{self.repeat}" if self.repeat > 1 else ""
        return self.dataset.fingerprint + self.how_picked + repeats


class Prompts:
    """Datasets, or shares of them, end to end."""

    def __init__(self, selections: Sequence[_Selection]) -> None:
        self._selections = selections

    @property
    def fingerprint(self) -> str:
        """What a checkpoint knows its data by. For one whole dataset, that is the dataset's own fingerprint."""
        text = " ".join(selection.fingerprint for selection in self._selections)
        if text == self._selections[0].dataset.fingerprint:
            return text
        return hashlib.sha256(text.encode()).hexdigest()

    def __len__(self) -> int:
        return sum(len(selection) for selection in self._selections)

    def __getitem__(self, index: int) -> Prompt:
        selection, start = self._locate(index)
        return replace(selection[index - start], row=index)

    @property
    def mix(self) -> Mix:
        """How the datasets share the steps. Without any weight they are joined, and share them by their sizes."""
        weights = [selection.config.weight for selection in self._selections]
        if not any(weights):
            return Mix([len(self)])
        return Mix([len(selection) for selection in self._selections], [weight or 1 for weight in weights])

    @property
    def agents(self) -> dict[str | None, str]:
        """Each `agent_ref` in the data, and where it is first seen."""
        agents: dict[str | None, str] = {}
        for selection in self._selections:
            for name, where in selection.dataset.agents.items():
                agents.setdefault(name, where)
        return agents

    @property
    def num_source_rows(self) -> int:
        """How many rows there are before `repeat`."""
        return sum(len(selection.rows) for selection in self._selections)

    def source_row(self, index: int) -> int:
        """Give the index at which the row at `index` first comes. Only `repeat` makes the two differ."""
        selection, start = self._locate(index)
        return start + (index - start) % len(selection.rows)

    @property
    def first_rows(self) -> list[int]:
        """The index at which each dataset starts."""
        return list(accumulate((len(selection) for selection in self._selections[:-1]), initial=0))

    def dataset_of(self, index: int) -> str:
        selection, _ = self._locate(index)
        return selection.config.name or ""

    def names(self, num_rows: int | None = None) -> list[str]:
        """Name the datasets, or those that the first `num_rows` rows reach."""
        return list(dict.fromkeys(self.dataset_of(row) for row in self.first_rows if row < (num_rows or len(self))))

    def by_environment(self) -> list[tuple[EnvConfig, "Prompts"]]:
        """Give each environment with the rows that it plays. These are numbered anew."""
        found: dict[str, list[_Selection]] = {}
        for selection in self._selections:
            found.setdefault(selection.env.label, []).append(selection)
        return [(selections[0].env, Prompts(selections)) for selections in found.values()]

    def one_of_each_shape(self) -> list[Prompt]:
        """Give a few prompts that stand for all, to be tried on the chat template. `where` identifies each."""
        return [prompt for selection in self._selections for prompt in selection.dataset.one_of_each_shape()]

    def _locate(self, index: int) -> tuple[_Selection, int]:
        """Find the selection that holds a row, and the index at which it starts."""
        start = 0
        for selection in self._selections:
            if index < start + len(selection):
                return selection, start
            start += len(selection)
        raise IndexError(index)


def load_prompts(data: DataConfig, env: EnvConfig = _DEFAULT_ENV) -> tuple[Prompts, Prompts | None]:
    """Load the training prompts, and the validation prompts if there are any."""
    train = []
    validation = []
    for config in data.train_datasets:
        whole = _load("data.train", config, env)
        if config.split_validation_size:
            kept, held_out = _split(whole)
            train.append(kept)
            validation.append(held_out)
        else:
            train.append(whole)
    validation += [_load("data.validation", config, env) for config in data.validation_datasets]
    return Prompts(train), Prompts(validation) if validation else None


def _load(section: str, config: DatasetConfig, run_env: EnvConfig) -> _Selection:
    env = config.environment(run_env)
    dataset = DatasetPrompts(section, config, for_agent=bool(env.agent))
    return _Selection(dataset, config, env, range(len(dataset)), config.repeat)


def _split(whole: _Selection) -> tuple[_Selection, _Selection]:
    """Pick the rows to train on and those to hold out, as `train_test_split` of `datasets` does for NeMo-RL."""
    config = whole.config
    total = len(whole.dataset)
    count = math.ceil(total * config.split_validation_size)
    if count >= total:
        raise InputError(f"data.train.split_validation_size: leaves none of the {total} rows to train on; set it to 0")
    order = np.random.default_rng(config.seed).permutation(total).data  # A view, whose items are Python's own ints.
    how_picked = f" without {count} by seed {config.seed}"
    kept = replace(whole, rows=order[count:], how_picked=how_picked)
    held_out = replace(whole, rows=order[:count], repeat=1, how_picked=f" only{how_picked}")
    return kept, held_out
