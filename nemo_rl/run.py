"""Wires a training run together."""

import asyncio
import gc
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import filelock

from nemo_rl.algorithm.kl_in_reward import KlInReward
from nemo_rl.algorithm.packing import Packing
from nemo_rl.checkpoint.identity import RunIdentity, file_digests, fixed_settings, function_digest, function_key
from nemo_rl.checkpoint.origin import find_origin, record_of_origin, require_model_of
from nemo_rl.checkpoint.saver import Saver
from nemo_rl.checkpoint.store import Checkpoint, Checkpoints, Progress
from nemo_rl.concurrency import both, in_thread
from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.prompts import load_prompts
from nemo_rl.environments.gym.data import locate_data
from nemo_rl.environments.python.environment import require_playable
from nemo_rl.errors import InputError
from nemo_rl.grpo import grpo
from nemo_rl.job import Job
from nemo_rl.judge.model import load_judge_info
from nemo_rl.placement.advice import log_plan
from nemo_rl.placement.census import Census
from nemo_rl.placement.flops import Flops, peak_flops
from nemo_rl.placement.plan import make_plan
from nemo_rl.resume import (
    print_change_of_learning_rate,
    print_changes,
    require_same,
    require_same_mix,
    require_same_prompts,
    require_same_reward,
)
from nemo_rl.rollout.curriculum import Curriculum
from nemo_rl.rollout.failures import FailureGuard
from nemo_rl.rollout.runner import RolloutRunner, RunLength
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.rollout.scheduler import Scheduler, planned_steps
from nemo_rl.startup import DriverModel, StartedModel, load_model_info, require_back_ends, start_rollouts
from nemo_rl.steps import Callback, Observer, Steps, StepTimer, TimedSync
from nemo_rl.tracking.files import write_config
from nemo_rl.tracking.ownership import claim_run_folder, keep_logs_of_original
from nemo_rl.tracking.tracker import Tracker, as_logger_error, require_loggers
from nemo_rl.training import Compute, Trainer
from nemo_rl.types import Episode, ModelInfo
from nemo_rl.validation import Validator, has_reached_target, warn_of_unplayed_datasets
from nemo_rl.workers.cluster import reserve_cluster
from nemo_rl.workers.group import WorkerGroup, start_workers
from nemo_rl.workers.judges import start_with_judge

log = logging.getLogger(__name__)

_MODEL = "policy.model_name"


