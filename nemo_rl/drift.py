"""Compares the sampler's logprobs with the trainer's, in a pass of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.concurrency import in_thread
from nemo_rl.protocols import Policy
from nemo_rl.types import Episode, Group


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


async def logprob_error(policy: Policy, samples: Sequence[Sample], packing: Packing) -> dict[str, float]:
    """Compare sampler and trainer on one micro-batch for each rank, for a step that makes no update."""
    batches = (await in_thread(pack, samples, packing))[: packing.dp_size]
    if not batches:
        return {}
    gaps = np.concatenate(await policy.logprobs(batches)) - np.concatenate([batch.gen_logprobs for batch in batches])
    return {"token_mult_prob_error": float(np.exp(np.abs(gaps, dtype=np.float64)).mean())}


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
