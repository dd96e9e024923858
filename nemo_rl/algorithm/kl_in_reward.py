"""`loss_fn.use_kl_in_reward`: REINFORCE++ with each token's KL taken off its reward, and no KL term in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.algorithm.advantages import less_baselines, standardised
from nemo_rl.config.schema import GrpoConfig, LossConfig
from nemo_rl.types import Floats, Group, MicroBatch


@dataclass(frozen=True)
class KlInReward:
    """The KL is known only on packed tokens. So they are packed with their rewards, and standardised afterwards."""

    grpo: GrpoConfig
    loss: LossConfig

    @classmethod
    def of(cls, grpo: GrpoConfig, loss: LossConfig) -> Self | None:
        return cls(grpo, loss) if loss.use_kl_in_reward and loss.reference_policy_kl_penalty else None

    def before_packing(self, groups: Sequence[Group]) -> list[Group]:
        """Put in the place of each advantage what it was made from."""
        values = less_baselines(groups, self.grpo)

        def restored(group: Group) -> Group:
            episodes = [
                each if each.advantage is None else replace(each, advantage=values[each]) for each in group.episodes
            ]
            return replace(group, episodes=tuple(episodes))

        return list(map(restored, groups))

    def after_packing(self, batches: Sequence[MicroBatch], logprobs: Sequence[Floats]) -> list[MicroBatch]:
        """Give each target of a whole step its advantage. `logprobs` are the trainer's, before the step."""
        values = np.concatenate([self._values(batch, own) for batch, own in zip(batches, logprobs, strict=True)])
        advantages = standardised(values, np.ones(len(values), np.int64))
        advantages = np.clip(advantages, self.grpo.advantage_clip_low, self.grpo.advantage_clip_high)
        ends = np.cumsum([len(batch.targets) for batch in batches])
        by_batch = np.split(advantages.astype(np.float32), ends[:-1])
        return [replace(batch, token_advantages=own) for batch, own in zip(batches, by_batch, strict=True)]

    def _values(self, batch: MicroBatch, logprobs: Floats) -> NDArray[np.float64]:
        assert batch.ref_logprobs is not None
        gap = _bounded(batch.ref_logprobs.astype(np.float64) - logprobs, self.loss.kl_input_clamp_value)
        kl = {"k1": -gap, "k2": gap**2 / 2, "k3": np.expm1(gap) - gap}[self.loss.reference_policy_kl_type]
        return batch.advantages - self.loss.reference_policy_kl_penalty * _bounded(kl, self.loss.kl_output_clamp_value)


def _bounded(values: NDArray[np.float64], bound: float | None) -> NDArray[np.float64]:
    return values.clip(-bound, bound) if bound else values
