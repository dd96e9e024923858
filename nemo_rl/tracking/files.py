"""The run folder: `config.yaml`, `metrics.jsonl` and `rollouts/`."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import orjson
import yaml

from nemo_rl.config.schema import Logger
from nemo_rl.types import Episode, Group, Json


class RunFolder:
    def __init__(self, config: Logger, resolved: Json, resumed_step: int) -> None:
        self._config, self.path = config, Path(config.log_dir).absolute()
        self._metrics, self._rollouts = self.path / "metrics.jsonl", self.path / "rollouts"
        if resumed_step:
            self._forget_after(resumed_step)
        elif self._metrics.exists():
            self._set_aside()
        self._rollouts.mkdir(parents=True, exist_ok=True)
        write_config(self.path, resolved)

    def write(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        period = self._config.rollout_period
        if groups and period and step % period == 0:
            ordered = sorted(groups, key=lambda group: group.id)[: self._config.max_rollout_groups]
            _replace(self._rollouts / f"step_{step}.jsonl", [_line(g, e) for g in ordered for e in g.episodes])
        with self._metrics.open("ab") as file:
            file.write(orjson.dumps({"step": step, **metrics}, option=orjson.OPT_APPEND_NEWLINE))
            file.flush()
            os.fsync(file.fileno())

    def _forget_after(self, step: int) -> None:
        """Steps past the checkpoint will be trained again, and must stand once."""
        if self._metrics.exists():
            lines = self._metrics.read_bytes().splitlines(keepends=True)
            _replace(self._metrics, [x for x in lines if x.endswith(b"}\n") and orjson.loads(x)["step"] <= step])
        for path in self._rollouts.glob("step_*.jsonl"):
            if path.stem[5:].isdigit() and int(path.stem[5:]) > step:
                path.unlink()

    def _set_aside(self) -> None:
        """A fresh start in a used folder keeps what was there."""
        aside = self.path / "earlier" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        aside.mkdir(parents=True, exist_ok=True)
        for path in (self._metrics, self._rollouts, self.path / "config.yaml", self.path / "wandb_id"):
            if path.exists():
                path.rename(aside / path.name)


def write_config(folder: Path, resolved: Json) -> None:
    (folder / "config.yaml").write_text(yaml.safe_dump(resolved, sort_keys=False))


def _line(group: Group, episode: Episode) -> bytes:
    record = {
        "row": group.row,
        "group": group.id,
        "status": episode.status,
        "reward": episode.reward,
        "env_reward": episode.env_reward,
        "advantage": episode.advantage,
        "policy_version": group.version,
        "agent": episode.agent,
        "error": episode.error,
        "segments": [vars(segment) for segment in episode.segments],
    }
    return orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def _replace(path: Path, lines: Sequence[bytes]) -> None:
    """Readers see the whole file or none of it."""
    unfinished = path.with_name(".unfinished")
    with unfinished.open("wb") as file:
        file.writelines(lines)
    unfinished.replace(path)
