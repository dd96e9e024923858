"""Weights & Biases: metrics, the masked config and a few samples, and nothing else about the process."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.config.schema import WandbConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.tracking.files import TOKENIZER, WANDB_ID
from nemo_rl.tracking.vocabulary import Vocabulary
from nemo_rl.types import Episode, Group

_SETTINGS = {
    "console": "off",
    "x_disable_meta": True,  # the command line, in which overrides may carry keys
    "x_save_requirements": False,
    "x_disable_stats": True,  # Its system monitor may also question a cloud's metadata service.
    "x_disable_machine_info": True,
    "disable_git": True,
    "save_code": False,
    "quiet": True,
}
_COLUMNS = ["step", "row", "status", "reward", "advantage", "prompt", "response"]
_MAX_CHARACTERS = 8000


class WandbSink:
    def __init__(self, config: WandbConfig, redact: Redactor, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read on import, and by W&B's own process
        import wandb

        self._redact = redact
        self._vocabulary = Vocabulary(folder / TOKENIZER)
        try:
            self._run = wandb.init(
                **config.model_dump(),
                config=redact.config(),
                id=_run_id(folder),
                resume="allow",
                dir=folder,
                settings=wandb.Settings(**_SETTINGS),
            )
        except Exception:
            wandb.teardown()
            raise
        self._run.define_metric("*", step_metric="step")  # not W&B's own step, which cannot go back after a resume

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        import wandb

        record: dict[str, Any] = {"step": step, **metrics}
        rows = [self._table_row(step, group, episode) for group in samples for episode in group.episodes]
        if rows:
            record["train/samples"] = wandb.Table(columns=_COLUMNS, data=rows)
        self._run.log(record)

    def close(self, has_failed: bool = False) -> None:
        import wandb

        self._run.finish(exit_code=int(has_failed))
        wandb.teardown()  # ends W&B's own process, which is left to `atexit` otherwise

    def _table_row(self, step: int, group: Group, episode: Episode) -> list[Any]:
        """Describes an episode by its last context, which is cut in two at its first sampled token."""
        segment = episode.segments[-1]
        token_ids = segment.token_ids.tolist()
        prompt_length = int(segment.sampled.argmax()) or len(token_ids)
        prompt = self._text(token_ids[:prompt_length])
        response = self._text(token_ids[prompt_length:])
        return [step, group.row, episode.status, episode.reward, episode.advantage, prompt, response]

    def _text(self, token_ids: Sequence[int]) -> str:
        text = self._redact("".join(self._vocabulary.pieces(token_ids)))
        half = _MAX_CHARACTERS // 2
        return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"


def _run_id(folder: Path) -> str:
    """Returns W&B's id for this run. It is kept in the run folder, so that a resume continues the same W&B run."""
    path = folder / WANDB_ID
    if not path.exists():
        path.write_text(uuid.uuid4().hex[:12])
    return path.read_text().strip()
