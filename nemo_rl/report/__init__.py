"""`nemo-rl report`: run folders become one HTML file that needs nothing else."""

import json
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import orjson
import yaml

from nemo_rl.errors import InputError
from nemo_rl.report.curves import read_curves, step_times, thinned
from nemo_rl.report.prompts import read_account
from nemo_rl.report.rollouts import read_rollouts
from nemo_rl.tracking.files import CONFIG, METRICS, ROLLOUTS
from nemo_rl.types import Json

ROLLOUT_BYTES = 40 * 2**20  # read from the rollout files of all runs together: some two million tokens
MAX_METRICS = 150
_SCRIPTS = ("dom.js", "charts.js", "overview.js", "transcript.js", "rollouts.js", "main.js")


def write_report(runs: Sequence[Path], output: Path) -> None:
    if not runs:
        raise InputError("name at least one run folder")
    for run in runs:
        if not (run / METRICS).is_file() and not ((run / CONFIG).is_file() and (run / ROLLOUTS).is_dir()):
            raise InputError(f"{run} is not a run folder: it has no {METRICS}. Name a run's logger.log_dir")
    folders = list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))
    shared = os.path.commonpath([folder.parent for folder in folders])
    data = [_read_run(folder, os.path.relpath(folder, shared), ROLLOUT_BYTES // len(folders)) for folder in folders]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_page(data), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error}") from None


def _read_run(folder: Path, name: str, rollout_bytes: int) -> Json:
    try:
        config = dict(_flatten(yaml.safe_load((folder / CONFIG).read_bytes()))) if (folder / CONFIG).exists() else {}
        curves, last_step = read_curves(folder / METRICS)
        shown = sorted(curves, key=lambda metric: metric.count("/"))[:MAX_METRICS]  # An agent's own go last.
        return {
            "name": os.fsencode(name).decode(errors="replace"),
            "config": {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in config.items()},
            "last_step": last_step,
            "curves": {metric: thinned(curves[metric]) for metric in shown},
            "metrics_left_out": len(curves) - len(shown),
            "times": step_times(curves),
            "account": read_account(folder, config, last_step),
            "rollouts": read_rollouts(folder, config, last_step, rollout_bytes),
        }
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError(f"cannot read the run in {folder}: {type(error).__name__}: {error}") from None


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _flatten(each, f"{key}.{name}" if key else str(name))
    elif key:
        yield key, value


def _page(data: list[Json]) -> str:
    def asset(name: str) -> str:
        return (files(__name__) / "page" / name).read_text(encoding="utf-8")

    page = asset("page.html").replace("/*STYLE*/", asset("style.css"))
    page = page.replace("/*SCRIPT*/", "\n".join(map(asset, _SCRIPTS)))
    # With no "<" in it, nothing in the data can end its element. It goes in last, since it may hold any marker.
    return page.replace("/*DATA*/", orjson.dumps(data).decode().replace("<", "\\u003c"))
