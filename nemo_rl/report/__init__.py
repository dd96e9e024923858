"""`nemo-rl report`: run folders become one HTML file that needs nothing else."""

import json
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path

import orjson

from nemo_rl.errors import InputError
from nemo_rl.report.curves import Curve, error_band, plot_titles, read_curves, step_times, thinned, validation_scores
from nemo_rl.report.failures import read_failures, readable_error
from nemo_rl.report.prompts import read_account
from nemo_rl.report.reader import RunReader
from nemo_rl.report.rollouts import read_rollouts
from nemo_rl.report.steps import parse_steps
from nemo_rl.tracking.files import CONFIG, METRICS, ROLLOUTS
from nemo_rl.types import Json

log = logging.getLogger(__name__)

ROLLOUT_BYTES = 40 * 2**20  # read from the rollout files of all runs together: some two million tokens
MAX_METRICS = 150
MAX_OWN_PLOTS = 24  # of parts and datasets
MAX_DAMAGED_LINES = 10  # named for each run; the rest are counted
_SCRIPTS = (
    "dom.js",
    "charts.js",
    "overview.js",
    "validation.js",
    "failures.js",
    "fields.js",
    "transcript.js",
    "rollouts.js",
    "main.js",
)


def write_report(runs: Sequence[Path], output: Path, steps: str | None = None) -> None:
    """Writes the page. `steps`, such as `7,100-110`, names those whose rollouts it is to hold."""
    named_steps = None if steps is None else parse_steps(steps)
    folders = _run_folders(runs)
    common_parent = os.path.commonpath([folder.parent for folder in folders])
    data = []
    for folder in folders:
        try:
            run = _read_run(RunReader(folder), named_steps, ROLLOUT_BYTES // len(folders))
        except OSError as error:
            raise InputError(f"cannot read the run in {folder}: {error}") from None
        name = os.path.relpath(folder, common_parent)
        data.append({"name": _printable(name), "shell_path": _printable(shlex.quote(str(folder))), **run})
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_page(data), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error}") from None


def _run_folders(runs: Sequence[Path]) -> list[Path]:
    """Returns each run's absolute path once, and refuses what is no run folder."""
    if not runs:
        raise InputError("name at least one run folder")
    for run in runs:
        has_started = (run / CONFIG).is_file() and (run / ROLLOUTS).is_dir()
        if not has_started and not (run / METRICS).is_file():
            raise InputError(f"{run} is not a run folder: it has no {METRICS}. Name a run's logger.log_dir")
    return list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))


def _read_run(reader: RunReader, named_steps: Sequence[range] | None, rollout_bytes: int) -> Json:
    """Returns what the page is given of one run."""
    config, settings = reader.config()
    ending = reader.ending()
    curves, last_step = read_curves(reader)
    titles = list(plot_titles(curves).items())[:MAX_OWN_PLOTS]
    by_depth = sorted(curves, key=lambda metric: metric.count("/"))  # An agent's own go last.
    shown_metrics = list(dict(titles) | dict.fromkeys(by_depth))[:MAX_METRICS]
    run: Json = {
        "config": {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in config.items()},
        "last_step": last_step,
        "ending": readable_error(ending.error) if ending else None,
        "curves": {metric: thinned(curves[metric]) | error_band(metric, curves) for metric in shown_metrics},
        "titles": titles,
        "scores": validation_scores(curves),
        "metrics_left_out": len(curves) - len(shown_metrics),
        "times": step_times(curves),
        "account": read_account(reader, settings, last_step, ending),
        "failures": read_failures(reader, curves),
        "rollouts": read_rollouts(reader, settings, last_step, named_steps, rollout_bytes),
    }
    _mark_skipped_updates(run["rollouts"]["steps"], curves)
    return run | _damage(reader)


def _mark_skipped_updates(steps: Sequence[Json], curves: Mapping[str, Curve]) -> None:
    """Notes in each step whether `some` or `all` of its updates were left out for a gradient that was not finite."""
    not_finite = set(curves.get("train/grad_norm", Curve()).steps_not_finite())
    applied = curves.get("train/num_updates", Curve()).by_step()
    for step in steps:
        step["skipped_updates"] = None
        if step["step"] in not_finite:
            step["skipped_updates"] = "some" if applied.get(step["step"]) else "all"


def _damage(reader: RunReader) -> Json:
    """Warns of the lines that could not be read, and returns them for the page."""
    named = [f"{where}: {problem}" for where, problem in islice(reader.damage.items(), MAX_DAMAGED_LINES)]
    for line in named:
        log.warning("In %s, this is damaged, and left out: %s", reader.folder, line)
    if len(reader.damage) > len(named):
        log.warning("In %s, %d more lines are damaged.", reader.folder, len(reader.damage) - len(named))
    return {"damaged_lines": named, "num_damaged_lines": len(reader.damage)}


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _page(data: list[Json]) -> str:
    script = "\n".join(_asset(name) for name in _SCRIPTS)
    page = _asset("page.html").replace("/*STYLE*/", _asset("style.css")).replace("/*SCRIPT*/", script)
    # With no "<" in it, nothing in the data can end its element. It goes in last, since it may hold any marker.
    return page.replace("/*DATA*/", orjson.dumps(data).decode().replace("<", "\\u003c"))


def _asset(name: str) -> str:
    return (files(__name__) / "page" / name).read_text(encoding="utf-8")
