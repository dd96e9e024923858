"""The whole family of losses, written once for every back end. docs/algorithms.md has the formulas.

Only trained tokens get here, so there are no masks; and each carries its share of the update's one denominator, so
the losses of micro-batches and ranks simply add up.
"""

from functools import partial

import torch
from torch import Tensor

from nemo_rl.config.schema import LossConfig
from nemo_rl.types import MicroBatch
from nemo_rl.upload import upload


def policy_loss(cur: Tensor, batch: MicroBatch, config: LossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a micro-batch's loss, and sums for the log. `cur` [N] holds the targets' current logprobs."""
    tensor = partial(upload, device=cur.device)
    weights = tensor(batch.weights)
    episodes = tensor(batch.episodes)
    gen = tensor(batch.gen_logprobs)
    prev = cur.detach() if batch.prev_logprobs is None else tensor(batch.prev_logprobs)

    change = cur - prev
    ratio = (_episode_mean(change, episodes) if config.sequence_level_importance_ratios else change).exp()
    clamped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
    correction = _correction(prev - gen, episodes, config)
    loss = (weights * correction * _surrogate(cur, ratio, clamped, tensor(batch.advantages), config)).sum()

    kl = torch.zeros_like(loss)
    if config.reference_policy_kl_penalty:
        assert batch.ref_logprobs is not None
        kl = (weights * _kl(cur, tensor(batch.ref_logprobs), gen, config)).sum()
        if not config.use_kl_in_reward:
            loss = loss + config.reference_policy_kl_penalty * kl

    with torch.no_grad():
        terms = {
            "loss": loss,
            "kl_penalty": kl,
            "probs_ratio": ratio,
            "probs_ratio_clamped": clamped,
            "sampling_importance_ratio": correction,
            "token_mult_prob_error": (gen - prev).abs().double().exp(),
            "gen_kl_error": _estimate(prev - gen, config),
            "policy_kl_error": _estimate(gen - prev, config),
            "approx_entropy": -(cur - gen).exp() * cur,
        }
        return loss, {name: term.sum(dtype=torch.float64) for name, term in terms.items()}


def _surrogate(cur: Tensor, ratio: Tensor, clamped: Tensor, advantage: Tensor, config: LossConfig) -> Tensor:
    if config.disable_ppo_ratio:
        return -advantage * cur
    if config.use_cispo:
        return -advantage * clamped.detach() * cur
    loss = torch.maximum(-advantage * ratio, -advantage * clamped)
    if config.ratio_clip_c is None:
        return loss
    return torch.where(advantage < 0, torch.minimum(loss, -advantage * config.ratio_clip_c), loss)


def _correction(gap: Tensor, episodes: Tensor, config: LossConfig) -> Tensor:
    """Return each token's importance weight. `gap` is the trainer's logprob less the sampler's."""
    if not config.use_importance_sampling_correction:
        return torch.ones_like(gap)
    weight = (_episode_sum(gap, episodes) if config.sequence_level_importance_ratios else gap).exp()
    weight = weight.nan_to_num(nan=0.0, posinf=0.0)
    low = config.truncated_importance_sampling_ratio_min or 0.0
    high = config.truncated_importance_sampling_ratio
    kind = config.truncated_importance_sampling_type
    if kind is None or high is None:
        return weight
    if kind == "tis":
        return weight.clamp(low, high)
    judged = weight if kind == "icepop" else _episode_mean(gap, episodes).exp()
    return torch.where((low <= judged) & (judged <= high), weight, 0.0)


def _kl(cur: Tensor, ref: Tensor, gen: Tensor, config: LossConfig) -> Tensor:
    # The tokens were sampled from the policy, so the KL's gradient has a term for their probability: `weight` is 1
    # in value, but carries it.
    weight = (cur - (gen if config.use_on_policy_kl_approximation else cur.detach())).exp()
    gap = ref - cur
    if bound := config.kl_input_clamp_value:
        weight = torch.where(gap.abs() > bound, weight.detach(), weight)
        gap = gap.clamp(-bound, bound)
    kl = weight * _estimate(gap, config)
    if bound := config.kl_output_clamp_value:
        kl = kl.clamp(-bound, bound)
    return kl


def _estimate(gap: Tensor, config: LossConfig) -> Tensor:
    if config.reference_policy_kl_type == "k1":
        return -gap
    if config.reference_policy_kl_type == "k2":
        return gap.square() / 2
    return gap.expm1() - gap


def _episode_sum(values: Tensor, episodes: Tensor) -> Tensor:
    """Return, for each token, the sum over its episode."""
    return torch.zeros_like(values).index_add(0, episodes, values)[episodes]


def _episode_mean(values: Tensor, episodes: Tensor) -> Tensor:
    return _episode_sum(values, episodes) / _episode_sum(torch.ones_like(values), episodes)
