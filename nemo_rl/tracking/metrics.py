"""What a step's episodes say, as numbers. docs/outputs.md explains each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from nemo_rl.tracking.records import escape_surrogates
from nemo_rl.types import Episode, Group, Status

type Metrics = dict[str, float]


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def train_metrics(kept: Sequence[Group], rejected: Sequence[Group], step: int) -> Metrics:
    """Describes the groups that a step trained, and those that it rejected."""
    groups = [*kept, *rejected]
    episodes = _episodes(groups)
    scored = [episode for episode in episodes if episode.reward is not None]
    in_loss = [episode for episode in _episodes(kept) if episode.advantage is not None]
    ages = [step - 1 - group.version for group in kept]
    metrics = _means(
        reward=_rewards(scored),
        mean_gen_tokens_per_sample=[episode.num_sampled for episode in scored],
        mean_prompt_length=[_prompt_length(episode) for episode in scored if episode.segments],
        avg_turns_per_sample=[episode.turns for episode in scored],
        truncation_rate=[float(episode.status == "truncated") for episode in scored],
        avg_trajectory_age=ages,
    )
    if len(in_loss) < len(scored):
        metrics |= _means(filtered_reward=_rewards(_usable(kept)))
    metrics |= {
        "max_trajectory_age": max(ages, default=0),
        "global_valid_seqs": len([episode for episode in in_loss if episode.num_sampled]),
        "global_valid_toks": sum(episode.num_sampled for episode in in_loss),
        "num_failed": _count(episodes, "failed"),
        "num_filtered": _count(episodes, "filtered"),
        "num_overlong_prompts": _count_overlong(groups),
        "num_rejected_groups": len(rejected),
    }
    for name, own in by_dataset(groups).items():
        metrics |= prefixed(f"{name}/reward", _means(mean=_env_rewards(_episodes(own))))
    return metrics | _advantage_metrics(in_loss) | _fault_rates(scored) | _part_means(scored) | _agent_metrics(scored)


def validation_metrics(groups: Sequence[Group], pass_above: float = 0.0, *, with_agents: bool = True) -> Metrics:
    """Describes a validation, by the rewards as the environment gave them."""
    scored = _usable(groups)
    metrics = _means(accuracy=_env_rewards(scored), avg_length=[episode.num_sampled for episode in scored])
    if len(groups[0].episodes) > 1:
        rewards_by_prompt = [_env_rewards(_usable([group])) for group in groups]
        metrics |= _means(pass_k=[float(max(rewards) > pass_above) for rewards in rewards_by_prompt if rewards])
    metrics |= {
        "num_samples": len(scored),
        "num_failed": _count(_episodes(groups), "failed"),
        "num_overlong_prompts": _count_overlong(groups),
    }
    return metrics | _fault_rates(scored) | _part_means(scored) | (_agent_metrics(scored) if with_agents else {})


def by_dataset(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Sorts the groups that have a dataset by the name that it has among the metrics.

    That is its own, or `datasets/NAME` where its own would mix its metrics with the parts' or with an agent's.
    """
    datasets = defaultdict(list)
    for group in groups:
        if group.dataset:
            datasets[group.dataset].append(group)
    players = {(group.dataset, episode.agent) for group in groups for episode in group.episodes if episode.turns}

    def is_taken(name: str) -> bool:
        differs = any((dataset == name) != (agent == name) for dataset, agent in players)
        return name.partition("/")[0] == "rewards" or (differs and any(agent == name for _, agent in players))

    return {f"datasets/{name}" if is_taken(name) else name: own for name, own in datasets.items()}


def _part_means(episodes: Sequence[Episode]) -> Metrics:
    """Returns the mean of each part of the reward, over the episodes that it applies to."""
    values = defaultdict(list)
    for episode in episodes:
        for part, value in episode.rewards.items():
            values[f"rewards/{escape_surrogates(part)}"].append(value)
    return _means(**values)


def _advantage_metrics(episodes: Sequence[Episode]) -> Metrics:
    advantages = [episode.advantage for episode in episodes if episode.advantage is not None]
    if not advantages:
        return {}
    with_turns = advantages + [turn.advantage for episode in episodes for turn in episode.turn_advantages]
    return prefixed("advantages", {"mean": fmean(advantages), "min": min(with_turns), "max": max(with_turns)})


def _fault_rates(episodes: Sequence[Episode]) -> Metrics:
    """Returns the share of episodes, or of turns, that has each fault that the run looks for."""
    found: dict[str, list[bool]] = defaultdict(list)
    for episode in episodes:
        for metric, flags in episode.faults.items():
            found[metric] += flags
    return _means(**found)


def _agent_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the mean of each Gym agent's reward, and of its other numeric results."""
    values = defaultdict(list)
    for episode in episodes:
        if episode.agent and episode.env_reward is not None:
            for name, value in {**episode.metrics, "reward": episode.env_reward}.items():
                values[f"{episode.agent}/{name}/mean"].append(value)
    return _means(**values)


def _count_overlong(groups: Sequence[Group]) -> int:
    """Counts the prompts that left no room for a reply: no rollout of theirs failed, and none had a turn."""
    overlong = [
        group for group in groups if all(episode.status != "failed" and not episode.turns for episode in group.episodes)
    ]
    return len(overlong)


def _count(episodes: Sequence[Episode], status: Status) -> int:
    return len([episode for episode in episodes if episode.status == status])


def _prompt_length(episode: Episode) -> int:
    return int(episode.segments[0].sampled.argmax())


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _usable(groups: Sequence[Group]) -> list[Episode]:
    return [episode for episode in _episodes(groups) if episode.usable]


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _env_rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.env_reward for episode in episodes if episode.env_reward is not None]


def _means(**series: Sequence[float]) -> Metrics:
    """Returns each series' mean. A mean of nothing is left out, not reported as 0."""
    return {name: fmean(values) for name, values in series.items() if values}
