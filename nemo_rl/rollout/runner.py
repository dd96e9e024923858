"""Turns rollouts into episodes. They are bounded in time and number, retried, and never scored for having failed."""

import asyncio
import logging
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nemo_rl.algorithm.rewards import shape_reward
from nemo_rl.concurrency import together
from nemo_rl.config.schema import EnvConfig, GrpoConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.errors import ComponentError, ContextOverflowError, InputError, NoRewardError, RolloutError, abridged
from nemo_rl.protocols import Playable
from nemo_rl.rollout.failures import FailureGuard
from nemo_rl.rollout.penalties import Penalties
from nemo_rl.rollout.reward_weights import RewardWeights
from nemo_rl.rollout.segments import locate_advantages, to_segments
from nemo_rl.types import Episode, Group, Outcome, Prompt, Rollout, Status, TrainingState, derive_seed

log = logging.getLogger(__name__)

_LONGEST_SILENT_WAIT_S = 300
_LARGEST_REWARD = 1e150  # A variance of larger ones would overflow.


@dataclass(frozen=True)
class RunLength:
    planned_steps: int = 0
    epochs_per_step: float = 0.0

    def state_at(self, step: int) -> TrainingState:
        return TrainingState(step, self.planned_steps, step * self.epochs_per_step)


class RolloutRunner:
    def __init__(
        self,
        environment: Playable,
        penalties: Penalties,
        env: EnvConfig,
        grpo: GrpoConfig,
        max_new_tokens: int,
        length: RunLength | None = None,
        datasets: Collection[str] = (),
    ) -> None:
        """`length` and `datasets` are those of the training, if there is any."""
        self.weights = RewardWeights(env, grpo, datasets)
        self._length = length or RunLength(grpo.max_num_steps)
        self._environment = environment
        self._penalties = penalties
        self._env = env
        self._grpo = grpo
        self._max_new_tokens = max_new_tokens
        self._slots = asyncio.Semaphore(env.max_concurrency)
        self._warned: set[str] = set()

    async def play(
        self, prompt: Prompt, group: int, count: int, stream: str = "train", step: int = 0
    ) -> tuple[Episode, ...]:
        """Play `count` samples of one prompt. Their seeds depend on `stream` and `group`, never on timing.

        A reward that needs the whole group waits until each sample has a reply or has failed for good, and holds no
        place among `env.max_concurrency` meanwhile. If it fails, the whole group is played again.
        """
        seeds = [derive_seed(self._grpo.seed, stream, group, sample) for sample in range(count)]
        state = self._length.state_at(step)
        rollouts = [Rollout(prompt, group, seed, stream == "train", count, state) for seed in seeds]
        for attempt in range(self._env.max_retries + 1):
            samples = await together(*(self._sample(rollout, attempt) for rollout in rollouts))
            try:
                return await self._finish_group(rollouts[0], samples)
            except RolloutError as failure:
                error = self._warn_of_failure(prompt, str(failure))
        return tuple(each if isinstance(each, Episode) else _failed(each, error) for each in samples)

    async def validate(self, prompts: Prompts, step: int) -> list[Group]:
        """Play a group for each validation row."""

        async def play_row(row: int) -> Group:
            count = self._grpo.val_num_generations_per_prompt
            episodes = await self.play(prompts[row], row, count, f"validation {step}", step)
            return Group(id=row, row=row, version=step, episodes=episodes, dataset=prompts.dataset_of(row))

        rows = range(len(prompts))[: self._grpo.max_val_samples]
        groups = await together(*map(play_row, rows))
        FailureGuard(prompts.source_row).check(groups, "validation", step)
        return groups

    async def _sample(self, rollout: Rollout, first_attempt: int) -> Episode | Outcome:
        """Return the rollout's episode, or its outcome if the reward needs the whole group."""
        prompt = rollout.prompt
        for attempt in range(first_attempt, self._env.max_retries + 1):
            try:
                async with self._slots:
                    outcome = await self._attempt(replace(rollout, seed=derive_seed(rollout.seed, attempt)))
                return outcome if outcome.score_group else self._score(rollout, outcome)
            except ContextOverflowError as overflow:
                error = f"policy.max_total_sequence_length leaves no room for a reply: {overflow}"
                self._warn_once("no room", f"{_name(prompt)}, and any row like it, is left out. {error}.")
                return Episode("filtered", error=error, left_out="no_room")
            except RolloutError as failure:
                failed = Episode("failed", error=self._warn_of_failure(prompt, str(failure)), text=failure.reply)
                if isinstance(failure, NoRewardError):
                    break
            except (ComponentError, InputError):
                raise
            except Exception:  # If it is not the row's doing, the other rows fail too, and that ends the run.
                failed = Episode("failed", error=self._warn_of_failure(prompt, traceback.format_exc()))
        return failed

    async def _finish_group(self, rollout: Rollout, samples: Sequence[Episode | Outcome]) -> tuple[Episode, ...]:
        """Score the waiting outcomes together. One that then fails alone is not retried: its siblings were ranked."""
        waiting = [each for each in samples if isinstance(each, Outcome)]
        score_group = waiting[0].score_group if waiting else None
        results = iter(await score_group(waiting) if score_group else ())

        def finish(outcome: Outcome) -> Episode:
            result = next(results)
            try:
                if isinstance(result, RolloutError):
                    raise result
                return self._score(rollout, result)
            except RolloutError as failure:
                return _failed(outcome, self._warn_of_failure(rollout.prompt, str(failure)))

        return tuple(each if isinstance(each, Episode) else finish(each) for each in samples)

    async def _attempt(self, rollout: Rollout) -> Outcome:
        if self._env.in_process:  # It may stand at a breakpoint.
            return await self._environment.run(rollout)
        limit = self._env.rollout_timeout_s
        patience = min(limit / 2, _LONGEST_SILENT_WAIT_S)
        row = rollout.prompt.row
        message = f"Row {row} has waited {patience:g} s for {self._environment}, and may wait {limit:g} s."
        reminder = asyncio.get_running_loop().call_later(patience, self._warn_once, "wait", message)
        try:
            # Agents are timed where they run, so that none pays for the time that a neighbour has cost it.
            async with asyncio.timeout(None if (rollout.prompt.env or self._env).agent else limit):
                return await self._environment.run(rollout)
        except TimeoutError:
            raise RolloutError(f"no result from {self._environment} within env.rollout_timeout_s={limit:g}") from None
        finally:
            reminder.cancel()

    def _warn_of_failure(self, prompt: Prompt, error: str) -> str:
        self._warn_once("failure", f"A first attempt at a rollout has failed. {_name(prompt)}: {abridged(error)}")
        return error

    def _warn_once(self, kind: str, message: str) -> None:
        """Warn of the first trouble of a kind at once, since the step that would report it may be far off."""
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)

    def _score(self, rollout: Rollout, outcome: Outcome) -> Episode:
        if outcome.truncated and not outcome.turns:  # Gym has its verifier score an empty reply.
            raise ContextOverflowError("the agent's first call was refused")
        outcome = self.weights.apply(outcome, rollout.for_training, rollout.prompt.dataset)
        if not abs(outcome.reward) < _LARGEST_REWARD:  # Written with `not`, so that NaN fails too.
            raise RolloutError(f"the reward is {outcome.reward}")
        verdict = self._penalties.judge(rollout.prompt, outcome)
        longest_reply = max((len(turn.generation.token_ids) for turn in outcome.turns), default=0)
        return Episode(
            status=_status(outcome),
            segments=to_segments(outcome.turns),
            reward=shape_reward(verdict.reward, longest_reply, outcome.truncated, self._grpo, self._max_new_tokens),
            env_reward=outcome.reward,
            turns=len(outcome.turns),
            agent=outcome.agent,
            metrics=outcome.metrics,
            left_out="masked" if outcome.masked else None,
            turn_advantages=locate_advantages(outcome.turns, verdict.turn_advantages),
            faults=verdict.faults,
            rewards=outcome.rewards,
            part_weights=self.weights.of(outcome),
            info=outcome.info,
            text=outcome.text,
        )


def _failed(outcome: Outcome, error: str) -> Episode:
    return Episode("failed", error=error, text=outcome.text)


def _name(prompt: Prompt) -> str:
    return f"Row {prompt.row} ({prompt.where})"


def _status(outcome: Outcome) -> Status:
    if outcome.masked:
        return "filtered"
    return "truncated" if outcome.truncated else "ok"
