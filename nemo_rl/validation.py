"""Validation between the steps of a run."""

import asyncio
import time
from dataclasses import dataclass

from nemo_rl.concurrency import unless
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.rollout.runner import RolloutRunner
from nemo_rl.tracking.metrics import Metrics, prefixed, validation_metrics
from nemo_rl.tracking.tracker import Tracker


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
        return prefixed("validation", validation_metrics(groups)) | timing

    def _is_due(self, step: int, is_last: bool) -> bool:
        if step == 0:
            return self.config.val_at_start
        if is_last and self.config.val_at_end:
            return True
        return self.config.val_period > 0 and step % self.config.val_period == 0
