"""`metrics.jsonl` as curves that have a bounded number of points."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nemo_rl.tracking.files import read_steps
from nemo_rl.types import Json

MAX_POINTS, MAX_BARS = 400, 120
_TOTAL = "timing/train/total_step_time"
_PHASES = ("generation", "policy_training", "weight_sync")


@dataclass(frozen=True)
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def read_curves(path: Path) -> tuple[dict[str, Curve], int]:
    """Each metric's finite values, and the last step."""
    curves, step = defaultdict[str, Curve](Curve), 0
    for record in read_steps(path):
        step = record.pop("step")
        for name, value in record.items():
            if isinstance(value, int | float):
                curves[name].steps.append(step)
                curves[name].values.append(value)
    return dict(curves), step


def thinned(curve: Curve) -> Json:
    """Each point is the mean of `stride` values. Their extremes go with it, so that no spike is lost."""
    steps, values = np.array(curve.steps), np.array(curve.values)
    stride, starts, ends = buckets(len(values), MAX_POINTS)
    series = {"mean": np.add.reduceat(values, starts) / (ends - starts)}
    if stride > 1:
        series |= {"low": np.minimum.reduceat(values, starts), "high": np.maximum.reduceat(values, starts)}
    points = {name: _rounded(each) for name, each in series.items()}
    return {
        "stride": stride,
        "steps": steps[ends - 1].tolist(),
        "first": values.item(0),
        "last": values.item(-1),
        **points,
    }


def step_times(curves: dict[str, Curve]) -> Json | None:
    """Seconds a step, by phase."""
    if _TOTAL not in curves:
        return None
    steps = curves[_TOTAL].steps

    def seconds(name: str) -> NDArray[np.float64]:
        curve = curves.get(name, Curve())
        by_step = dict(zip(curve.steps, curve.values, strict=True))
        return np.array([by_step.get(step, 0.0) for step in steps])

    parts = {phase: seconds(f"timing/train/{phase}") for phase in _PHASES}
    parts["other"] = np.maximum(seconds(_TOTAL) - sum(parts.values()), 0)
    parts["validation"] = seconds("timing/validation/total_validation_time")
    return bars(list(steps), parts)


def bars(steps: list[int], parts: dict[str, NDArray[np.float64]]) -> Json:
    """Stacked bars, each the mean of `stride` steps, and each part's exact total."""
    stride, starts, ends = buckets(len(steps), MAX_BARS)
    return {
        "stride": stride,
        "spans": [[steps[start], steps[end - 1]] for start, end in zip(starts, ends, strict=True)],
        "parts": {name: _rounded(np.add.reduceat(each, starts) / (ends - starts)) for name, each in parts.items()},
        "totals": {name: float(each.sum()) for name, each in parts.items()},
    }


def buckets(count: int, most: int) -> tuple[int, NDArray[np.int64], NDArray[np.int64]]:
    stride = -(-count // most)
    starts = np.arange(0, count, stride)
    return stride, starts, np.minimum(starts + stride, count)


def _rounded(values: NDArray[np.float64]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
