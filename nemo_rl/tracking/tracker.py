"""Hands each step to the console, the run folder, TensorBoard, W&B and MLflow, without holding up the next."""

import asyncio
import importlib.util
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from nemo_rl.concurrency import Thread
from nemo_rl.config.schema import LoggerConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.tracking.account import SamplerProgress, failed_step_account, step_account
from nemo_rl.tracking.background import BackgroundSink
from nemo_rl.tracking.console import ConsoleLog
from nemo_rl.tracking.files import TENSORBOARD, RunFolder
from nemo_rl.tracking.mlflow_sink import MlflowSink
from nemo_rl.tracking.samples import pick_samples
from nemo_rl.tracking.tensorboard_sink import TensorBoardSink
from nemo_rl.tracking.wandb_sink import WandbSink
from nemo_rl.types import Group, MostlyFailedError


class Tracker:
    """Records a run's steps. `tokenizer` is Hugging Face's; without a fast one, reports and samples show token ids."""

    def __init__(
        self,
        config: LoggerConfig,
        redact: Redactor,
        resumed_step: int,
        total_steps: int,
        num_rows: int,
        sampler: SamplerProgress,
        tokenizer: Any = None,
        shows_bar: bool = True,
    ) -> None:
        self._num_rows = num_rows
        self._sampler = sampler
        with as_logger_error(Path(config.log_dir).absolute()):
            self._folder = RunFolder(config, redact, resumed_step, tokenizer_json(tokenizer))
        self._disk = Thread()
        self._writing: asyncio.Future[None] | None = None
        self._console = ConsoleLog(resumed_step, total_steps, shows_bar)
        self._sinks = _start_sinks(config, redact, self._folder.path, resumed_step)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Closes the tracker, after recording the error that is ending the run."""
        try:
            if isinstance(error, Exception):
                with suppress(ComponentError):  # A full disk must not hide that error.
                    await self._record_ending(error)
        finally:
            await self.close(has_failed=isinstance(error, Exception))

    async def record(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group] = ()) -> None:
        """Starts to write a step, once the one before it is on disk."""
        await self.flush()
        account = step_account(groups, self._num_rows, self._sampler) if groups else None
        self._writing = self._disk.run(self._folder.write, step, metrics, groups, account)
        samples = pick_samples(step, groups)
        for sink in self._sinks:
            sink.write(step, metrics, samples)
        self._console.show(step, metrics, groups)

    async def record_validation(self, step: int, groups: Sequence[Group]) -> None:
        """Starts to write a validation's episodes. Its metrics go to `record`, with the step's."""
        await self.flush()
        self._writing = self._disk.run(self._folder.write_validation, step, groups)

    async def flush(self) -> None:
        """Returns once everything recorded is in the run folder."""
        if not self._writing:
            return
        try:
            with as_logger_error(self._folder.path):
                await asyncio.shield(self._writing)
        finally:
            if self._writing.done():  # If we were cancelled instead, `close` must still wait for it.
                self._writing = None

    async def close(self, has_failed: bool = False) -> None:
        self._console.close()
        try:
            await self.flush()
        finally:
            self._disk.close()
            await asyncio.gather(*(sink.close(has_failed) for sink in self._sinks))

    async def _record_ending(self, error: Exception) -> None:
        await self.flush()
        account = None
        if isinstance(error, MostlyFailedError):
            self._writing = self._disk.run(self._folder.write_failures, error.phase, error.step, error.groups)
            await self.flush()
            if error.phase == "train":
                account = {"step": error.step, **failed_step_account(error.groups, self._num_rows, self._sampler)}
        self._writing = self._disk.run(self._folder.write_ending, _describe(error), account)
        await self.flush()


def require_loggers(config: LoggerConfig) -> None:
    """Refuse a logger whose package is not installed."""
    if config.mlflow_enabled and not importlib.util.find_spec("mlflow"):
        raise InputError("logger.mlflow_enabled: mlflow is not installed; add `--extra mlflow` to `uv run`")


def _describe(error: Exception) -> str:
    if isinstance(error, ComponentError | InputError):
        return str(error)
    return "".join(traceback.format_exception(error))


def _start_sinks(config: LoggerConfig, redact: Redactor, folder: Path, resumed_step: int) -> list[BackgroundSink]:
    sinks = []
    if config.tensorboard_enabled:
        sinks.append(BackgroundSink("TensorBoard", partial(TensorBoardSink, folder / TENSORBOARD, resumed_step)))
    if config.wandb_enabled:
        sinks.append(BackgroundSink("W&B", partial(WandbSink, config.wandb, redact, folder)))
    if config.mlflow_enabled:
        sinks.append(BackgroundSink("MLflow", partial(MlflowSink, config.mlflow, redact, folder)))
    return sinks


def tokenizer_json(tokenizer: Any) -> str | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str() if backend else None


@contextmanager
def as_logger_error(folder: Path) -> Iterator[None]:
    """Report a failure to write to the run folder as the logger's."""
    try:
        yield
    except OSError as error:
        raise ComponentError("logger", f"cannot write to {folder}: {error}") from None
