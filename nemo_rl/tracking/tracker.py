"""Hands each step to the console, the run folder and W&B, without holding up the next."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from nemo_rl.concurrency import Thread
from nemo_rl.config.schema import Logger
from nemo_rl.errors import ComponentError
from nemo_rl.tracking.console import Display
from nemo_rl.tracking.files import RunFolder
from nemo_rl.tracking.wandb_sink import WandbSink
from nemo_rl.types import Group, Json

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, config: Logger, resolved: Json, resumed_step: int, total_steps: int) -> None:
        self._folder = RunFolder(config, resolved, resumed_step)
        self._display = Display(resumed_step, total_steps)
        self._disk, self._network = Thread(), Thread()
        self._writing: asyncio.Future[None] | None = None
        self._wandb = WandbSink(config.wandb, resolved, self._folder.path) if config.wandb_enabled else None
        if self._wandb:
            self._network.run(self._wandb.open)

    async def record(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group] = ()) -> None:
        await self.flush()
        self._writing = self._disk.run(self._folder.write, step, metrics, groups)
        if self._wandb:
            self._network.run(self._wandb.write, step, metrics)
        self._display.show(step, metrics, groups)

    async def flush(self) -> None:
        """Returns once everything recorded is on disk."""
        writing, self._writing = self._writing, None
        try:
            if writing:
                await asyncio.shield(writing)
        except OSError as error:
            raise ComponentError("logger", f"cannot write to {self._folder.path}: {error}") from None

    async def close(self) -> None:
        self._display.close()
        try:
            if self._wandb:
                await asyncio.wait_for(self._network.run(self._wandb.close), 60)
        except Exception as error:
            log.warning("W&B did not finish: %r", error)
        await self.flush()
        self._disk.close()
        self._network.close()
