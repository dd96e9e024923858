"""The algorithm. Sync is async with a lag of 0, so there is only one loop."""

from nemo_rl.algorithm.advantages import with_step_advantages
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.protocols import WeightSync
from nemo_rl.rollout.scheduler import Scheduler
from nemo_rl.steps import Steps
from nemo_rl.training import Trainer
from nemo_rl.types import Group


async def grpo(config: GrpoConfig, scheduler: Scheduler, trainer: Trainer, weights: WeightSync, steps: Steps) -> None:
    """Train for as long as the scheduler has batches. The weights after step N are version N."""

    async def begin_step(finished: list[Group]) -> None:
        async with weights.training():
            await trainer.begin_with(with_step_advantages(finished, config))

    step = steps.resumed_step
    async with weights.training():
        await weights.publish(step)
    await steps.begin()

    scheduler.admit(step)
    while batch := await scheduler.take(meanwhile=begin_step if trainer.starts_early else None):
        step += 1
        groups = with_step_advantages(batch.kept, config)
        async with weights.training():
            result = await trainer.step(step, groups)
            steps.trained(batch, result)
            await weights.publish(step)
        await steps.validate_log_and_save()
        scheduler.admit(step)
