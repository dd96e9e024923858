"""`nemo-rl check`: everything that can be learnt about a run without training."""

import asyncio
import math
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import median

from nemo_rl.checkpoint.identity import fixed_settings
from nemo_rl.checkpoint.origin import find_origin
from nemo_rl.checkpoint.store import Checkpoints
from nemo_rl.commands.architecture import check_architecture
from nemo_rl.commands.finding import Finding
from nemo_rl.commands.golds import GoldCount, count_unrewarded_golds, function_for_golds, is_shipped
from nemo_rl.commands.memory import check_memory
from nemo_rl.commands.play import Rehearsal
from nemo_rl.commands.prefetch import missing_offline
from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import Config, EnvConfig, JudgeConfig, PolicyConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.hub import hub_model
from nemo_rl.data.prompts import Prompts, load_prompts
from nemo_rl.environments.gym.data import locate_data
from nemo_rl.environments.python.environment import as_chat
from nemo_rl.environments.python.reward_pool import start_reward_pool
from nemo_rl.errors import ContextOverflowError, InputError
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.description import describe_format
from nemo_rl.gateway.requests import InvalidRequestError, read_request
from nemo_rl.job import Job
from nemo_rl.judge.model import JudgeModel, load_judge_info
from nemo_rl.startup import load_model_info, require_back_ends
from nemo_rl.types import ModelInfo

_MEASURED_ROWS = 5000
_NAMED_ROWS = 3


def check(config: Config, redact: Redactor, no_weights: bool = False) -> int:
    """Print a line on each part of the run. Returns 2 if any of them is a problem."""
    with tempfile.TemporaryDirectory() as folder:
        job = _Check(config.changed({"logger.log_dir": folder, "env.max_retries": 0}), redact, not no_weights)
        code = asyncio.run(job.execute())
    return code or (2 if job.has_problem else 0)


class _Check(Job):
    def __init__(self, config: Config, redact: Redactor, with_weights: bool) -> None:
        super().__init__(config.changed({"policy.router_replay.enabled": False}), redact)  # Nothing is trained.
        self._asked = config
        self._with_weights = with_weights
        self.has_problem = False

    async def work(self) -> None:
        config = self._asked
        self._say("config", Finding("valid"))
        self._say("offline", _describe_missing(await missing_offline(config, self.children)))
        self._say("architecture", await in_thread(lambda: check_architecture(config.policy, download=True)))
        if self.has_problem:
            return
        for topic, finding in (await in_thread(check_memory, config)).items():
            self._say(topic, finding)
        located = await in_thread(locate_data, config, self.redact)
        train, validation = await in_thread(load_prompts, located, config.env)
        data = {"training": train, "validation": validation} if validation else {"training": train}
        model = await in_thread(lambda: load_model_info(config.policy, needs_weights=False))
        self._say("model", _describe_model(model.files.info, config.policy))
        if config.checkpointing.resume_from:
            self._say("resume_from", _describe_origin(config, train))
        judge = await in_thread(lambda: load_judge_info(config, needs_weights=False))
        if config.judge.model_name:
            self._say("judge", _describe_judge(judge, config.judge))

        context = config.policy.max_total_sequence_length
        parts = [part for name, prompts in data.items() for part in _parts_of(name, prompts)]
        for part in parts:
            if part.env.agent:
                finding = Finding(f"{len(part.prompts):,} rows, whose messages the agent writes")
            else:
                finding = _measure_prompts(part.prompts, model.chat_format, context, part.env.name == "nemo_gym")
            self._say(f"{part.name} data", finding)
        if len(train.mix.sizes) > 1:
            self._say("mix", _describe_mix(train))
        self._say("chat template", Finding(describe_format(model.chat_format)))
        self._say("back ends", _find_back_ends(config.policy))
        await Rehearsal(self, model, judge, self._say).play(train, validation, self._with_weights)
        for env in config.environments:
            if env.is_one_reply:
                await self._try_golds(env, {part.name: part.prompts for part in parts if part.env == env})

    def _say(self, topic: str, finding: Finding) -> None:
        if finding.level == "PROBLEM":
            self.has_problem = True
        print(self.redact(finding.line(topic)), flush=True)

    async def _try_golds(self, env: EnvConfig, data: dict[str, Prompts]) -> None:
        reward = function_for_golds(env)
        if reward is None:
            return
        shipped = is_shipped(reward)
        async with AsyncExitStack() as stack:
            try:
                rewards = await start_reward_pool(env.changed({"reward": reward}), self.children, stack)
            except InputError:  # The environment's line has said why.
                return
            [function] = rewards.functions
            if function.form == "trl" or function.extras:  # It needs a group, or a judge.
                return
            for name, prompts in data.items():
                count = await count_unrewarded_golds(prompts, rewards, shipped)
                if count.tried:
                    self._say(f"{name} answers", _describe_golds(count, len(prompts), shipped))


