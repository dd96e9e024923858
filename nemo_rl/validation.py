"""Validation between the steps of a run, and the early stop that it may call for."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from nemo_rl.concurrency import unless
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.errors import abridged
from nemo_rl.rollout.runner import RolloutRunner
from nemo_rl.tracking.metrics import Metrics, prefixed
from nemo_rl.tracking.scores import Scoring
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_STOP_KEY = "grpo.stop_at_validation_metric"


def has_reached_target(config: GrpoConfig, metrics: Mapping[str, float]) -> bool:
    """Say whether a step's metrics end the run. A checkpoint keeps them, so a resume comes to the same answer."""
    value = metrics.get(config.stop_metric or "")
    threshold = config.stop_at_validation_threshold
    return value is not None and threshold is not None and value >= threshold


def warn_of_unplayed_datasets(config: GrpoConfig, prompts: Prompts) -> None:
    """Warn if `max_val_samples`, which takes the first rows, never gets to a dataset."""
    played = prompts.names(config.max_val_samples)
    if unplayed := [name or "the rest" for name in prompts.names() if name not in played]:
        log.warning("grpo.max_val_samples: the first rows end before %s, which goes unscored.", ", ".join(unplayed))


@dataclass(frozen=True)
class Validator:
    runner: RolloutRunner
    prompts: Prompts | None
    config: GrpoConfig
    stop: asyncio.Event
    tracker: Tracker

    async def run_if_due(self, step: int, is_last: bool) -> Metrics:
        """Validate the weights of `step`. There are no metrics if none is due, or if the run stops meanwhile."""
        if self.prompts is None or not self._is_due(step, is_last):
            return {}
        started = time.perf_counter()
        groups = await unless(self.stop, self.runner.validate(self.prompts, step))
        if groups is None:
            return {}
        timing = {"timing/validation/total_validation_time": time.perf_counter() - started}
        await self.tracker.record_validation(step, groups)
        scoring = Scoring(self.config.val_pass_above, self.prompts.source_row)
        metrics = prefixed("validation", scoring.metrics(groups))
        self._stop_at_target(step, metrics)
        return metrics | timing

    def _stop_at_target(self, step: int, metrics: Metrics) -> None:
        name = self.config.stop_metric
        if name and name not in metrics:
            known = ", ".join(each.removeprefix("validation/") for each in metrics)
            log.warning("%s: there is no %s, so the run goes on. There are %s.", _STOP_KEY, name, abridged(known))
        elif name and has_reached_target(self.config, metrics):
            log.info("Stopping at step %d: %s is %g, which reaches its threshold.", step, name, metrics[name])
            self.stop.set()

    def _is_due(self, step: int, is_last: bool) -> bool:
        if step == 0:
            return self.config.val_at_start
        if is_last and self.config.val_at_end:
            return True
        return self.config.val_period > 0 and step % self.config.val_period == 0
