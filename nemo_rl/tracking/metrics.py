"""What a step's episodes say, as numbers. docs/outputs.md explains each."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from nemo_rl.types import Episode, Group

type Metrics = dict[str, float]


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


class Timings(dict[str, float]):
    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name] = self.get(name, 0.0) + time.perf_counter() - start


def train_metrics(kept: Sequence[Group], rejected: Sequence[Group], step: int) -> Metrics:
    everything = _episodes([*kept, *rejected])
    scored = [episode for episode in everything if episode.reward is not None]
    trained = [episode for episode in _episodes(kept) if episode.advantage is not None]
    advantages = [episode.advantage for episode in trained if episode.advantage is not None]
    lengths = [episode.num_sampled for episode in trained]
    ages = [step - 1 - group.version for group in kept]
    metrics = {
        **_means(
            reward=_rewards(scored),
            filtered_reward=_rewards([e for e in _episodes(kept) if e.usable]) if len(trained) < len(scored) else [],
            mean_gen_tokens_per_sample=[episode.num_sampled for episode in scored],
            mean_prompt_length=[int(e.segments[0].sampled.argmax()) for e in scored if e.segments],
            avg_turns_per_sample=[episode.turns for episode in scored],
            truncation_rate=[episode.status == "truncated" for episode in scored],
            avg_trajectory_age=ages,
        ),
        "max_trajectory_age": max(ages, default=0),
        "global_valid_seqs": sum(length > 0 for length in lengths),
        "global_valid_toks": sum(lengths),
        "num_failed": len(everything) - len(scored),
        "num_filtered": sum(episode.status == "filtered" for episode in scored),
        "num_overlong_prompts": _overlong([*kept, *rejected]),
        "num_rejected_groups": len(rejected),
    }
    if advantages:
        metrics |= prefixed("advantages", {"mean": fmean(advantages), "min": min(advantages), "max": max(advantages)})
    return metrics | _by_agent(scored)


def validation_metrics(groups: Sequence[Group]) -> Metrics:
    scored = [episode for episode in _episodes(groups) if episode.usable]
    best = [max(rewards) for group in groups if (rewards := _env_rewards([e for e in group.episodes if e.usable]))]
    return {
        **_means(
            accuracy=_env_rewards(scored),
            avg_length=[episode.num_sampled for episode in scored],
            pass_k=[reward > 0 for reward in best] if len(groups[0].episodes) > 1 else [],
        ),
        "num_samples": len(scored),
        "num_failed": sum(episode.status == "failed" for episode in _episodes(groups)),
        "num_overlong_prompts": _overlong(groups),
        **_by_agent(scored),
    }


def _by_agent(episodes: Sequence[Episode]) -> Metrics:
    values = defaultdict(list)
    for episode in episodes:
        if episode.agent and episode.env_reward is not None:
            for name, value in {**episode.metrics, "reward": episode.env_reward}.items():
                values[f"{episode.agent}/{name}/mean"].append(value)
    return _means(**values)


def _overlong(groups: Sequence[Group]) -> int:
    return sum(all(e.status != "failed" and not e.turns for e in group.episodes) for group in groups)


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _env_rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.env_reward for episode in episodes if episode.env_reward is not None]


def _means(**series: Sequence[float]) -> Metrics:
    """A mean of nothing is left out, not reported as 0."""
    return {name: fmean(values) for name, values in series.items() if values}
