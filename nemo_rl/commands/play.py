"""The part of `nemo-rl check` that plays: each dataset's first row with a fixed reply, and then with the real model."""

import json
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from nemo_rl.algorithm.advantages import with_step_advantages
from nemo_rl.commands.finding import Finding
from nemo_rl.commands.fixed_reply import REPLY, FixedReplyEngine
from nemo_rl.commands.groups import describe_group
from nemo_rl.commands.real_model import start_real_model
from nemo_rl.concurrency import first, together
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.errors import ComponentError, InputError, abridged
from nemo_rl.job import Job
from nemo_rl.judge.model import JudgeModel
from nemo_rl.protocols import Engine
from nemo_rl.rollout.runner import RolloutRunner
from nemo_rl.startup import DriverModel, StartedModel, start_rollouts
from nemo_rl.types import Generation, GenerationRequest, Group, Prompt
from nemo_rl.workers.replicas import Replicas


@dataclass
class _Switch:
    """An engine that can be exchanged, so that the environments start only once."""

    engine: Engine

    async def generate(self, request: GenerationRequest) -> Generation:
        return await self.engine.generate(request)


class Rehearsal:
    """Starts the real environments, and says what happens in them."""

    def __init__(
        self, job: Job, model: DriverModel, judge: JudgeModel | None, say: Callable[[str, Finding], None]
    ) -> None:
        self._job = job
        self._model = model
        self._judge = judge
        self._say = say
        self._fixed = FixedReplyEngine(model.files.tokenizer, model.files.info)
        self._switch = _Switch(self._fixed)
        self._fixed_judge = FixedReplyEngine(judge.files.tokenizer, judge.files.info) if judge else None

    async def play(self, train: Prompts, validation: Prompts | None, with_weights: bool) -> None:
        prompts = [train[row] for row in train.first_rows]
        start_model = partial(self._start_model, with_weights, self._job.add_component("workers"))
        try:
            runner, started = await start_rollouts(self._job, start_model, [validation, train])
            real = started.workers
            has_fixed_judge = self._judge is not None and isinstance(real, Finding)
            findings = [await self._play_fixed(runner, prompt, has_fixed_judge) for prompt in prompts]
            for finding in findings:
                self._say("environment", finding)
            if isinstance(real, Finding):
                self._say("group", real)
            elif all(finding.level != "PROBLEM" for finding in findings):
                await self._play_real(runner, prompts, real)
            if unused := runner.weights.take_report():
                self._say("reward weights", Finding(unused, "warning"))
            runner.weights.require_parts()
        except (InputError, ComponentError) as error:
            self._say("environment", Finding(str(error), "PROBLEM"))

    async def _start_model(self, with_weights: bool, cleanup: AsyncExitStack) -> StartedModel[Replicas | Finding]:
        """Its `workers` are the real model's engines, or else the reason why there are none."""
        config = self._job.config
        judge = self._judge
        reason = Finding("not played, with --no-weights")
        if with_weights:
            parameters = sum(each.files.info.num_parameters for each in (self._model, judge) if each)
            try:
                real = await start_real_model(config, parameters, self._job.children, cleanup)
                return StartedModel(real.model, self._switch, real.workers, real.judge)
            except (InputError, ComponentError) as error:  # No problem for a run on another machine.
                reason = Finding(f"not played with the real model: {abridged(str(error), 1000)}", "warning")
        if not (judge and self._fixed_judge):
            return StartedModel(self._model, self._switch, reason)
        return StartedModel(self._model, self._switch, reason, judge.served_by(self._fixed_judge, config))

    async def _play_fixed(self, runner: RolloutRunner, prompt: Prompt, has_fixed_judge: bool) -> Finding:
        self._fixed.was_constrained = False
        if self._fixed_judge:
            self._fixed_judge.was_asked = False
        env = prompt.env or self._job.config.env
        # A function in TRL's form may count on a whole group.
        count = self._job.config.grpo.num_generations_per_prompt if env.is_one_reply else 1
        episode, *_ = await runner.play(prompt, group=prompt.row, count=count, stream="check")
        was_constrained = self._fixed.was_constrained
        reply = "a reply in the form that it asks for" if was_constrained else f"the reply {json.dumps(REPLY)}"
        text = episode.error or f"{reply} earns {episode.env_reward:g}"
        if episode.rewards:
            text += f" ({', '.join(f'{name} {value:g}' for name, value in episode.rewards.items())})"
        if env.agent and episode.turns:
            text += f", in {episode.turns} {'turn' if episode.turns == 1 else 'turns'}"
        row = f"row {prompt.row} ({prompt.dataset})" if prompt.dataset else f"row {prompt.row}"
        if has_fixed_judge:
            text = f"with a judge that gives a fixed reply, {text}"
        if episode.status != "failed":
            return Finding(f"{row}: {text}")
        # A reward may well refuse one verdict that it cannot read. With the real judge, a real group follows.
        may_be_the_verdict = self._fixed_judge and (self._fixed_judge.was_asked or not has_fixed_judge)
        return Finding(f"{row}: {text}", "warning" if may_be_the_verdict else "PROBLEM")

    async def _play_real(self, runner: RolloutRunner, prompts: Sequence[Prompt], engines: Replicas) -> None:
        self._switch.engine = engines
        grpo = self._job.config.grpo
        playing = together(*(_play_group(runner, prompt, grpo) for prompt in prompts))
        groups = await first(playing, *(engine.watch() for engine in engines.handles))
        for prompt, group in zip(prompts, with_step_advantages(groups, grpo), strict=True):
            self._say("group", describe_group(prompt, group, self._job.redact))


async def _play_group(runner: RolloutRunner, prompt: Prompt, grpo: GrpoConfig) -> Group:
    episodes = await runner.play(prompt, prompt.row, grpo.num_generations_per_prompt)
    return Group(prompt.row, prompt.row, 0, episodes, prompt.dataset)
