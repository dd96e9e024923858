"""What goes on around the algorithm's steps: timing, validation, logging and saving."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace

import numpy as np

from nemo_rl.checkpoint.saver import Saver
from nemo_rl.checkpoint.store import Progress
from nemo_rl.concurrency import in_thread
from nemo_rl.engine_load import EngineLoad
from nemo_rl.errors import abridged
from nemo_rl.protocols import WeightSync
from nemo_rl.rollout.scheduler import Batch, Scheduler
from nemo_rl.stopwatch import Stopwatch
from nemo_rl.tracking.metrics import Metrics, prefixed, train_metrics
from nemo_rl.tracking.tracker import Tracker
from nemo_rl.training import StepResult
from nemo_rl.types import Group
from nemo_rl.validation import Validator

log = logging.getLogger(__name__)

type Callback = Callable[[dict[str, float]], object]


class TimedSync:
    """A `WeightSync` that times each `publish`, and leaves it out once the run has been told to stop."""

    def __init__(self, weights: WeightSync, stop: asyncio.Event) -> None:
        self.stopwatch = Stopwatch()
        self._weights = weights
        self._stop = stop

    def training(self) -> AbstractAsyncContextManager[None]:
        return self._weights.training()

    async def publish(self, version: int) -> None:
        if self._stop.is_set():  # Publishing may have to wait for running requests, and nothing more is sampled.
            return
        with self.stopwatch.running():
            await self._weights.publish(version)


class StepTimer:
    """Turns the running totals of a run's parts into the timing metrics of one step."""

    def __init__(self, generation: Stopwatch, training: Stopwatch, weight_sync: Stopwatch, load: EngineLoad) -> None:
        self._clocks: dict[str, Callable[[], float]] = {
            "total_step_time": time.perf_counter,
            "generation": lambda: generation.seconds,
            "policy_training": lambda: training.seconds,
            "weight_sync": lambda: weight_sync.seconds,
            "idle/engines": lambda: load.idle_seconds,
            "tail": lambda: load.tail_seconds,
        }
        self._at_start = self._read_clocks()

    def restart(self) -> None:
        self._at_start = self._read_clocks()

    def metrics(self, trained_tokens: float) -> Metrics:
        """Return the metrics of the time since the last restart."""
        seconds = {name: now - self._at_start[name] for name, now in self._read_clocks().items()}
        total = seconds["total_step_time"]
        seconds["idle/trainer"] = total - seconds["policy_training"] - seconds["weight_sync"]
        performance = {"trained_tokens_per_sec": trained_tokens / total, "tail_share": seconds.pop("tail") / total}
        return prefixed("timing/train", seconds) | prefixed("performance", performance)

    def _read_clocks(self) -> dict[str, float]:
        return {name: clock() for name, clock in self._clocks.items()}


@dataclass(frozen=True)
class Observer:
    """Shows each step to the user's callback, which stops the run by returning True."""

    callback: Callback | None
    stop: asyncio.Event

    async def show(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self.callback:
            return
        # On a thread, since async rollouts go on meanwhile, and the gateway must answer them.
        answer = await in_thread(self.callback, {"step": step, **metrics})
        if answer is True or answer is np.True_:  # Not what is merely true, such as the count that `write` returns.
            log.info("Stopping at step %d, as the callback asks.", step)
            self.stop.set()


class Steps:
    """Keeps the record of a run's steps: each is timed and logged, and is validated and saved when that is due."""

    def __init__(
        self,
        scheduler: Scheduler,
        timer: StepTimer,
        validator: Validator,
        tracker: Tracker,
        saver: Saver,
        observer: Observer,
    ) -> None:
        self._scheduler = scheduler
        self._timer = timer
        self._validator = validator
        self._tracker = tracker
        self._saver = saver
        self._observer = observer
        self._progress = saver.checkpoints.start  # as of the last step that was trained
        self._unlogged: list[Group] | None = None  # that step's groups, until it is logged
        self._updates = 0  # that the steps so far have applied, since the workers started
        self.resumed_step = self._progress.step

    async def begin(self) -> None:
        """Validate a new run's starting weights if that is asked for, and start timing the first step."""
        if self.resumed_step == 0:
            metrics = await self._validator.run_if_due(0, is_last=False)
            if metrics:
                await self._tracker.record(0, metrics)
                await self._observer.show(0, metrics)
        self._timer.restart()

    def trained(self, batch: Batch, result: StepResult) -> None:
        """Take note that the policy now has the weights of `result.step`."""
        metrics = prefixed("train", train_metrics(result.groups, batch.rejected, result.step) | result.metrics)
        sampler = self._scheduler.sampler
        metrics |= prefixed("train", sampler.metrics)
        planned_rows = self._progress.planned_rows + batch.size
        self._progress = Progress(result.step, sampler.dealt, sampler.pending, metrics, planned_rows, sampler.state)
        self._unlogged = [*result.groups, *batch.rejected]
        self._updates += int(result.metrics["num_updates"])

    async def validate_log_and_save(self) -> None:
        """Finish the step that was just trained. Training waits meanwhile, so a validation measures one version."""
        step = self._progress.step
        self._add_timing()
        self._add_metrics(await self._validator.run_if_due(step, is_last=self._scheduler.finished))
        await self._log()
        await self._observer.show(step, self._progress.metrics)
        await self._saver.raise_if_failed()
        if self._saver.checkpoints.is_due(step):
            await self._begin_save()
        self._timer.restart()

    async def end(self) -> None:
        """Save the last step that was trained, unless that has been done, and wait until it is published."""
        await self._saver.finish()
        if self._saver.checkpoints.lacks(self._progress.step):
            await self._begin_save()
            await self._saver.finish()

    async def rescue(self) -> None:
        """Log and save the last step that was trained, as far as the error that is ending the run allows."""
        step = self._progress.step
        if self._unlogged is not None and "timing/train/total_step_time" not in self._progress.metrics:
            self._add_timing()
        with suppress(Exception):  # The logger may be what has failed.
            await self._log()
            await self._tracker.flush()
        try:
            await self._saver.finish()
        except Exception as error:
            log.warning("%s", abridged(str(error)))
        if not self._saver.checkpoints.lacks(step):
            return
        try:
            await self._saver.require_updates(self._updates)
            await self._saver.begin(self._progress)
            await self._saver.finish()
        except Exception as error:
            log.warning("Step %d could not be saved. %s", step, abridged(str(error)))
        else:
            log.warning("The run has failed, but step %d is saved in %s.", step, self._saver.checkpoints.latest)

    def _add_timing(self) -> None:
        self._add_metrics(self._timer.metrics(self._progress.metrics["train/global_valid_toks"]))

    def _add_metrics(self, metrics: Metrics) -> None:
        self._progress = replace(self._progress, metrics={**self._progress.metrics, **metrics})

    async def _log(self) -> None:
        groups = self._unlogged
        self._unlogged = None
        if groups is not None:
            await self._tracker.record(self._progress.step, self._progress.metrics, groups)

    async def _begin_save(self) -> None:
        await self._tracker.flush()  # A resumed run never logs this step again.
        await self._saver.begin(self._progress)
