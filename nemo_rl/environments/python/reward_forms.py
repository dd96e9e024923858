"""The three forms of a reward function, and how each is called. This runs beside the user's code."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NoReturn

from nemo_rl.environments.python.extras import build_extras, extras_named_by, extras_needed_by
from nemo_rl.environments.python.spawner import Source, is_async, require_signature, signature_of
from nemo_rl.maths.gold import ANSWER_COLUMNS

type Form = Literal["own", "trl", "verl"]
type Json = dict[str, Any]  # `nemo_rl.types` would import numpy into each process.

_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_NOT_TRL_COLUMNS = ("prompt", "completion", "completion_ids")


class RewardFunctions:
    """The functions of `env.reward`, as the driver calls them."""

    def __init__(self, *sources: Source) -> None:
        self._functions = [RewardFunction(source.load(), source.name if len(sources) > 1 else "") for source in sources]
        self.about = [{"form": each.form, "extras": each.extras, "needs": each.needs} for each in self._functions]

    def __call__(self, index: int, inputs: Json, extras: Json) -> Any:
        return self._functions[index].call(inputs, extras)


class RewardFunction:
    """One function, whose parameters show its form."""

    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        """Raises `TypeError`, which says `name`, for a function of no known form."""
        self._function = function
        self._signature = signature_of(function)
        self.form = _form_of(self._signature)
        self.extras = extras_named_by(self._signature)
        self.needs = extras_needed_by(self._signature)
        try:
            if self.form == "own":
                require_signature(function, "text", "row", keywords=self.extras)
            elif self.form == "verl":
                require_signature(function, keywords=[*self._accepted(dict.fromkeys(_VERL_KEYWORDS)), *self.extras])
        except TypeError as error:
            others = "A function in TRL's form names `completions`, and one in verl's `solution_str` and `ground_truth`"
            raise TypeError(f"{f'{name}: ' if name else ''}{error}. {others}") from None

    def call(self, inputs: Json, described_extras: Json) -> Any:
        """Return what the function does, which may have to be awaited. TRL's form answers with `_GroupLog.answer`."""
        extras = build_extras(described_extras, is_async(self._function))
        if self.form == "own":
            return self._function(inputs["text"], inputs["row"], **extras)
        if self.form == "verl":
            return _then(self._function(**self._accepted(_verl_keywords(inputs)) | extras), _with_score_as_reward)
        log = _GroupLog(len(inputs["texts"]))
        keywords = _trl_keywords(inputs, log, self._wants_messages())
        return _then(self._function(**self._accepted(keywords) | extras), log.answer)

    def _accepted(self, keywords: Json) -> Json:
        parameters = self._signature.parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in keywords.items() if takes_all or name in parameters}

    def _wants_messages(self) -> bool:
        """Tell whether `completions` is annotated as messages alone, as in TRL's own functions."""
        parameter = self._signature.parameters.get("completions")
        annotation = str(parameter.annotation).lower() if parameter else ""
        return "dict" in annotation and "list[str" not in annotation


def _form_of(signature: inspect.Signature) -> Form:
    names = set(signature.parameters)
    if "row" in names:
        return "own"
    if names & {"completions", "completion_ids"}:
        return "trl"
    if "solution_str" in names and names & {"ground_truth", "data_source", "extra_info", "kwargs"}:
        return "verl"
    return "own"


def _then(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert a function's result: at once, or when it has been awaited."""

    async def later(pending: Awaitable[Any]) -> Any:
        return convert(await pending)

    return later(value) if inspect.isawaitable(value) else convert(value)


def _verl_keywords(inputs: Json) -> Json:
    """Return what verl 0.9.1 passes for a rollout of one reply, in which it counts the prompt as a turn."""
    row = inputs["row"]
    return {
        "data_source": row.get("data_source", inputs["dataset"]),
        "solution_str": inputs["text"],
        "ground_truth": row["answer"] if inputs["has_output_key"] else _ground_truth(row),
        "extra_info": {**_object_in(row, "extra_info"), "num_turns": 2, "rollout_reward_scores": {}},
    }


def _ground_truth(row: Json) -> Any:
    for columns, name in [(_object_in(row, "reward_model"), "ground_truth"), (row, "ground_truth")]:
        if name in columns:
            return columns[name]
    for name in ANSWER_COLUMNS:
        if row.get(name) is not None:
            return row[name]
    raise LookupError(
        f"a function in verl's form needs a ground_truth, but the row has neither reward_model.ground_truth nor any of "
        f"{', '.join(ANSWER_COLUMNS)}. Name its column in data.default.output_key"
    )


def _object_in(row: Json, column: str) -> Json:
    """Read a column that holds an object. A table has it as JSON text."""
    value = row.get(column) or {}
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise TypeError(f"a function in verl's form needs a JSON object in the column {column}, not {value!r:.100}")
    return value


def _with_score_as_reward(value: Any) -> Any:
    """verl trains on `score`, even beside an entry that is called `reward`."""
    if isinstance(value, Mapping) and {"score", "reward"} <= value.keys():
        return {("logged_reward" if name == "reward" else name): entry for name, entry in value.items()}
    return value


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that has a meaning here."""

    global_step: int  # the steps trained when the group started
    max_steps: int
    epoch: float

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"trainer_state has global_step, max_steps and epoch, but no {name}")


class _GroupLog:
    """Collects what a function in TRL's form logs in one call."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._columns: dict[str, list[Any]] = {}
        self._metrics: dict[str, list[float]] = {}

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns.setdefault(column, []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def answer(self, returned: Any) -> Json:
        """Return each completion's value and its logged columns, and the group's metrics."""
        if isinstance(returned, str | Mapping) or not isinstance(returned, Iterable):
            raise TypeError(f"a function in TRL's form must return a list, not {returned!r:.100}")
        values = list(returned)
        for what, each in {"rewards": values, **self._columns}.items():
            if len(each) != self._size:
                raise ValueError(f"a function in TRL's form gave {len(each)} {what} for {self._size} completions")
        return {
            "values": values,
            "columns": [{name: column[i] for name, column in self._columns.items()} for i in range(self._size)],
            "metrics": {name: fmean(logged) for name, logged in self._metrics.items()},
        }


def _trl_keywords(inputs: Json, log: _GroupLog, wants_messages: bool) -> Json:
    """Return what TRL 1.20 passes. A `prompt` that is text makes texts of the completions, and any other, messages."""
    row = inputs["row"]
    texts = inputs["texts"]
    is_plain = isinstance(row.get("prompt"), str) and not wants_messages

    def repeated(value: Any) -> list[Any]:
        return [deepcopy(value) for _ in texts]

    return {
        **{name: repeated(value) for name, value in row.items() if name not in _NOT_TRL_COLUMNS},
        "prompts": repeated(row["prompt"] if is_plain else inputs["messages"]),
        "completions": texts if is_plain else [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": inputs["token_ids"],
        "trainer_state": TrainerState(*inputs["state"]),
        "log_extra": log.log_extra,
        "log_metric": log.log_metric,
    }
