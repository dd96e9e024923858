"""A run folder's files as checked records. Each class has the fields that the report uses, and ignores the rest."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, FailFast, Field, FiniteFloat, JsonValue, ValidationError, model_validator

from nemo_rl.errors import InputError
from nemo_rl.text import open_text
from nemo_rl.tracking.files import CONFIG, ENDING, FAILURES
from nemo_rl.types import Json, Phase, Status, TurnAdvantage

type Count = Annotated[int, Field(ge=0, lt=2**53)]  # within what the page's numbers hold exactly
type TokenId = Annotated[int, Field(ge=0, lt=2**32)]

_NOT_UNICODE = "it is not valid Unicode; save it as UTF-8"


class Settings(BaseModel):
    """The keys of `config.yaml` that explain the other files."""

    seed: int | None = Field(None, alias="grpo.seed")
    shuffle: bool | None = Field(None, alias="data.shuffle")
    max_num_epochs: Count | None = Field(None, alias="grpo.max_num_epochs")
    overlong_filtering: bool | None = Field(None, alias="grpo.overlong_filtering")
    drift_threshold: float | None = Field(None, alias="grpo.seq_logprob_error_threshold")
    kl_penalty: float | None = Field(None, alias="loss_fn.reference_policy_kl_penalty")
    balancing_type: str = Field("none", alias="policy.megatron_cfg.moe_router_load_balancing_type")
    balancing_weight: float | None = Field(None, alias="policy.megatron_cfg.moe_aux_loss_coeff")

    @property
    def has_loss_without_advantage(self) -> bool:
        return bool(self.kl_penalty or (self.balancing_type != "none" and self.balancing_weight))


class StepRecord(BaseModel):
    step: Count


class MetricsRecord(StepRecord):
    model_config = ConfigDict(extra="allow")

    __pydantic_extra__: dict[str, Annotated[float | JsonValue, Field(union_mode="left_to_right")]]  # the metrics


class PromptsRecord(StepRecord):
    rows: Count = Field(gt=0)
    dealt: Count
    trained: list[Count]
    filtered: list[Count]
    failed: list[Count]
    pending_groups: list[Count]
    pending_rows: list[Count] | None = None  # Version 0.1.0 wrote neither this nor the next.
    not_started: Count | None = None
    zero_advantage: Count
    episodes: dict[str, Count]


class FailureRecord(StepRecord):
    phase: Phase
    row: Count
    count: Count
    error: str


class EndingRecord(BaseModel):
    error: str
    prompts: PromptsRecord | None = None


class SegmentRecord(BaseModel):
    token_ids: Annotated[list[TokenId], FailFast()]
    sampled: Annotated[list[bool], FailFast()]
    logprobs: Annotated[list[FiniteFloat], FailFast()]

    @model_validator(mode="after")
    def _equally_long(self) -> Self:
        if not len(self.token_ids) == len(self.sampled) == len(self.logprobs):
            raise ValueError("token_ids, sampled and logprobs differ in length")
        return self


class RolloutRecord(BaseModel):
    row: Count
    group: Count
    status: Status
    reward: float | None
    env_reward: float | None
    advantage: float | None
    policy_version: Count
    agent: str | None = None
    error: str | None = None
    left_out: str | None = None  # The first release did not write it.
    turn_advantages: list[TurnAdvantage] = []  # nor this, nor the next four
    dataset: str | None = None
    text: str | None = None
    rewards: dict[str, float | None] = {}
    info: dict[str, JsonValue] = {}
    segments: list[SegmentRecord]


@dataclass(frozen=True)
class Line[T]:
    record: T
    where: str  # its file and number
    length: int


class RunReader:
    """Reads a run folder, which may still be growing. A line that cannot be read is skipped, and noted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damage: dict[str, str] = {}  # what is wrong, by file and line

    def config(self) -> tuple[Json, Settings]:
        """Returns the run's config by dotted key, and what the report needs of it."""
        try:
            with open_text(self.folder / CONFIG) as file:
                tree = yaml.safe_load(file)
            if not isinstance(tree, dict):
                self.damage[CONFIG] = "it holds no keys"
            config = dict(flatten(tree))
            return config, Settings.model_validate(config)
        except FileNotFoundError:
            return {}, Settings.model_validate({})
        except ValidationError as error:
            raise self._unreadable_config(_first_problem(error)) from None
        except UnicodeError:
            raise self._unreadable_config(_NOT_UNICODE) from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise self._unreadable_config(f"it is not valid YAML: {error}") from None

    def ending(self) -> EndingRecord | None:
        """Returns the error that ended the run, if one did."""
        try:
            with open_text(self.folder / ENDING) as file:
                return EndingRecord.model_validate_json(file.read())
        except FileNotFoundError:
            pass
        except UnicodeError:
            self.damage[ENDING] = _NOT_UNICODE
        except ValidationError as error:
            self.damage[ENDING] = _first_problem(error)
        return None

    def steps[T: StepRecord](self, name: str, kind: type[T]) -> Iterator[T]:
        """Yields the records of a file that has one line for each step, in order."""
        previous = -1
        for line in self.lines(name, kind):
            if line.record.step > previous:
                previous = line.record.step
                yield line.record
            else:
                self.damage[line.where] = f"step {line.record.step} follows step {previous}"

    def records[T: BaseModel](self, name: str, kind: type[T], wanted: Callable[[str], bool] = bool) -> Iterator[T]:
        return (line.record for line in self.lines(name, kind, wanted))

    def lines[T: BaseModel](self, name: str, kind: type[T], wanted: Callable[[str], bool] = bool) -> Iterator[Line[T]]:
        """Yields the readable lines of a JSONL file, which need not exist. Only those `wanted` are parsed."""
        for number, text in enumerate(self._texts(name), start=1):
            if text.isspace() or not wanted(text):
                continue
            where = f"{name}, line {number}"
            try:
                yield Line(kind.model_validate_json(text), where, len(text))
            except ValidationError as error:
                if number == 1 and text.lstrip().startswith("["):
                    self.damage[name] = "it is a JSON array; save it with one object on each line"
                    return
                if not _is_being_written(name, text, error):
                    self.damage[where] = _first_problem(error)

    def _texts(self, name: str) -> Iterator[str]:
        """Yields a file's lines. A byte that is not UTF-8 stays in its line, so that it spoils no other."""
        try:
            with suppress(FileNotFoundError), open_text(self.folder / name, errors="surrogateescape") as file:
                if name != FAILURES and not (self.folder / name).stat().st_size:  # A resume may empty that one.
                    self.damage[name] = "it is empty"
                yield from file
        except UnicodeError:
            self.damage[name] = _NOT_UNICODE

    def _unreadable_config(self, problem: str) -> InputError:
        return InputError(f"cannot read the run in {self.folder}: {CONFIG}: {problem}")


def _is_being_written(name: str, line: str, error: ValidationError) -> bool:
    """Whether a live or killed run may have left this half of a line. Files in a subfolder appear whole."""
    problem = _first_problem(error)
    ends_early = "EOF while parsing" in problem or problem == _NOT_UNICODE
    return ends_early and not line.endswith("\n") and "/" not in name


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "string_unicode":
        return _NOT_UNICODE
    if problem["type"] == "json_invalid":
        return f"it is not JSON ({problem['ctx']['error'].partition(' at line')[0]})"
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {problem['msg']}" if field else problem["msg"]


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from flatten(each, f"{key}.{name}" if key else str(name))
    elif key:
        yield key, value
