"""`nemo-rl eval`: measures a model's mean reward, with its standard error, and pass@k."""

import asyncio
import json
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import filelock

from nemo_rl.checkpoint.store import Progress, saved_steps
from nemo_rl.commands.engines_alone import WITHOUT_TRAINER, start_engines_alone
from nemo_rl.concurrency import both, first, in_thread
from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.prompts import Prompts, load_prompts
from nemo_rl.environments.gym.data import locate_data
from nemo_rl.environments.python.environment import require_playable
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.job import Job
from nemo_rl.startup import StartedModel, load_model_info, require_back_ends, start_rollouts
from nemo_rl.tracking.files import RunFolder
from nemo_rl.tracking.metrics import prefixed
from nemo_rl.tracking.ownership import claim_run_folder
from nemo_rl.tracking.scores import Scoring
from nemo_rl.tracking.tracker import as_logger_error, tokenizer_json
from nemo_rl.types import Group, Json
from nemo_rl.validation import warn_of_unplayed_datasets
from nemo_rl.workers.cluster import reserve_cluster
from nemo_rl.workers.replicas import Replicas

_PLAIN_SCORING = Scoring()


def evaluate(config: Config, redact: Redactor, checkpoint: Path | None, samples: int | None) -> int:
    """Play the validation rows, or else the training rows, with engines alone, and print a summary as JSON."""
    if samples is not None and samples < 1:
        raise InputError("--samples: must be at least 1")
    model = config.policy.model_name
    if checkpoint:
        model = _model_of(checkpoint, "--checkpoint")
    elif origin := config.checkpointing.resume_from:
        model = _model_of(Path(origin), "checkpointing.resume_from")
    changes = {
        "policy.model_name": model,
        "grpo.val_num_generations_per_prompt": samples or config.grpo.val_num_generations_per_prompt,
        "logger.log_dir": str(Path(config.logger.log_dir, "eval")),
        **WITHOUT_TRAINER,
    }
    return asyncio.run(_Evaluation(config.changed(changes), redact).execute())


class _Evaluation(Job):
    async def work(self) -> None:
        require_back_ends(self.config.policy)
        train, validation = load_prompts(locate_data(self.config, self.redact), self.config.env)
        prompts = validation or train
        warn_of_unplayed_datasets(self.config.grpo, prompts)
        start_model = partial(self._start_engines, prompts, self.add_component("workers"))
        runner, started = await start_rollouts(self, start_model, [prompts])
        watching = [engine.watch() for engine in started.workers.handles]
        groups = await first(runner.validate(prompts, step=0), *watching)
        about = {"model": self.config.policy.model_name, "data": "validation" if validation else "train"}
        scoring = Scoring(self.config.grpo.val_pass_above, prompts.source_row)
        print(self.redact(json.dumps({**about, **summarise(groups, scoring)}, indent=1)))
        self._save(groups, scoring, started.model.files.tokenizer)

    def _save(self, groups: Sequence[Group], scoring: Scoring, tokenizer: Any) -> None:
        """Write a run folder that has this validation as its step 0, so that the report can show it."""
        path = Path(self.config.logger.log_dir)
        with as_logger_error(path), filelock.FileLock(path / ".lock"):  # Evaluations may run side by side.
            claim_run_folder(path, uuid.uuid4().hex, Progress())
            folder = RunFolder(self.config.logger, self.redact, 0, tokenizer_json(tokenizer))
            folder.write_validation(0, groups)
            folder.write(0, prefixed("validation", scoring.metrics(groups)), groups=(), account=None)

    async def _start_engines(self, prompts: Prompts, cleanup: AsyncExitStack) -> StartedModel[Replicas]:
        model, cluster = await both(
            in_thread(load_model_info, self.config.policy),
            reserve_cluster(self.config.cluster, self.config.policy, self.children, cleanup),
        )
        require_playable(model.chat_format, [prompts])
        return await start_engines_alone(self.config, model, cluster)


def summarise(groups: Sequence[Group], scoring: Scoring = _PLAIN_SCORING) -> Json:
    """Summarise the rewards of all the rows, and of each dataset's."""
    if not scoring.rewards_by_prompt(groups):
        raise ComponentError("environment", "no rollout was scored")
    summary = _summary(groups, scoring)
    if names := dict.fromkeys(group.dataset for group in groups if group.dataset):
        own_groups = {name: [group for group in groups if group.dataset == name] for name in names}
        summary["datasets"] = {name: _summary(own, scoring) for name, own in own_groups.items()}
    return summary


def _summary(groups: Sequence[Group], scoring: Scoring) -> Json:
    """Give each row the same weight in the mean. A score that too few rollouts were left for is null."""
    means = [fmean(rewards) for rewards in scoring.rewards_by_prompt(groups)]
    leading = ["standard_error", "num_rows", *(f"pass@{k}" for k in scoring.sizes_of_draws(groups))]
    scores = {name: value for name, value in scoring.overall(groups).items() if name not in ("accuracy", "pass_k")}
    return {"mean_reward": fmean(means) if means else None, **dict.fromkeys(leading), **scores}


def _model_of(checkpoint: Path, key: str) -> str:
    """Return the model folder of a `step_N/`, or of the latest one in a folder of checkpoints."""
    if (checkpoint / "config.json").is_file():  # It is the `model/` itself.
        return str(checkpoint)
    steps = saved_steps(checkpoint)
    if steps:
        checkpoint /= f"step_{steps[-1]}"
    if not (checkpoint / "model").is_dir():
        raise InputError(f"{key}: {checkpoint} has neither a model/ nor a step_N/")
    return str(checkpoint / "model")
