"""`metrics.jsonl` as curves that have a bounded number of points."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_rl.report.reader import MetricsRecord, RunReader
from nemo_rl.tracking.files import METRICS
from nemo_rl.types import Json

MAX_POINTS = 400
MAX_BARS = 120
_STEP_TIME = "timing/train/total_step_time"
_PHASES = ("generation", "policy_training", "weight_sync")
_VALIDATION = "validation/"
_OWN_PLOTS = {  # by the pattern of a metric, the title of its plot
    r"train/rewards/(.+)": "Part: {}",
    r"train/(.+)/reward/mean": "Reward: {}",
    r"validation/(?!rewards/)(?!.+/rewards/)(.+)/accuracy": "Validation: {}",
}

type Values = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """One metric. A value that the file gives as null is NaN here."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def by_step(self) -> dict[int, float]:
        return dict(zip(self.steps, self.values, strict=True))

    def steps_not_finite(self) -> list[int]:
        return [step for step, value in zip(self.steps, self.values, strict=True) if not math.isfinite(value)]


class _Buckets:
    """Cuts `count` values into at most `most` runs of `stride` each, of which the last may be shorter."""

    def __init__(self, count: int, most: int) -> None:
        self.stride = max(math.ceil(count / most), 1)
        self.firsts = np.arange(0, count, self.stride)
        self.lasts = np.minimum(self.firsts + self.stride, count) - 1

    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.firsts.tolist(), self.lasts.tolist(), strict=True))

    def means(self, values: Values) -> list[float]:
        sizes = self.lasts - self.firsts + 1
        return _rounded(np.add.reduceat(values / np.repeat(sizes, sizes), self.firsts))  # A sum might overflow.

    def minima(self, values: Values) -> list[float]:
        return _rounded(np.minimum.reduceat(values, self.firsts))

    def maxima(self, values: Values) -> list[float]:
        return _rounded(np.maximum.reduceat(values, self.firsts))


def read_curves(reader: RunReader) -> tuple[dict[str, Curve], int]:
    """Returns each metric's curve, and the last step."""
    curves: defaultdict[str, Curve] = defaultdict(Curve)
    last_step = 0
    for record in reader.steps(METRICS, MetricsRecord):
        last_step = record.step
        for name, value in (record.model_extra or {}).items():
            if isinstance(value, float | None):
                curves[name].steps.append(record.step)
                curves[name].values.append(math.nan if value is None else value)
            else:
                reader.damage.setdefault(f"{METRICS}, {name}", f"its value at step {record.step} is not a number")
    return dict(curves), last_step


def thinned(curve: Curve) -> Json:
    """Makes each point the mean of `stride` finite values. Their extremes go with it, so that no spike is lost."""
    is_finite = np.isfinite(curve.values)
    steps = np.array(curve.steps)[is_finite]
    values = np.array(curve.values)[is_finite]
    buckets = _Buckets(len(values), MAX_POINTS)
    not_finite = curve.steps_not_finite()
    points = {
        "stride": buckets.stride,
        "steps": steps[buckets.lasts].tolist(),
        "mean": buckets.means(values),
        "first": {"step": curve.steps[0], "value": curve.values[0]},
        "last": {"step": curve.steps[-1], "value": curve.values[-1]},
        "not_finite": not_finite[:: _Buckets(len(not_finite), MAX_POINTS).stride],
        "num_not_finite": len(not_finite),
    }
    if buckets.stride > 1:
        points |= {"low": buckets.minima(values), "high": buckets.maxima(values)}
    return points


def plot_titles(metrics: Collection[str]) -> dict[str, str]:
    """Picks the metrics of the reward's parts and of the datasets, which get a plot each, and gives them titles."""
    titles: dict[str, str] = {}
    for pattern, title in _OWN_PLOTS.items():
        for metric in sorted(metrics):
            if match := re.fullmatch(pattern, metric):
                titles.setdefault(metric, title.format(match[1]))
    return titles


def error_band(metric: str, curves: Mapping[str, Curve]) -> Json:
    """Returns a band of one standard error around a validation's mean, if its curve is short and has one throughout."""
    errors = curves.get(metric.removesuffix("accuracy") + "standard_error")
    curve = curves[metric]
    if errors is None or errors.steps != curve.steps or len(curve.steps) > MAX_POINTS:
        return {}
    low = np.subtract(curve.values, errors.values)
    high = np.add(curve.values, errors.values)
    return {"low": _rounded(low), "high": _rounded(high)} if np.isfinite([low, high]).all() else {}


def validation_scores(curves: Mapping[str, Curve]) -> Json | None:
    """Returns all the scores of the first validation, and of the last."""
    if f"{_VALIDATION}accuracy" not in curves:
        return None
    steps = curves[f"{_VALIDATION}accuracy"].steps
    own = {
        name.removeprefix(_VALIDATION): each.by_step() for name, each in curves.items() if name.startswith(_VALIDATION)
    }

    def scores(step: int) -> Json:
        return {"step": step, "scores": {name: values[step] for name, values in own.items() if step in values}}

    return {"first": scores(steps[0]), "last": scores(steps[-1])}


def step_times(curves: Mapping[str, Curve]) -> Json | None:
    """Returns the seconds of each step as bars, by phase."""
    if _STEP_TIME not in curves:
        return None
    steps = curves[_STEP_TIME].steps

    def seconds(metric: str) -> Values:
        by_step = curves.get(metric, Curve()).by_step()
        return np.nan_to_num([by_step.get(step, 0.0) for step in steps], posinf=0.0, neginf=0.0)

    parts = {phase: seconds(f"timing/train/{phase}") for phase in _PHASES}
    # Training may overlap generation, which then counts only for as long as the trainer had nothing to do.
    idle = seconds(_STEP_TIME) - parts["policy_training"] - parts["weight_sync"]
    parts["generation"] = np.minimum(parts["generation"], np.maximum(idle, 0))
    parts["other"] = np.maximum(seconds(_STEP_TIME) - sum(parts.values()), 0)
    parts["validation"] = seconds("timing/validation/total_validation_time")
    return bars(steps, parts)


def bars(steps: Sequence[int], parts: Mapping[str, Values]) -> Json:
    """Returns stacked bars, each the mean of `stride` steps, and each part's exact total."""
    buckets = _Buckets(len(steps), MAX_BARS)
    return {
        "stride": buckets.stride,
        "spans": [[steps[first], steps[last]] for first, last in buckets.spans()],
        "parts": {name: buckets.means(values) for name, values in parts.items()},
        "totals": {name: float(values.sum()) for name, values in parts.items()},
    }


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.7g}") for value in values]
