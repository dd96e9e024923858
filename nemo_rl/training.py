"""Turns one step's episodes into optimizer updates, with no work that the result does not need."""

import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, islice
from statistics import fmean

from nemo_rl.algorithm.kl_in_reward import KlInReward
from nemo_rl.algorithm.packing import Packing, Sample, empty_batches, pack
from nemo_rl.algorithm.samples import GroupIds, denominator, samples_of
from nemo_rl.algorithm.schedule import learning_rate
from nemo_rl.concurrency import in_thread
from nemo_rl.config.schema import LossConfig, PolicyConfig
from nemo_rl.drift import logprob_error, without_drifted
from nemo_rl.placement.flops import Flops
from nemo_rl.protocols import Policy
from nemo_rl.stopwatch import Stopwatch
from nemo_rl.types import Episode, Group, MicroBatch, UpdateResult

log = logging.getLogger(__name__)

# These sums have the update's denominator in them. The others become means over its tokens.
_MEANS_OVER_UPDATES = ("loss", "kl_penalty", "moe_aux_loss")


@dataclass(frozen=True)
class StepResult:
    step: int
    groups: list[Group]  # as they were trained
    metrics: dict[str, float]


@dataclass(frozen=True)
class Compute:
    """What a step's use of the GPUs is measured by."""

    model: Flops
    peak_flops: float | None  # of all ranks together, if that is known


@dataclass
class _Tally:
    """What the passes over some micro-batches have added up to."""

    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    targets: int = 0
    tokens: int = 0
    pairs: int = 0  # of a token and one that it attends to

    def add(self, batches: Sequence[MicroBatch], sums: Mapping[str, float]) -> None:
        for name, value in sums.items():
            self.sums[name] += value
        self.targets += sum(len(batch.targets) for batch in batches)
        self.tokens += sum(len(batch.token_ids) for batch in batches)
        for batch in batches:
            self.pairs += int((batch.span_lengths * (2 * batch.span_ends - batch.span_lengths + 1)).sum()) // 2