class Run(Job):
    """`nemo-rl train`."""

    def __init__(
        self,
        config: Config,
        redact: Redactor,
        function: Callable[..., object] | Sequence[Callable[..., object] | str] | None = None,
        callback: Callback | None = None,
    ) -> None:
        """`function` is what `env.reward` or `env.agent` names, if it was given to `nemo_rl.train`."""
        super().__init__(config, redact)
        self._start_time = time.monotonic()
        self._callback = callback
        require_back_ends(config.policy)
        require_loggers(config.logger)
        self._prompts, self._validation = load_prompts(locate_data(config, redact), self.config.env)
        self._fixed_settings = fixed_settings(config, self._prompts.fingerprint)
        self._contents = file_digests(config)
        if function is not None:
            self._contents[function_key(config.env)] = function_digest(function)
        if self._validation is not None:
            self._contents["data.validation.data_path"] = self._validation.fingerprint
        self._warn_of_doubtful_settings()

    async def work(self) -> None:
        config = self.config
        self._lock_folders()
        checkpoints = Checkpoints(config.checkpointing)
        start = checkpoints.start
        origin = find_origin(config, checkpoints.resumed, self._fixed_settings)
        self._contents |= record_of_origin(origin, checkpoints.resumed)
        if saved := checkpoints.resumed:
            print_changes(saved, self.redact.config(), self._contents)
            require_same(saved, self._fixed_settings)
            require_same_mix(saved, self._prompts.mix)
            require_same_prompts(saved, config, self._contents)
        sampler = self._make_sampler(start)
        if saved:
            has_stopped_early = has_reached_target(config.grpo, start.metrics)
            if has_stopped_early:
                log.info("At step %d, %s had reached its threshold.", start.step, config.grpo.stop_metric)
            if has_stopped_early or start.step >= config.grpo.max_num_steps or not sampler.left:
                await self._return_finished_run(saved)
                return
            print_change_of_learning_rate(saved, config, self._prompts.mix)

        start_model = partial(self._start_workers, checkpoints, origin, self.add_component("workers"))
        length = RunLength(
            self._planned_steps(start), config.grpo.num_prompts_per_step / self._prompts.mix.places_in(1)
        )
        data = [self._validation, self._prompts]
        runner, started = await start_rollouts(self, start_model, data, length, self._prompts.names())
        log.info("Ready after %.0f s, at step %d.", time.monotonic() - self._start_time, start.step)
        await self._train(started, runner, sampler, checkpoints)
        log.info("The logs are in %s.", config.logger.log_dir)
        if checkpoints.latest:
            log.info("The model is in %s.", checkpoints.latest / "model")

    def _planned_steps(self, start: Progress) -> int:
        return planned_steps(self.config.grpo, self._prompts.mix, start.step, start.planned_rows)

    def _make_sampler(self, start: Progress) -> PromptSampler:
        config = self.config
        prompts = self._prompts
        curriculum = None
        if config.data.curriculum.enabled:
            counts = start.sampler.curriculum if start.sampler else ""
            curriculum = Curriculum(config.data.curriculum, len(prompts), prompts.source_row, counts)
        seed = config.grpo.seed if config.data.shuffle else None
        epochs = config.grpo.max_num_epochs
        return PromptSampler(prompts.mix, epochs, seed, start.dealt, start.pending, start.sampler, curriculum)

    async def _return_finished_run(self, saved: Checkpoint) -> None:
        """Leave the run's own logs in its folder, if its result is one that these settings may claim."""
        require_same_reward(saved, self._contents)
        await in_thread(self._load_model_info, saved)
        folder = Path(self.config.logger.log_dir)
        with as_logger_error(folder):
            claim_run_folder(folder, saved.identity.id, saved.progress)
        log.warning("Nothing is left to train: %s is the end of this run, and is left as it is.", saved.path)

    def _warn_of_doubtful_settings(self) -> None:
        config = self.config
        if config.grpo.lag and not config.loss_fn.use_importance_sampling_correction:
            log.warning("Async rollouts come from older weights: see loss_fn.use_importance_sampling_correction.")
        if self._validation is not None:
            warn_of_unplayed_datasets(config.grpo, self._validation)
        validates = self._validation is not None and config.grpo.val_period > 0
        ranks_by_validation = (config.checkpointing.metric_name or "").startswith("val")
        if validates and ranks_by_validation and config.checkpointing.save_period % config.grpo.val_period:
            log.warning("checkpointing.save_period is no multiple of grpo.val_period: some checkpoints go unranked.")

    def _lock_folders(self) -> None:
        """Lock the run's folders against other runs, until it ends."""
        config = self.config
        folders = {Path(config.logger.log_dir).resolve(): "logger.log_dir"}
        if config.checkpointing.enabled:
            folders[Path(config.checkpointing.checkpoint_dir).resolve()] = "checkpointing.checkpoint_dir"
        for folder, key in folders.items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self.stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"{key}: another run is using {folder}") from None
            except OSError as error:
                raise InputError(f"{key}: {error}") from None

    def _load_model_info(self, saved: Checkpoint | None) -> DriverModel:
        model = load_model_info(self.config.policy)
        if saved:
            require_same(saved, {_MODEL: model.files.info.fingerprint})
        return model

    async def _start_workers(
        self, checkpoints: Checkpoints, origin: Checkpoint | None, cleanup: AsyncExitStack
    ) -> StartedModel[WorkerGroup]:
        model, cluster = await both(
            in_thread(self._load_model_info, checkpoints.resumed),
            reserve_cluster(self.config.cluster, self.config.policy, self.children, cleanup),
        )
        if origin and not checkpoints.resumed:
            require_model_of(origin, self.config.policy, model.files.info.fingerprint)
            log.info("Starting from the weights and the optimizer of %s.", origin.path)
        require_playable(model.chat_format, [self._prompts, self._validation])
        judge = await in_thread(load_judge_info, self.config)
        plan = make_plan(self.config, model.files.info, cluster.nodes, judge.files.info if judge else None)
        log_plan(self.config, plan)
        workers, judge_engines = await start_with_judge(start_workers(cluster, plan, checkpoints.latest), cluster, plan)
        served_judge = judge.served_by(judge_engines, self.config) if judge else None
        return StartedModel(model, workers.engine, workers, served_judge)

    async def _train(
        self,
        started: StartedModel[WorkerGroup],
        runner: RolloutRunner,
        sampler: PromptSampler,
        checkpoints: Checkpoints,
    ) -> None:
        """Make the parts that the algorithm calls, and run it."""
        config = self.config
        workers = started.workers
        files = started.model.files
        start = checkpoints.start
        rows = len(self._prompts)
        total_steps = self._planned_steps(start)
        identity = self._claim_identity(checkpoints.resumed, files.info)
        stop = self._stop_event()

        async def play(group_id: int, row: int) -> tuple[Episode, ...]:
            count = config.grpo.num_generations_per_prompt
            return await runner.play(self._prompts[row], group_id, count, step=scheduler.version)

        def write_description(checkpoint: Path) -> None:
            files.save(checkpoint / "model", workers.plan.ranks[0][0].precision)
            write_config(checkpoint, self.redact.config())

        shows_bar = not config.env.in_process  # It would draw over a debugger's prompt.
        tracker = Tracker(
            config.logger, self.redact, start.step, total_steps, rows, sampler, files.tokenizer, shows_bar
        )
        await self.stack.enter_async_context(tracker)
        failures = FailureGuard(self._prompts.source_row, has_one_row=self._prompts.num_source_rows == 1)
        lull = workers.precedence.lull if workers.precedence else None
        scheduler = Scheduler(sampler, play, config.grpo, start.step, stop, failures, self._prompts.dataset_of, lull)
        trainer = self._make_trainer(workers, files.info, total_steps)
        weights = TimedSync(workers.weights, stop)
        saver = Saver(checkpoints, identity, workers.policy, weights, write_description)
        self.stack.push_async_callback(saver.abandon)
        steps = Steps(
            scheduler,
            StepTimer(scheduler.stopwatch, trainer.stopwatch, weights.stopwatch, workers.engine.load),
            Validator(runner, self._validation, config.grpo, stop, tracker),
            tracker,
            saver,
            Observer(self._callback, stop),
        )
        gc.collect()
        gc.freeze()  # Each full collection would walk all that was imported, for a third of a second.
        self.stack.callback(gc.unfreeze)
        try:
            async with scheduler:
                await workers.supervise(grpo(config.grpo, scheduler, trainer, weights, steps))
            await steps.end()
        except Exception:
            await steps.rescue()
            raise

    def _claim_identity(self, saved: Checkpoint | None, model: ModelInfo) -> RunIdentity:
        """Take the checkpoint's identity or else a new one, and give it to the run folder."""
        run_id = saved.identity.id if saved else uuid.uuid4().hex
        folder = Path(self.config.logger.log_dir)
        with as_logger_error(folder):
            claim_run_folder(folder, run_id, saved.progress if saved else Progress())
            if saved:
                keep_logs_of_original(folder, saved.path.parent)
        return RunIdentity(run_id, self._fixed_settings | {_MODEL: model.fingerprint}, self._contents)

    def _make_trainer(self, workers: WorkerGroup, model: ModelInfo, total_steps: int) -> Trainer:
        config = self.config
        shares_prompts = model.plain_reason is None
        plan = workers.plan
        spec, place = plan.ranks[0]
        peak = peak_flops(workers.cluster.nodes[place.node].gpus[place.gpus[0]].name) if place.gpus else None
        flops = Flops.of(Census.of(model), trains_weights=not config.policy.lora_cfg.enabled)
        return Trainer(
            workers.policy,
            Packing(plan.micro_batch_tokens, plan.dp_size, shares_prompts, config.loss_fn.needs_whole_episodes),
            config.policy,
            config.loss_fn,
            planned_steps=total_steps,
            max_logprob_error=config.grpo.seq_logprob_error_threshold,
            # On a CPU the two would share the cores, and timing would decide the order in which gradients are added.
            starts_early=config.can_train_early and spec.device == "cuda" and not plan.offload,
            compute=Compute(flops, peak and peak * len(plan.ranks)),
            kl_in_reward=KlInReward.of(config.grpo, config.loss_fn),
            make_way=workers.precedence.make_way if workers.precedence else None,
        )

    def _stop_event(self) -> asyncio.Event:
        """Return an event that the run's deadline sets, and that a signal sets if the run saves checkpoints."""
        stop = asyncio.Event()
        seconds = self.config.checkpointing.must_save_after_s
        if seconds is not None:
            asyncio.get_running_loop().call_later(self._start_time + seconds - time.monotonic(), stop.set)
        if self.config.checkpointing.enabled:
            self.save_on_signals(stop)
        return stop


def run(config: Config, redact: Redactor) -> int:
    return asyncio.run(Run(config, redact).execute())
