"""Training from Python."""

import asyncio
import inspect
import json
import os
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.store import latest_checkpoint
from nemo_rl.compat.load import load_recipe
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.in_memory import Rows, write_rows
from nemo_rl.environments.python.given import Rewards, give
from nemo_rl.errors import InputError
from nemo_rl.job import Job
from nemo_rl.run import Run
from nemo_rl.steps import Callback


@dataclass(frozen=True)
class Result:
    log_dir: Path
    checkpoint: Path | None  # the latest `step_N/`, whose `model/` loads with `from_pretrained`
    metrics: list[dict[str, float]]  # the lines of `metrics.jsonl`


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] = "quickstart",
    overrides: Sequence[str] = (),
    *,
    reward: Rewards | None = None,
    agent: Callable[..., Any] | None = None,
    data: Rows | None = None,
    validation_data: Rows | None = None,
    callback: Callback | None = None,
) -> Result:
    """Train, or resume training, as `nemo-rl train` does.

    `config` is a recipe's name, a file, or what such a file would hold. `reward` or `agent` replaces its
    environment; `reward` may be a list, as `env.reward` may. Without `env.in_process`, a function is pickled and
    called in other processes, so what it changes there is not seen here.

    `data` and `validation_data` replace its `data_path`s: each is some dicts, or a Hugging Face `Dataset`.
    `callback` gets each line of `metrics.jsonl` as it is made. If it returns True, the run saves and ends.

    Raises `InputError` for a wrong config or data file, `ComponentError` for a failed run, and after a signal
    `KeyboardInterrupt` or `SystemExit`.
    """
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise InputError("callback: must be a plain function, not an async one, that takes a step's metrics")
    with tempfile.TemporaryDirectory() as folder:
        recipe = _write_recipe(config, Path(folder)) if isinstance(config, Mapping) else config
        given = give(reward, agent, Path(folder))
        overrides = [*overrides, *given.overrides]
        if data is not None:
            overrides = [*overrides, f"data.train.data_path='{write_rows('data', data, Path(folder))}'"]
        if validation_data is not None:
            file = write_rows("validation_data", validation_data, Path(folder))
            overrides = [*overrides, f"data.validation.data_path='{file}'"]
        loaded = load_recipe(os.fspath(recipe), overrides)
        with given.provide(loaded.env):
            code = _execute(Run(loaded, Redactor(loaded), agent if reward is None else reward, callback))
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if code:
        raise SystemExit(code)
    log_dir = Path(loaded.logger.log_dir).absolute()
    return Result(log_dir, latest_checkpoint(loaded.checkpointing), _read_metrics(log_dir / "metrics.jsonl"))


def _write_recipe(config: Mapping[str, Any], folder: Path) -> Path:
    def to_json(value: Any) -> Any:
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)

    file = folder / "recipe.yaml"
    file.write_text(json.dumps(config, default=to_json, ensure_ascii=False), encoding="utf-8")
    return file


def _read_metrics(file: Path) -> list[dict[str, float]]:
    if not file.exists():
        return []
    return [json.loads(line) for line in file.read_text().splitlines()]


def _execute(job: Job) -> int:
    """Runs the job and returns its exit code. In a notebook, whose own event loop is in the way, it uses a thread."""
    if not _loop_is_running():
        return asyncio.run(job.execute())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, job.execute())
        while True:
            try:
                return running.result()
            except KeyboardInterrupt:  # The first one has the job save, and the second stops it at once.
                if running.done():
                    raise
                job.interrupt()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