class Updates:
    """The optimizer updates of one step, on groups that have their advantages.

    A step with one update can begin before all its groups are there. The weights do not move until `finish`, and the
    denominator is one number, so the early groups' gradient is summed without it, and divided at the end.
    """

    def __init__(
        self,
        policy: Policy,
        packing: Packing,
        config: PolicyConfig,
        loss: LossConfig,
        kl_in_reward: KlInReward | None = None,
    ) -> None:
        self._kl_in_reward = kl_in_reward
        self._policy = policy
        self._packing = packing
        self._config = config
        self._loss = loss
        self._tally = _Tally()
        self._accumulated: set[int] = set()  # the ids of groups

    async def accumulate(self, groups: Sequence[Group]) -> None:
        """Add some of the step's groups to its gradient."""
        batches = await self._batches(self._samples(_episodes_of(groups), denominator=1))
        if batches:
            self._tally.add(batches, await self._policy.accumulate(batches, keep=1.0 if self._accumulated else 0.0))
            self._accumulated.update(group.id for group in groups)

    async def finish(self, groups: Sequence[Group], lr: float) -> dict[str, float]:
        """Make the updates for all the step's groups, and return their metrics."""
        early_tokens = self._tally.tokens
        episodes = _episodes_of(self._kl_in_reward.before_packing(groups) if self._kl_in_reward else groups)
        results = [await self._complete(episodes, lr)] if self._accumulated else await self._make_all(episodes, lr)
        if not results:
            log.warning("This step makes no update: it has no sampled token with an advantage other than 0.")
            unused = list(self._samples(episodes, denominator=1).values())
            probe = await logprob_error(self._policy, unused, self._packing)
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr, "num_updates": 0, **probe}
        return {**_summarise(results, self._tally), "lr": lr, "early_tokens": early_tokens}

    def operations(self, model: Flops) -> float:
        return model.total(self._tally.tokens, self._tally.targets, self._tally.pairs)

    async def _complete(self, episodes: GroupIds, lr: float) -> UpdateResult:
        """Make the update that `accumulate` has begun."""
        count = denominator(episodes, self._loss)
        late = {episode: group for episode, group in episodes.items() if group not in self._accumulated}
        batches = await self._batches(self._samples(late, count))
        if not batches:  # The ranks add up their gradients at the end of a pass.
            batches = await self._with_reference(empty_batches(self._packing))
        for name in self._tally.sums.keys() & _MEANS_OVER_UPDATES:
            self._tally.sums[name] /= count
        return await self._update(batches, lr, keep=1 / count)

    async def _make_all(self, episodes: GroupIds, lr: float) -> list[UpdateResult]:
        size = self._config.train_global_batch_size or max(len(episodes), 1)
        updates = []
        for own in map(dict, batched(episodes.items(), size)):
            if batches := await self._batches(self._samples(own, denominator(own, self._loss))):
                updates.append(batches)
        # The first update runs on the step's starting weights, so it needs no separate pass for their logprobs.
        updates[1:] = [await self._with_previous(batches) for batches in updates[1:]]
        if self._kl_in_reward and updates:
            updates = await self._with_kl_in_reward(updates, self._kl_in_reward)
        return [await self._update(batches, lr, keep=0.0) for batches in updates]

    async def _update(self, batches: Sequence[MicroBatch], lr: float, keep: float) -> UpdateResult:
        result = await self._policy.update(batches, lr, keep)
        self._tally.add(batches, result.sums)
        return result

    def _samples(self, episodes: GroupIds, denominator: int) -> dict[Episode, Sample]:
        return samples_of(episodes, denominator, self._loss, self._config.max_new_tokens)

    async def _batches(self, samples: Mapping[Episode, Sample]) -> list[MicroBatch]:
        # Otherwise an advantage of 0 changes nothing. Such episodes have already counted in the denominator.
        needs_all = self._loss.reference_policy_kl_penalty > 0 or self._config.megatron_cfg.balances_experts
        needed = [sample for episode, sample in samples.items() if needs_all or episode.has_advantage]
        return await self._with_reference(await in_thread(pack, needed, self._packing))

    async def _with_reference(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        if not (batches and self._loss.reference_policy_kl_penalty):
            return batches
        logprobs = await self._policy.logprobs(batches, reference=True)
        return [replace(batch, ref_logprobs=each) for batch, each in zip(batches, logprobs, strict=True)]

    async def _with_previous(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        logprobs = await self._policy.logprobs(batches)
        return [replace(batch, prev_logprobs=each) for batch, each in zip(batches, logprobs, strict=True)]

    async def _with_kl_in_reward(self, updates: list[list[MicroBatch]], kl: KlInReward) -> list[list[MicroBatch]]:
        batches = [batch for own in updates for batch in own]
        later = [batch.prev_logprobs for batch in batches if batch.prev_logprobs is not None]
        finished = iter(kl.after_packing(batches, await self._policy.logprobs(updates[0]) + later))
        return [list(islice(finished, len(own))) for own in updates]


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
        starts_early: bool = False,
        compute: Compute | None = None,
        kl_in_reward: KlInReward | None = None,
        make_way: Callable[[Sequence[Group]], Awaitable[None]] | None = None,
    ) -> None:
        """`starts_early` says whether `begin_with` may be called. `make_way` is awaited before each step."""
        self.stopwatch = Stopwatch()
        self.starts_early = starts_early
        self._policy = policy
        self._packing = packing
        self._config = config
        self._planned_steps = planned_steps
        self._max_logprob_error = max_logprob_error
        self._new_updates = partial(Updates, policy, packing, config, loss, kl_in_reward)
        self._updates = self._new_updates()
        self._waiting: list[Group] = []
        self._compute = compute
        self._make_way = make_way
        self._earlier_seconds = 0.0  # on the stopwatch, before this step

    async def begin_with(self, groups: Sequence[Group]) -> None:
        """Work on some of the coming step's groups, as far as they fill a micro-batch on each rank."""
        self._waiting += groups
        if count := _count_for_full_rounds(list(map(_tokens_to_compute, self._waiting)), self._packing):
            with self.stopwatch.running():
                await self._updates.accumulate(self._waiting[:count])
            del self._waiting[:count]

    async def step(self, step: int, groups: list[Group]) -> StepResult:
        """Train on `groups`, which include those that `begin_with` was given."""
        if self._make_way:
            await self._make_way(groups)
        with self.stopwatch.running():
            if self._max_logprob_error:
                groups = await without_drifted(self._policy, groups, self._max_logprob_error, self._packing)
            metrics = await self._updates.finish(groups, learning_rate(step, self._planned_steps, self._config))
        metrics |= self._utilisation()
        self._updates = self._new_updates()
        self._waiting = []
        self._earlier_seconds = self.stopwatch.seconds
        return StepResult(step, groups, metrics)

    def _utilisation(self) -> dict[str, float]:
        if not self._compute:
            return {}
        flops = self._updates.operations(self._compute.model) / (self.stopwatch.seconds - self._earlier_seconds)
        peak = self._compute.peak_flops
        return {"tflops": flops / 1e12} | ({"mfu": flops / peak} if peak else {})


async def train(
    policy: Policy, groups: Sequence[Group], lr: float, packing: Packing, config: PolicyConfig, loss: LossConfig
) -> dict[str, float]:
    """Make the optimizer updates for groups that have their advantages, and return the updates' metrics."""
    return await Updates(policy, packing, config, loss).finish(groups, lr)


def _episodes_of(groups: Sequence[Group]) -> GroupIds:
    return {episode: group.id for group in groups for episode in group.episodes}


def _tokens_to_compute(group: Group) -> int:
    """Estimate the size of a group's tree, as its prompt and its sampled tokens."""
    episodes = [episode for episode in group.episodes if episode.has_advantage and episode.segments]
    prompt = max((int(episode.segments[0].sampled.argmax()) for episode in episodes), default=0)
    return prompt + sum(episode.num_sampled for episode in episodes)


def _count_for_full_rounds(sizes: Sequence[int], packing: Packing) -> int:
    """Count the first groups that fill all ranks' micro-batches. A half-empty one costs a full one's Python."""
    count = 0
    filled = 0  # micro-batches of the round
    tokens = 0  # in the one after those
    for index, size in enumerate(sizes):
        if tokens + size > packing.max_tokens:
            filled += math.ceil(tokens / packing.max_tokens)
            tokens = 0
        if filled >= packing.dp_size:
            count = index
            filled = 0
        tokens += size
    is_overfull = filled + tokens // packing.max_tokens >= packing.dp_size  # A large group is divided.
    return len(sizes) if is_overfull else count


def _summarise(results: Sequence[UpdateResult], tally: _Tally) -> dict[str, float]:
    means = {}
    for name, total in tally.sums.items():
        means[name] = total / (len(results) if name in _MEANS_OVER_UPDATES else tally.targets)
    applied = [result for result in results if math.isfinite(result.grad_norm)]
    if len(applied) < len(results):
        log.warning("A gradient was not finite, and its update was left out.")
    return {
        **means,
        "grad_norm": fmean(result.grad_norm for result in results),
        "num_updates": len(applied),
        "peak_memory_gib": max(result.peak_bytes for result in results) / 2**30,
        "computed_tokens": tally.tokens,
    }
