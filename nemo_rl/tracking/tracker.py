"""Hands each step to the console, the run folder, TensorBoard and W&B, without holding up the next."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nemo_rl.concurrency import Thread
from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import ComponentError
from nemo_rl.tracking.account import Deals, account
from nemo_rl.tracking.background import Background
from nemo_rl.tracking.console import Display
from nemo_rl.tracking.files import TENSORBOARD, RunFolder
from nemo_rl.tracking.samples import pick_samples
from nemo_rl.tracking.tensorboard_sink import TensorBoardSink
from nemo_rl.tracking.wandb_sink import WandbSink
from nemo_rl.types import Group


class Tracker:
    def __init__(
        self,
        config: Config,
        redact: Redactor,
        resumed_step: int,
        total_steps: int,
        rows: int,
        deals: Deals,
        tokenizer: Any = None,
    ) -> None:
        """`tokenizer` is Hugging Face's. Without a fast one, reports and samples show token ids."""
        self._rows, self._deals, self._folder = rows, deals, RunFolder(config.logger, redact)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        with self._naming_the_folder():
            self._folder.open(redact.config(), resumed_step, backend.to_str() if backend else None)
        self._display, self._disk = Display(resumed_step, total_steps), Thread()
        self._writing: asyncio.Future[None] | None = None
        self._sinks: list[Background] = []
        if config.logger.tensorboard_enabled:
            events = TensorBoardSink(self._folder.path / TENSORBOARD, resumed_step)
            self._sinks.append(Background("TensorBoard", events))
        if config.logger.wandb_enabled:
            self._sinks.append(Background("W&B", WandbSink(config.logger.wandb, redact, self._folder.path)))

    async def record(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group] = ()) -> None:
        await self.flush()
        prompts = account(groups, self._rows, self._deals) if groups else None
        self._writing = self._disk.run(self._folder.write, step, metrics, groups, prompts)
        for sink in self._sinks:
            sink.write(step, metrics, pick_samples(step, groups))
        self._display.show(step, metrics, groups)

    async def flush(self) -> None:
        """Returns once everything recorded is in the run folder."""
        if self._writing:
            with self._naming_the_folder():
                try:
                    await asyncio.shield(self._writing)
                finally:
                    if self._writing.done():  # If we were cancelled instead, `close` must still wait for it.
                        self._writing = None

    async def close(self) -> None:
        self._display.close()
        try:
            await self.flush()
        finally:
            self._disk.close()
            await asyncio.gather(*(sink.close() for sink in self._sinks))

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ComponentError("logger", f"cannot write to {self._folder.path}: {error}") from None
