"""Weights & Biases. Its outages never stop training."""

import logging
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.config.schema import Wandb
from nemo_rl.types import Json

log = logging.getLogger(__name__)


class WandbSink:
    def __init__(self, config: Wandb, resolved: Json, folder: Path) -> None:
        self._config, self._resolved, self._folder = config, resolved, folder
        self._run: Any = None

    def open(self) -> None:
        id_file = self._folder / "wandb_id"  # A resumed run continues the same W&B run.
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        try:
            import wandb

            # It would otherwise record our command line and output, in which overrides may carry keys.
            settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True)
            options = {"id": id_file.read_text(), "resume": "allow", "dir": self._folder, "settings": settings}
            self._run = wandb.init(**self._config.model_dump(), config=self._resolved, **options)
            self._run.define_metric("*", step_metric="step")
        except Exception as error:
            log.warning("W&B is off for this run: %s", error)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        try:
            if self._run:  # not W&B's own step, which cannot go back after a resume
                self._run.log({"step": step, **metrics})
        except Exception as error:
            log.warning("W&B did not take step %d: %s", step, error)

    def close(self) -> None:
        if self._run:
            self._run.finish()
