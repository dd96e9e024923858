"""How much better each episode did than its group, by the estimator that `grpo.adv_estimator.name` names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config.schema import GrpoConfig
from nemo_rl.errors import InputError
from nemo_rl.types import Episode, Group

_EPSILON = 1e-6
_LEAST_VARIANCE = 1e-8  # of REINFORCE++
_ROUNDING = 1e-12  # A sum this much smaller than its terms is 0.


def advantages(rewards: Sequence[float], config: GrpoConfig) -> list[float]:
    """Return GRPO's advantage of each of one group's rewards, before clipping."""
    own = np.asarray(rewards, dtype=np.float64)
    size = len(own)
    if size < 2:
        return [0.0] * size
    peers = np.tile(own, (size, 1))  # row i: the rewards that episode i is measured against
    if config.use_leave_one_out_baseline:
        peers = peers[~np.eye(size, dtype=bool)].reshape(size, size - 1)
    # Equal rewards are found by comparing them: their computed mean and variance carry rounding residue, which
    # the division would blow up.
    equal = peers.min(axis=1) == peers.max(axis=1)
    result = own - np.where(equal, peers[:, 0], peers.mean(axis=1))
    if config.normalize_rewards and not equal.all():
        result /= np.where(equal, 1.0, peers.std(axis=1, ddof=1) + _EPSILON)
    return result.tolist()


def usable_rewards(group: Group) -> list[float]:
    return [episode.reward for episode in group.episodes if episode.usable and episode.reward is not None]


def has_spread(group: Group) -> bool:
    return len(set(usable_rewards(group))) > 1


def with_advantages(group: Group, config: GrpoConfig) -> Group:
    """Return the group with GRPO's advantage on each episode that belongs in the loss."""
    assert not config.needs_whole_step
    return _with_values(group, _grpo(group, config), config)


def with_step_advantages(groups: Sequence[Group], config: GrpoConfig) -> list[Group]:
    """Do the same for all the groups of a step, with any estimator."""
    if config.adv_estimator.name == "gdpo":
        values = _gdpo(groups, config)
    elif config.adv_estimator.name == "reinforce_plus_plus":
        values = _reinforce_plus_plus(groups, config)
    else:
        values = {episode: value for group in groups for episode, value in _grpo(group, config).items()}
    return [_with_values(group, values, config) for group in groups]


def _grpo(group: Group, config: GrpoConfig) -> dict[Episode, float]:
    return dict(zip(_usable(group), advantages(usable_rewards(group), config), strict=True))


def _gdpo(groups: Sequence[Group], config: GrpoConfig) -> dict[Episode, float]:
    """Sum the weighted advantages of each episode's parts, and standardise those sums over the step's episodes."""
    terms: dict[Episode, list[float]] = {episode: [] for group in groups for episode in _usable(group)}
    weights = _listed_weights(sorted({name for episode in terms for name in _parts(episode)}), config)
    for group in groups:
        if len({bool(episode.part_weights) for episode in _usable(group)}) > 1:
            raise InputError(
                f"grpo.adv_estimator.name: gdpo compares replies part by part, but in row {group.row} some rewards "
                "have parts and others are a plain number. Return the parts for every reply, a malformed one too"
            )
        parts = {episode: _parts(episode) for episode in _usable(group)}
        for name in sorted({name for own in parts.values() for name in own}):
            peers = [episode for episode, own in parts.items() if name in own]  # It does not apply to the others.
            values = advantages([parts[episode][name] for episode in peers], config)
            for episode, value in zip(peers, values, strict=True):
                terms[episode].append(weights.get(name, episode.part_weights.get(name, 1.0)) * value)
    if not terms:
        return {}
    sums = np.array([_sum(each) for each in terms.values()])
    centred = sums - _sum(sums) / len(sums)
    spread = centred.std(ddof=1) if sums.min() < sums.max() else math.inf
    return dict(zip(terms, (centred / spread).tolist(), strict=True))


def _parts(episode: Episode) -> dict[str, float]:
    """Return the parts that add up to an episode's reward. A reward that has none is its own only part."""
    return {name: episode.rewards[name] for name in episode.part_weights} or {"reward": episode.reward or 0.0}


def _listed_weights(names: Sequence[str], config: GrpoConfig) -> dict[str, float]:
    weights = config.adv_estimator.reward_weights
    if weights is None or not names:
        return {}
    if len(weights) != len(names):
        raise InputError(
            f"grpo.adv_estimator.reward_weights: has {len(weights)} weights, but this step's rewards have "
            f"{len(names)} parts: {', '.join(names)}. Give one for each, or give them by name in env.reward_weights"
        )
    return dict(zip(names, weights, strict=True))


def _reinforce_plus_plus(groups: Sequence[Group], config: GrpoConfig) -> dict[Episode, float]:
    """Standardise the rewards, less their baselines, over the step's trained tokens."""
    values = less_baselines(groups, config)
    lengths = [0 if _is_overlong(episode, config) else episode.num_sampled for episode in values]
    return dict(zip(values, standardised(np.array(list(values.values())), np.array(lengths)).tolist(), strict=True))


def less_baselines(groups: Sequence[Group], config: GrpoConfig) -> dict[Episode, float]:
    """Return what REINFORCE++ starts from: each reward, less its group's plain mean if `minus_baseline`."""
    plain = config.changed({"normalize_rewards": False, "use_leave_one_out_baseline": False})
    values: dict[Episode, float] = {}
    for group in groups:
        rewards = usable_rewards(group)
        own = advantages(rewards, plain) if config.adv_estimator.minus_baseline else rewards
        values.update(zip(_usable(group), own, strict=True))
    return values


def standardised(values: NDArray[np.float64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Bring values to mean 0 and variance 1, where each stands for `counts` tokens."""
    counted = values[counts > 0]
    if not len(counted) or counted.min() == counted.max():
        return np.zeros_like(values)
    centred = values - np.average(values, weights=counts)
    return centred / math.sqrt(max(np.average(centred**2, weights=counts), _LEAST_VARIANCE))


def _sum(terms: Sequence[float] | NDArray[np.float64]) -> float:
    """Add terms that may cancel. Their rounding residue would be blown up, or have idle groups computed."""
    total = math.fsum(terms)
    return total if abs(total) > _ROUNDING * math.fsum(map(abs, terms)) else 0.0


def _usable(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if episode.usable and episode.reward is not None]


def _is_overlong(episode: Episode, config: GrpoConfig) -> bool:
    return config.overlong_filtering and episode.status == "truncated"


def _with_values(group: Group, values: Mapping[Episode, float], config: GrpoConfig) -> Group:
    def clipped(advantage: float) -> float:
        return float(np.clip(advantage, config.advantage_clip_low, config.advantage_clip_high))

    def with_value(episode: Episode) -> Episode:
        if _is_overlong(episode, config):
            return replace(episode, advantage=None, left_out="truncated")
        turns = tuple(replace(turn, advantage=clipped(turn.advantage)) for turn in episode.turn_advantages)
        advantage = clipped(values[episode]) if episode in values else None
        return replace(episode, advantage=advantage, turn_advantages=turns)

    return replace(group, episodes=tuple(map(with_value, group.episodes)))
