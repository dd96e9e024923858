"""Reads what a reward function or an agent returned: a number, or a dict of named parts."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from nemo_rl.errors import RolloutError
from nemo_rl.types import Json, Outcome

_TOTALS = ("reward", "score")


def with_reward(outcome: Outcome, value: Any, who: str) -> Outcome:
    """Give an outcome the reward that `who` returned. Raises `RolloutError` if that is no reward."""
    if not isinstance(value, dict):
        return replace(outcome, reward=_number(value, who))
    total = _total_key(value)
    rest = {name: entry for name, entry in value.items() if name != total}
    if total:
        numbers, info = _split(rest)
        return replace(outcome, reward=_number(value[total], who, total), rewards=numbers, info=info)
    for name, entry in rest.items():
        if isinstance(entry, int | float):
            require_finite(name, entry)
    numbers, info = _split(rest)
    if not numbers:
        raise RolloutError(f"{who} returned {value!r:.100}, which holds no number")
    summed = {name: name for name in numbers}
    return replace(outcome, reward=sum(numbers.values()), rewards=numbers, summed=summed, info=info)


def with_part(outcome: Outcome, value: Any, function: str, reserved: Collection[str]) -> Outcome:
    """Add what one function of a list returned. An entry whose name is taken or `reserved` is `FUNCTION/NAME`."""
    if _does_not_apply(value):
        return outcome
    own = with_reward(Outcome([], 0.0), value, f"the reward function {function}")
    require_finite(function, own.reward)
    # An entry that is summed may have its own function's name. The weight of that name is then the entry's alone.
    has_namesake = function in own.summed
    taken = {*outcome.rewards, *outcome.info, *reserved} - ({function} if has_namesake else set())

    def unique(name: str) -> str:
        return f"{function}/{name}" if name in taken else name

    summed = {unique(name): unique(name) if has_namesake else function for name in own.summed}
    return replace(
        outcome,
        reward=outcome.reward + own.reward,
        rewards={**outcome.rewards, function: own.reward, **{unique(name): x for name, x in own.rewards.items()}},
        summed={**outcome.summed, **(summed or {function: function})},
        info=outcome.info | {unique(name): entry for name, entry in own.info.items()},
    )


def require_finite(part: str, value: float) -> None:
    if not is_metric(value):
        raise RolloutError(f"the reward's part {part} is {value}")


def _total_key(entries: Json) -> str | None:
    return next((name for name in _TOTALS if name in entries), None)


def _does_not_apply(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None
    total = _total_key(value)
    return value[total] is None if total else all(entry is None for entry in value.values())


def _number(value: Any, who: str, key: str | None = None) -> float:
    if not isinstance(value, int | float):
        raise RolloutError(f"{who} returned {value!r:.100}{f' as its {key}' if key else ''}, not a number")
    return float(value)


def _split(entries: Json) -> tuple[dict[str, float], Json]:
    """Separate the numbers that can be averaged from the rest. An entry of None does not apply, and is neither."""
    numbers = {name: float(entry) for name, entry in entries.items() if is_metric(entry)}
    return numbers, {name: entry for name, entry in entries.items() if name not in numbers and entry is not None}


def is_metric(value: Any) -> bool:
    """Tell whether a value is a number that can be averaged: neither NaN nor so large that a sum overflows."""
    return isinstance(value, int | float) and abs(value) < 1e300
