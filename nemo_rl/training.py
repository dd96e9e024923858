"""Turns one step's episodes into optimizer updates, with no work that the result does not need."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean

import numpy as np

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.algorithm.schedule import learning_rate
from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import LossConfig, PolicyConfig
from nemo_rl.protocols import Policy
from nemo_rl.stopwatch import Stopwatch
from nemo_rl.types import Episode, Group, MicroBatch, UpdateResult

log = logging.getLogger(__name__)

# The other sums of an update become means over its tokens.
_MEANS_OVER_UPDATES = ("loss", "kl_penalty", "moe_aux_loss")


@dataclass(frozen=True)
class StepResult:
    step: int
    groups: list[Group]  # as they were trained
    metrics: dict[str, float]


class Trainer:
    """Trains the policy on one step's groups, at that step's learning rate."""

    def __init__(
        self,
        policy: Policy,
        packing: Packing,
        config: PolicyConfig,
        loss: LossConfig,
        *,
        planned_steps: int,
        max_logprob_error: float | None,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._policy = policy
        self._packing = packing
        self._config = config
        self._loss = loss
        self._planned_steps = planned_steps
        self._max_logprob_error = max_logprob_error

    async def step(self, step: int, groups: list[Group]) -> StepResult:
        with self.stopwatch.running():
            if self._max_logprob_error:
                groups = await without_drifted(self._policy, groups, self._max_logprob_error, self._packing)
            lr = learning_rate(step, self._planned_steps, self._config)
            metrics = await train(self._policy, groups, lr, self._packing, self._config, self._loss)
        return StepResult(step, groups, metrics)


async def train(
    policy: Policy, groups: Sequence[Group], lr: float, packing: Packing, config: PolicyConfig, loss: LossConfig
) -> dict[str, float]:
    """Make the optimizer updates for groups that have their advantages, and return the updates' metrics."""
    episodes = [episode for group in groups for episode in group.episodes]
    update_size = config.train_global_batch_size or max(len(episodes), 1)
    group_of = {episode: index for index, group in enumerate(groups) for episode in group.episodes}
    samples_by_update = [
        _samples(chunk, group_of, loss, config.max_new_tokens) for chunk in batched(episodes, update_size)
    ]
    has_kl = loss.reference_policy_kl_penalty > 0
    # Otherwise an advantage of 0 changes nothing. Such episodes have already counted in the denominator.
    needs_all = has_kl or config.megatron_cfg.balances_experts
    updates = []
    for samples in samples_by_update:
        needed = [sample for episode, sample in samples.items() if needs_all or episode.has_advantage]
        if batches := await in_thread(pack, needed, packing):
            updates.append(batches)
    if not updates:
        log.warning("This step makes no update: it has no sampled token with an advantage other than 0.")
        unused = [sample for samples in samples_by_update for sample in samples.values()]
        probe = await _logprob_error(policy, unused, packing)
        return {"loss": 0.0, "grad_norm": 0.0, "lr": lr, "num_updates": 0, **probe}

    if has_kl:
        updates = [await _with_reference_logprobs(policy, batches) for batches in updates]
    # The first update runs on the step's starting weights, so it needs no separate pass for their logprobs.
    updates[1:] = [await _with_previous_logprobs(policy, batches) for batches in updates[1:]]
    results = [await policy.update(batches, lr) for batches in updates]
    return {**_summarise(results, [batch for batches in updates for batch in batches]), "lr": lr}


async def without_drifted(policy: Policy, groups: Sequence[Group], limit: float, packing: Packing) -> list[Group]:
    """Take the advantage from each episode on which sampler and trainer disagree by more than `limit`."""
    episodes = [episode for group in groups for episode in group.episodes if episode.advantage is not None]
    errors = await _summed_logprob_errors(policy, episodes, packing)
    # Written with `not`, so that an error of NaN counts as too large.
    drifted = {
        episode for episode, error in zip(episodes, errors, strict=True) if not error <= limit * episode.num_sampled
    }

    def checked(episode: Episode) -> Episode:
        return replace(episode, advantage=None, left_out="drift") if episode in drifted else episode

    return [replace(group, episodes=tuple(map(checked, group.episodes))) for group in groups]


def _samples(
    episodes: Sequence[Episode], group_of: Mapping[Episode, int], loss: LossConfig, max_new_tokens: int
) -> dict[Episode, Sample]:
    """Weight the episodes of one update so that the sum over their tokens is the loss."""
    lengths = {episode: episode.num_sampled for episode in episodes if episode.advantage is not None}
    lengths = {episode: length for episode, length in lengths.items() if length}
    total_length = sum(lengths.values())

    def denominator(length: int) -> int:
        if loss.constant_denominator:
            return len(lengths) * max_new_tokens
        if loss.token_level_loss:
            return total_length
        return len(lengths) * length

    return {
        episode: Sample(
            episode.segments,
            episode.advantage or 0.0,
            1 / denominator(length),
            episode.turn_advantages,
            group_of[episode],
        )
        for episode, length in lengths.items()
    }


async def _with_reference_logprobs(policy: Policy, batches: list[MicroBatch]) -> list[MicroBatch]:
    logprobs = await policy.logprobs(batches, reference=True)
    return [replace(batch, ref_logprobs=each) for batch, each in zip(batches, logprobs, strict=True)]


async def _with_previous_logprobs(policy: Policy, batches: list[MicroBatch]) -> list[MicroBatch]:
    logprobs = await policy.logprobs(batches)
    return [replace(batch, prev_logprobs=each) for batch, each in zip(batches, logprobs, strict=True)]


async def _summed_logprob_errors(policy: Policy, episodes: Sequence[Episode], packing: Packing) -> list[float]:
    """Sum `exp(|trainer's logprob - sampler's|)` over the sampled tokens of each episode."""
    # The slot for an advantage carries each episode's number through the packing.
    samples = [Sample(episode.segments, number, 1.0) for number, episode in enumerate(episodes)]
    batches = await in_thread(pack, samples, packing)
    sums = np.zeros(len(episodes))
    if batches:
        for batch, logprobs in zip(batches, await policy.logprobs(batches), strict=True):
            errors = np.exp(np.abs(logprobs - batch.gen_logprobs, dtype=np.float64))
            np.add.at(sums, batch.advantages.astype(int), errors)
    return sums.tolist()


async def _logprob_error(policy: Policy, samples: Sequence[Sample], packing: Packing) -> dict[str, float]:
    """Compare sampler and trainer on one micro-batch for each rank, for a step that makes no update."""
    batches = (await in_thread(pack, samples, packing))[: packing.dp_size]
    if not batches:
        return {}
    gaps = np.concatenate(await policy.logprobs(batches)) - np.concatenate([batch.gen_logprobs for batch in batches])
    return {"token_mult_prob_error": float(np.exp(np.abs(gaps, dtype=np.float64)).mean())}


def _summarise(results: Sequence[UpdateResult], batches: Sequence[MicroBatch]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for result in results:
        sums.update(result.sums)
    num_targets = sum(len(batch.targets) for batch in batches)
    means = {}
    for name, total in sums.items():
        means[name] = total / (len(results) if name in _MEANS_OVER_UPDATES else num_targets)
    applied = [result for result in results if math.isfinite(result.grad_norm)]
    if len(applied) < len(results):
        log.warning("A gradient was not finite, and its update was left out.")
    return {
        **means,
        "grad_norm": fmean(result.grad_norm for result in results),
        "num_updates": len(applied),
        "peak_memory_gib": max(result.peak_bytes for result in results) / 2**30,
        "computed_tokens": sum(len(batch.token_ids) for batch in batches),
    }
