"""Applies `env.reward_weights`, and reports a weight that does nothing."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace

from nemo_rl.config.schema import EnvConfig, GrpoConfig
from nemo_rl.errors import InputError
from nemo_rl.types import Outcome

log = logging.getLogger(__name__)


class RewardWeights:
    """Weights the parts of each reward. Their names are known only once rewards arrive, so it keeps those it sees."""

    def __init__(self, env: EnvConfig, grpo: GrpoConfig, datasets: Collection[str] = ()) -> None:
        """`datasets` are the names of those that are trained."""
        self._weights = env.reward_weights
        self._is_gdpo = grpo.adv_estimator.name == "gdpo"
        self._needs_parts = self._is_gdpo and len(env.reward_functions) < 2
        self._until_review = grpo.in_flight  # In async, the first to arrive may all be of the quickest dataset.
        self._unseen_datasets = set(datasets)  # One of little weight may have no row in the first steps.
        self._num_rewards = 0
        self._summed: set[str] = set()  # the parts that have been in a sum, and their functions
        self._parts: set[str] = set()  # as gdpo sees them
        self._logged: set[str] = set()
        self._has_reported = False

    def of(self, outcome: Outcome) -> dict[str, float]:
        """Return the weight of each part that is summed. A function's weight applies to all the parts that it gives."""
        return {
            part: math.prod(self._weights.get(name, 1.0) for name in {part, function})
            for part, function in outcome.summed.items()
        }

    def apply(self, outcome: Outcome, for_training: bool, dataset: str = "") -> Outcome:
        """Return the outcome with its weighted reward. The parts are reviewed once enough rewards have arrived."""
        if outcome.agent and outcome.rewards and not (outcome.summed or outcome.masked):
            self._refuse_components(outcome)
        self._num_rewards += 1
        self._summed.update(outcome.summed, outcome.summed.values())
        self._logged.update(outcome.rewards)
        self._parts.update(outcome.summed or ["reward"])
        if for_training:
            self._until_review -= 1
            self._unseen_datasets.discard(dataset)
            if self._until_review <= 0 and not self._unseen_datasets:
                self.report_unused()
                self.require_parts()
        if not (self._weights and outcome.summed):
            return outcome
        return replace(outcome, reward=sum(weight * outcome.rewards[part] for part, weight in self.of(outcome).items()))

    def take_report(self) -> str | None:
        """Say which weights have had no effect on any reward so far. It is said only once."""
        unused = [name for name in self._weights if name not in self._summed]
        if self._has_reported or not (unused and self._num_rewards):
            return None
        self._has_reported = True
        text = f"env.reward_weights: none of {self._num_rewards} rewards had a part called {' or '.join(unused)}"
        text += f". Their parts are: {', '.join(sorted(self._summed))}" if self._summed else ". They have no parts"
        if logged := [name for name in unused if name in self._logged]:
            text += f". {', '.join(logged)}: only logged, since the reward is given beside it and is not the sum"
        return text

    def report_unused(self) -> None:
        if text := self.take_report():
            log.warning("%s.", text)

    def _refuse_components(self, outcome: Outcome) -> None:
        """Some of such a verifier's rewards are the sum by chance, and those alone would be weighted or compared."""
        if self._is_gdpo or self._weights.keys() & outcome.rewards.keys():
            key = "grpo.adv_estimator.name" if self._is_gdpo else "env.reward_weights"
            raise InputError(
                f"{key}: needs reward_components that add up to the reward, but {outcome.agent} gave "
                f"{outcome.reward:g} for {dict(outcome.rewards)}. Have its verifier return their sum"
            )

    def require_parts(self) -> None:
        if self._needs_parts and len(self._parts) == 1:
            raise InputError(
                f"grpo.adv_estimator.name: gdpo needs a reward of two or more parts, but {self._num_rewards} rewards "
                "had just one. List several functions in env.reward, return a dict of parts without a `reward` or "
                "`score` entry, or have Gym return reward_components that add up to its reward"
            )
