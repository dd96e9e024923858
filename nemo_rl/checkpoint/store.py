"""Checkpoints: written aside, synced, published by one rename, and only then pruned. docs/outputs.md has the format."""

import hashlib
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import yaml

from nemo_rl.checkpoint.identity import RunIdentity
from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import CheckpointingConfig, Config
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.types import Json, SamplerState

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Fields that an earlier release can ignore do not raise it.
_FOLDER_KEY = "checkpointing.checkpoint_dir"
_STATE = "state.json"
_UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Progress:
    step: int = 0
    dealt: int = 0  # rows drawn, over all epochs
    pending: Sequence[int] = ()  # those of them that no step has used yet
    metrics: Mapping[str, float] = field(default_factory=dict)  # the step's, by which it is ranked
    planned_rows: int = 0  # those that the steps so far would have used, had no group been replaced
    sampler: SamplerState | None = None


@dataclass(frozen=True)
class Checkpoint:
    """What a `step_N/` says of its run."""

    path: Path
    progress: Progress
    identity: RunIdentity
    config: Config | None  # with its secrets masked; None if the file is missing or damaged


class Checkpoints:
    """The checkpoints of one run. `resumed` is the one that it starts from."""

    def __init__(self, config: CheckpointingConfig) -> None:
        self.latest = latest_checkpoint(config)
        self.resumed = read_checkpoint(self.latest) if self.latest else None
        self.start = self.resumed.progress if self.resumed else Progress()
        self._config = config
        self._root = Path(config.checkpoint_dir).absolute()
        self._metric = re.sub(r"^val:", "validation:", config.metric_name or "").replace(":", "/", 1)

    def lacks(self, step: int) -> bool:
        """Say whether the run saves checkpoints, and has none of `step` yet."""
        return self._config.enabled and step > 0 and self.latest != self._folder(step)

    def is_due(self, step: int) -> bool:
        return self.lacks(step) and step % self._config.save_period == 0

    def clear_unfinished(self) -> None:
        """Remove what a save that failed or was killed has left."""
        shutil.rmtree(self._root / _UNFINISHED, ignore_errors=True)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yield the folder that becomes a step's checkpoint. After an error, nothing is left of it."""
        # Its name is the step's own: another node may still take a name that was used before for the earlier folder.
        unfinished = self._root / _UNFINISHED / self._folder(step).name
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            yield unfinished
        except (OSError, ComponentError) as error:
            self.clear_unfinished()
            message = f"cannot write {self._folder(step)}; earlier ones are intact. {error}"
            raise ComponentError("checkpoint", message) from None

    async def publish(self, progress: Progress, identity: RunIdentity) -> None:
        """Add the state to a folder that is otherwise whole, make it a checkpoint, and prune the others."""
        folder = self._folder(progress.step)
        with self.writing(progress.step) as unfinished:
            (unfinished / _STATE).write_text(json.dumps(_as_state(progress, identity)))
            await in_thread(_sync, *unfinished.rglob("*"), unfinished)
            unfinished.rename(folder)
            _sync(self._root)
        self.latest = folder
        self.clear_unfinished()
        self._warn_if_unranked(progress.metrics)
        await in_thread(self._prune)

    def _warn_if_unranked(self, metrics: Mapping[str, float]) -> None:
        phase = self._metric.partition("/")[0]
        if self._metric not in metrics and any(name.startswith(f"{phase}/") for name in metrics):
            log.warning("checkpointing.metric_name: there is no %s, so the newest checkpoints are kept.", self._metric)

    def _prune(self) -> None:
        if self._config.keep_top_k is None:
            return
        steps = saved_steps(self._root)
        best_first = sorted(steps, key=lambda step: (self._merit(step), step), reverse=True)
        for step in best_first[self._config.keep_top_k :]:
            if step != steps[-1]:
                # It is renamed first, so that half a checkpoint never stands under a checkpoint's name.
                shutil.rmtree(self._folder(step).rename(self._root / _UNFINISHED))

    def _merit(self, step: int) -> float:
        value = _read_state(self._folder(step))["progress"]["metrics"].get(self._metric)
        if value is None:
            return -math.inf
        return value if self._config.higher_is_better else -value

    def _folder(self, step: int) -> Path:
        return self._root / f"step_{step}"


def latest_checkpoint(config: CheckpointingConfig) -> Path | None:
    """Return the `step_N/` that a run with this config would resume from."""
    root = Path(config.checkpoint_dir).absolute()
    steps = saved_steps(root) if config.enabled else []
    return root / f"step_{steps[-1]}" if steps else None


def saved_steps(root: Path) -> list[int]:
    matches = [re.fullmatch(r"step_(\d+)", path.name) for path in root.glob("step_*")]
    return sorted(int(match[1]) for match in matches if match)


def read_saved_config(folder: Path) -> Config | None:
    """Read the `config.yaml` of a checkpoint or a run folder, if it has a sound one."""
    try:
        return Config.model_validate(yaml.safe_load((folder / "config.yaml").read_bytes()))
    except (OSError, ValueError, yaml.YAMLError):
        return None


def _as_state(progress: Progress, identity: RunIdentity) -> Json:
    fields = asdict(progress)
    fields["metrics"] = {name: value for name, value in progress.metrics.items() if math.isfinite(value)}
    planned_rows = fields.pop("planned_rows")  # The first release refuses a `progress` with a field that it lacks.
    sampler = fields.pop("sampler")
    return {
        "format_version": FORMAT_VERSION,
        "run_id": identity.id,
        "identity": identity.fixed,
        "contents": identity.contents,
        "progress": fields,
        "planned_rows": planned_rows,
        "sampler": sampler,
    }


def read_checkpoint(path: Path, key: str = _FOLDER_KEY) -> Checkpoint:
    """Read a checkpoint's state. The first release wrote no `run_id`, `contents`, `planned_rows` or `sampler`."""
    state = _read_state(path, key)
    config = read_saved_config(path)
    progress = Progress(**state["progress"], sampler=SamplerState(**state["sampler"]) if state.get("sampler") else None)
    planned_rows = progress.dealt - len(progress.pending)
    if config:
        planned_rows = min(planned_rows, progress.step * config.grpo.num_prompts_per_step)
    run_id = state.get("run_id") or hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]
    return Checkpoint(
        path,
        replace(progress, planned_rows=state.get("planned_rows", planned_rows)),
        RunIdentity(run_id, state["identity"], state.get("contents", {})),
        config,
    )


def _read_state(path: Path, key: str = _FOLDER_KEY) -> Json:
    """`key` is the setting that led to `path`."""
    try:
        state = json.loads((path / _STATE).read_text())
        version = state["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key}: {path} is not a checkpoint of ours: {error}") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{key}: {path} has format version {version}, and this release reads "
            f"up to {FORMAT_VERSION}. Upgrade nemo-rl"
        )
    return state


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
