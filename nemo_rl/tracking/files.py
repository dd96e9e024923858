"""The run folder. docs/outputs.md describes each file."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import orjson
import yaml

from nemo_rl.config.schema import LoggerConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.tracking import tensorboard_sink
from nemo_rl.tracking.records import rollout_record, writable
from nemo_rl.types import Group, Json, Phase

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
PROMPTS = "prompts.jsonl"
FAILURES = "failures.jsonl"
ENDING = "ending.json"
ROLLOUTS = "rollouts"
VALIDATION = "validation"
TOKENIZER = "tokenizer.json"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
WANDB_ID = "wandb_id"
MLFLOW_ID = "mlflow_id"
RUN_ID = "run_id"
OF_SERVICES = (WANDB, WANDB_ID, MLFLOW_ID)  # They tie the folder to a run that is kept elsewhere.
_RECORDS = (METRICS, PROMPTS, FAILURES, ENDING, ROLLOUTS, VALIDATION, TENSORBOARD)
OF_ONE_RUN = (RUN_ID, CONFIG, TOKENIZER, *_RECORDS, *OF_SERVICES)
_EPISODES: dict[Phase, str] = {"train": ROLLOUTS, "validation": VALIDATION}


class RunFolder:
    """Writes `logger.log_dir`. Making one removes the steps past the checkpoint, so the folder must be claimed."""

    def __init__(self, config: LoggerConfig, redact: Redactor, resumed_step: int, tokenizer_json: str | None) -> None:
        self.path = Path(config.log_dir).absolute()
        self._config = config
        self._redact = redact
        if resumed_step:
            _forget_after(self.path, resumed_step)
        (self.path / ROLLOUTS).mkdir(parents=True, exist_ok=True)
        write_config(self.path, redact.config())
        if tokenizer_json:
            _replace(self.path / TOKENIZER, [tokenizer_json.encode()])

    def write(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group], account: Json | None) -> None:
        """Writes one step. The metrics go last, so a reader that finds a step there finds the rest of it too."""
        period = self._config.rollout_period
        if groups and period and step % period == 0:
            kept = sorted(groups, key=lambda group: group.id)[: self._config.max_rollout_groups]
            self._write_episodes(rollout_name(step), kept)
        self.write_failures("train", step, groups)
        if account:
            _append(self.path / PROMPTS, [{"step": step, **account}])
        _append(self.path / METRICS, [{"step": step, **metrics}])

    def write_validation(self, step: int, groups: Sequence[Group]) -> None:
        """Writes a validation's episodes and failures. Only a run that writes no rollouts leaves its episodes out."""
        if self._config.rollout_period:
            (self.path / VALIDATION).mkdir(exist_ok=True)
            self._write_episodes(rollout_name(step, "validation"), groups)
        self.write_failures("validation", step, groups)

    def write_failures(self, phase: Phase, step: int, groups: Sequence[Group]) -> None:
        """Writes one record for each different error of each group, however the rollouts are thinned."""
        records = []
        for group in sorted(groups, key=lambda group: group.id):
            place = {"step": step, "phase": phase, "row": group.row, "group": group.id}
            errors = Counter(episode.error or "" for episode in group.episodes if episode.status == "failed")
            records += [{**place, "count": count, "error": self._writable(error)} for error, count in errors.items()]
        if records:
            _append(self.path / FAILURES, records)

    def write_ending(self, error: str, account: Json | None) -> None:
        """Writes the error that ended the run, and the account of the step that it cut short."""
        _replace(self.path / ENDING, [_as_line({"error": self._writable(error), "prompts": account})])

    def _write_episodes(self, name: str, groups: Sequence[Group]) -> None:
        records = (rollout_record(group, episode, self._redact) for group in groups for episode in group.episodes)
        _replace(self.path / name, map(_as_line, records))

    def _writable(self, error: str) -> str:
        return writable(error, self._redact)


def _forget_after(folder: Path, last_step: int) -> None:
    """Removes the steps past a checkpoint, which will be trained again and must stand once."""
    (folder / ENDING).unlink(missing_ok=True)
    for path in (folder / METRICS, folder / PROMPTS, folder / FAILURES):
        if path.exists():
            _replace(path, (_as_line(record) for record in read_steps(path) if record["step"] <= last_step))
    for phase in _EPISODES:
        for step, path in rollout_files(folder, phase).items():
            if step > last_step:
                path.unlink()
    tensorboard_sink.forget_after(folder / TENSORBOARD, last_step)


def write_config(folder: Path, resolved: Json) -> None:
    _replace(folder / CONFIG, [yaml.safe_dump(resolved, sort_keys=False).encode()])


def read_steps(path: Path) -> Iterator[Json]:
    """Yields the whole lines of a file that grows by steps. A live or killed run may have left half of one."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                record = orjson.loads(line)
            except orjson.JSONDecodeError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def rollout_name(step: int, phase: Phase = "train") -> str:
    """Returns the path of a step's rollouts within the run folder."""
    return f"{_EPISODES[phase]}/step_{step}.jsonl"


def rollout_files(folder: Path, phase: Phase = "train") -> dict[int, Path]:
    """Returns a run's rollout files by step, in order."""
    by_step = {}
    for path in (folder / _EPISODES[phase]).glob("step_*.jsonl"):
        if match := re.fullmatch(r"step_(\d+)", path.stem):
            by_step[int(match[1])] = path
    return dict(sorted(by_step.items()))


def _as_line(record: Json) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _append(path: Path, records: Iterable[Json]) -> None:
    with path.open("ab") as file:
        file.writelines(map(_as_line, records))
        file.flush()
        os.fsync(file.fileno())


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    """Writes a file so that a reader sees all of it or none of it."""
    unfinished = path.with_name(".unfinished")
    with unfinished.open("wb") as file:
        file.writelines(lines)
    unfinished.replace(path)