@dataclass(frozen=True)
class _Part:
    """The rows of the training or the validation data that one environment plays."""

    name: str
    env: EnvConfig
    prompts: Prompts


def _parts_of(name: str, prompts: Prompts) -> list[_Part]:
    by_environment = prompts.by_environment()
    parts = []
    for env, rows in by_environment:
        datasets = ", ".join(filter(None, map(rows.dataset_of, rows.first_rows)))
        parts.append(_Part(f"{name} ({datasets})" if datasets and len(by_environment) > 1 else name, env, rows))
    return parts


def _describe_origin(config: Config, train: Prompts) -> Finding:
    try:
        resumed = Checkpoints(config.checkpointing).resumed
        find_origin(config, resumed, fixed_settings(config, train.fingerprint))
    except InputError as error:
        return Finding(str(error), "PROBLEM")
    if resumed:
        return Finding(f"the run has begun, and goes on from its own {resumed.path}")
    return Finding(f"the run starts from {config.checkpointing.resume_from}")


def _describe_mix(prompts: Prompts) -> Finding:
    """Say how often the weights make each dataset repeat, since that is easily more than was meant."""
    mix = prompts.mix
    groups = mix.places_in(epochs=1)
    shares = [
        f"{prompts.dataset_of(row)} {count / groups:.0%} ({count / size:,.1f} passes)"
        for row, count, size in zip(prompts.first_rows, mix.counts(groups), mix.sizes, strict=True)
    ]
    return Finding(f"an epoch has {groups:,} groups: {', '.join(shares)}")


def _describe_model(info: ModelInfo, policy: PolicyConfig) -> Finding:
    text = f"{info.family}, {info.num_parameters / 1e6:,.0f}M parameters"
    if info.fingerprint or hub_model(policy.model_name):
        return Finding(text)
    return Finding(f"{text}, but {info.path} has no safetensors weights, which a run needs", "warning")


def _describe_judge(served: JudgeModel | None, config: JudgeConfig) -> Finding:
    if not served:
        return Finding(f"{config.model_name}, at {config.url}")
    info = served.files.info
    size = f"{info.num_parameters / 1e6:,.0f}M parameters"
    return Finding(f"{info.family}, {size}, with a context of {config.max_total_sequence_length}")


def _describe_missing(missing: list[str]) -> Finding:
    return Finding(f"`nemo-rl prefetch` would fetch {', '.join(missing)}" if missing else "nothing is missing")


def _measure_prompts(prompts: Prompts, chat_format: ChatFormat, context: int, uses_gym: bool) -> Finding:
    """Put evenly spaced rows, and one of each shape, through the chat template."""
    stride = math.ceil(len(prompts) / _MEASURED_ROWS)
    sample = [prompts[row] for row in range(0, len(prompts), stride)]
    if stride > 1:
        sample += prompts.one_of_each_shape()
    lengths = []
    for prompt in sample:
        try:
            lengths.append(len(chat_format.prompt_ids(read_request(as_chat(prompt.params)))))
        except ContextOverflowError:
            lengths.append(context)
        except InvalidRequestError as error:
            # Gym converts more kinds of item than we do, but it has the same template.
            if not uses_gym or "template" in str(error):
                return Finding(f"row {prompt.row}: {error} ({prompt.where})", "PROBLEM")
    return _describe_lengths(lengths, len(prompts), context)


def _describe_lengths(lengths: list[int], rows: int, context: int) -> Finding:
    text = f"{rows:,} rows"
    if not lengths:
        return Finding(text)
    measured = f"of {len(lengths):,}, the prompts" if len(lengths) < rows else "prompts"
    text += f"; {measured} have {min(lengths)} to {max(lengths)} tokens, median {median(lengths):.0f}"
    overlong = sum(length >= context for length in lengths)
    if not overlong:
        return Finding(text)
    text += f"; {overlong:,} leave no room in a context of {context}"
    return Finding(text, "PROBLEM" if 2 * overlong > len(lengths) else "warning")


def _describe_golds(count: GoldCount, rows: int, shipped: bool) -> Finding:
    """Say how many golds went unrewarded. With a user's function that is never a problem: it may score otherwise."""
    unrewarded = sorted(count.unrewarded, key=lambda prompt: prompt.row)
    tried = f"{count.tried:,} rows" if count.tried == rows else f"the {count.tried:,} rows tried"
    text = f"for {len(unrewarded):,} of {tried}, the row's own gold answer, given as the reply, does not earn 1"
    if not unrewarded:
        return Finding(text)
    text += f"; see {', '.join(prompt.where for prompt in unrewarded[:_NAMED_ROWS])}"
    return Finding(text, "PROBLEM" if shipped and 2 * len(unrewarded) > count.tried else "warning")


def _find_back_ends(policy: PolicyConfig) -> Finding:
    try:
        require_back_ends(policy)
    except InputError as error:
        return Finding(str(error), "PROBLEM")
    return Finding(f"{policy.backend} and {policy.generation.backend} are installed")
