"""`data`: where the rows are, and how a row becomes a prompt."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from nemo_rl.config.schema.base import Count, Positive, Section, Text
from nemo_rl.config.schema.env import EnvConfig

_SCORING_KEYS = ("reward", "agent", "agent_ref")


def _name_of_agent(reference: Any) -> Any:
    """Gym's rows write an `agent_ref` as a mapping."""
    return reference.get("name", reference) if isinstance(reference, dict) else reference


class RowFormatConfig(Section):
    input_key: Text | list[str] | None = None
    """The prompt's column, or several; null tries `responses_create_params`, `messages`, `prompt`, `conversations`."""
    output_key: Text | None = None
    """The answer's column, such as `reward_model.ground_truth`. The reward function gets it as `row["answer"]`."""
    prompt_file: str | None = None
    """A text that wraps each prompt, with `{}` where the prompt goes."""
    system_prompt_file: str | None = None
    """A text that goes before each prompt, as a system message."""


class DatasetConfig(RowFormatConfig):
    data_path: str | list[str] | None = None
    """A data file, a folder, a pattern or `hf://datasets/OWNER/NAME/PATH`; or a list of them."""
    repeat: Count = 1
    """Use the rows this many times over."""
    split_validation_size: float = Field(0.0, ge=0, lt=1)
    """The share of the training rows that is held out for validation."""
    seed: int = Field(42, ge=0)
    """Picks those rows."""
    name: Annotated[Text, Field(pattern=r"^[\w.+-]+$")] | None = None
    """Names the dataset in metrics and rollouts. In a list of several, null takes the file's name."""
    weight: Positive | None = None
    """The dataset's share of each step, against the others' weights; 1 if only others have one. Training only."""
    reward: str | list[str] | None = None
    """As `env.reward`, for this dataset."""
    agent: str | None = None
    """As `env.agent`, for this dataset."""
    agent_ref: Annotated[str | None, BeforeValidator(_name_of_agent)] = None
    """The Gym agent that plays this dataset, but for rows that name their own."""

    @property
    def scoring(self) -> dict[str, Any]:
        """Those of `reward`, `agent` and `agent_ref` that are set."""
        return self.model_dump(include=set(_SCORING_KEYS), exclude_none=True)

    def environment(self, env: EnvConfig) -> EnvConfig:
        """Give the run's `env` as it is for this dataset."""
        if self.agent_ref:
            return env.changed({"name": "nemo_gym", "agent": None})
        if self.agent:
            return env.changed({"name": "python", "agent": self.agent})
        if self.reward:
            return env.changed({"name": "python", "agent": None, "reward": self.reward})
        return env


class SourceConfig(DatasetConfig):
    data_path: str | list[str] | list[DatasetConfig] | None = None  # type: ignore[assignment]
    """A data file, a folder, a pattern or `hf://datasets/OWNER/NAME/PATH`; or a list of them, or of datasets."""

    def datasets(self, default: RowFormatConfig) -> list[DatasetConfig]:
        """List this section's datasets. One that leaves a key out takes the section's, and then `default`'s."""
        if not self.data_path:
            return []
        inherited = default.model_dump(exclude_defaults=True) | self.model_dump(exclude_defaults=True)
        listed = [entry for entry in self.data_path if isinstance(entry, DatasetConfig)]
        if not listed:
            return [DatasetConfig(**inherited)]
        del inherited["data_path"]
        datasets = []
        for entry in listed:
            replaced = dict.fromkeys(_SCORING_KEYS) if entry.scoring else {}
            datasets.append(DatasetConfig(**inherited | replaced | entry.model_dump(exclude_defaults=True)))
        return _named(datasets) if len(datasets) > 1 else datasets


def _named(datasets: list[DatasetConfig]) -> list[DatasetConfig]:
    """Name each nameless dataset for its file. Where that would repeat a name, its place in the list is added."""
    names = [dataset.name or _name_of_file(dataset.data_path) for dataset in datasets]
    return [
        dataset.changed({"name": name if dataset.name or names.count(name) == 1 else f"{name}_{index}"})
        for index, (dataset, name) in enumerate(zip(datasets, names, strict=True))
    ]


def _name_of_file(data_path: str | list[str] | None) -> str:
    """Take the last part of the path that has a name: `proofs` of `proofs/*.parquet`."""
    path = PurePath(data_path[0] if isinstance(data_path, list) and data_path else str(data_path))
    names = [re.sub(r"[^\w.+-]+", "_", part).strip("_-.") for part in (*path.parent.parts, path.stem)]
    return next((name for name in reversed(names) if name), "data")


class CurriculumConfig(Section):
    enabled: bool = False
    """Rest the training rows that are always or never solved."""
    patience: int = Field(2, ge=1, le=255)
    """A row rests after this many such groups in a row."""
    rest_passes: int = Field(3, ge=1, le=255)
    """It then misses this many of its turns, and is tried again."""
    solved_reward: float | None = None
    """A rollout that earns this much is solved. Null rests the rows whose rollouts all earn the same."""


class DataConfig(Section):
    train: SourceConfig = SourceConfig()
    validation: SourceConfig = SourceConfig()
    default: RowFormatConfig = RowFormatConfig()
    shuffle: bool = True
    """Take each epoch's rows in a seeded random order."""
    curriculum: CurriculumConfig = CurriculumConfig()

    @property
    def train_datasets(self) -> list[DatasetConfig]:
        return self.train.datasets(self.default)

    @property
    def validation_datasets(self) -> list[DatasetConfig]:
        """One that has a training dataset's name, and no reward or agent of its own, is scored as that one."""
        scoring = {dataset.name: dataset.scoring for dataset in self.train_datasets}
        datasets = self.validation.datasets(self.default)
        return [each if each.scoring else each.changed(scoring.get(each.name, {})) for each in datasets]

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        train = self.train_datasets
        validation = self.validation_datasets
        if not all(dataset.data_path for dataset in train + validation):
            raise ValueError("each dataset in a list needs a data_path")
        if any(dataset.split_validation_size for dataset in validation):
            raise ValueError("validation.split_validation_size: only training data is split")
        if any(dataset.weight for dataset in validation):
            raise ValueError("validation.weight: only training data is weighted; validation plays every row")
        validation_keys = [key for key in self.validation.non_default_keys() if key != "data_path"]
        if validation_keys and not validation:
            raise ValueError(f"validation.{validation_keys[0]}: needs data.validation.data_path")
        return self
