"""A validation's scores, with how sure they are, for all its prompts and for each dataset."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from nemo_rl.tracking.metrics import Metrics, by_dataset, prefixed, validation_metrics
from nemo_rl.types import Group


@dataclass(frozen=True)
class Scoring:
    """How a validation's rewards become scores."""

    pass_above: float = 0.0  # A sample with a higher reward passes.
    source_row: Callable[[int], int] = lambda row: row  # The rows that `repeat` makes of one prompt share theirs.

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Returns all that is logged under `validation/`."""
        metrics = self.overall(groups)
        for name, own in by_dataset(groups).items():
            metrics |= prefixed(name, self.overall(own, with_agents=False))
        return metrics

    def overall(self, groups: Sequence[Group], *, with_agents: bool = True) -> Metrics:
        """Scores the groups as one set. A prompt's samples are not independent, so prompts make the standard error."""
        metrics = validation_metrics(groups, self.pass_above, with_agents=with_agents)
        rewards_by_prompt = self.rewards_by_prompt(groups)
        metrics["num_rows"] = len(rewards_by_prompt)
        if len(rewards_by_prompt) > 1:
            metrics["standard_error"] = stdev(map(fmean, rewards_by_prompt)) / math.sqrt(len(rewards_by_prompt))
        for k in self.sizes_of_draws(groups):
            if chances := [self._pass_at(k, rewards) for rewards in rewards_by_prompt if len(rewards) >= k]:
                metrics[f"pass@{k}"] = fmean(chances)
        return metrics

    def rewards_by_prompt(self, groups: Sequence[Group]) -> list[list[float]]:
        """Lists the rewards of each prompt that has any, as the environment gave them."""
        rewards = defaultdict(list)
        for group in groups:
            for episode in group.episodes:
                if episode.usable and episode.env_reward is not None:
                    rewards[self.source_row(group.row)].append(episode.env_reward)
        return list(rewards.values())

    def sizes_of_draws(self, groups: Sequence[Group]) -> list[int]:
        """Lists the k of pass@k: the number of samples that every prompt was given, and the powers of two below it."""
        played: defaultdict[int, int] = defaultdict(int)
        for group in groups:
            played[self.source_row(group.row)] += len(group.episodes)
        samples = min(played.values())
        return sorted({2**power for power in range(samples.bit_length())} | {samples})

    def _pass_at(self, k: int, rewards: Sequence[float]) -> float:
        """Returns the chance that one of k samples, drawn without replacement, passes. That estimate has no bias."""
        wrong = [reward for reward in rewards if reward <= self.pass_above]
        return 1 - math.comb(len(wrong), k) / math.comb(len(rewards), k)
