"""`grpo` and `loss_fn`: what a step is made of, and the loss on it."""

from typing import Literal

from pydantic import Field

from nemo_rl.config.schema.base import Count, NonNegative, Positive, Section


class AsyncGrpoConfig(Section):
    enabled: bool = False
    """Generate the next batches while this one trains."""
    max_trajectory_age_steps: int = Field(1, ge=0)
    """The most steps by which a trained token's weights may lag."""
    in_flight_weight_updates: bool = False
    """Swap weights under running requests instead of letting them finish first."""
    recompute_kv_cache_after_weight_updates: bool = False
    """After such a swap, rebuild the running requests' keys and values."""


class RewardShapingConfig(Section):
    enabled: bool = False
    """Penalise long replies."""
    overlong_buffer_length: Count = 128
    """The penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegative = 1.0
    """The penalty at `max_response_length`."""
    max_response_length: Count | None = None
    """Where the penalty is whole; null means `policy.generation.max_new_tokens`."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """Instead of the ramp, multiply a truncated episode's reward by this."""


class RewardScalingConfig(Section):
    enabled: bool = False
    """Clamp each reward to the source range, and map that onto the target range."""
    source_min: float = 0.0
    """Lower end of the source range."""
    source_max: float = 1.0
    """Upper end of the source range."""
    target_min: float = 0.0
    """What `source_min` becomes."""
    target_max: float = 1.0
    """What `source_max` becomes."""


class AdvEstimatorConfig(Section):
    name: Literal["grpo", "gdpo", "reinforce_plus_plus"] = "grpo"
    """`gdpo` compares each part of the reward on its own; it and `reinforce_plus_plus` standardise over the step."""
    minus_baseline: bool = True
    """For `reinforce_plus_plus`: first subtract the group's mean reward."""
    reward_weights: list[float] | None = None
    """For `gdpo`, in place of `env.reward_weights`: a weight for each part, in their names' alphabetical order."""


class GrpoConfig(Section):
    num_prompts_per_step: Count = 32
    """Groups in a step."""
    num_generations_per_prompt: int = Field(16, ge=2)
    """Episodes in a group."""
    max_num_steps: Count = 1_000_000
    """Stop after this step."""
    max_num_epochs: Count = 1
    """Stop after this many passes over the data."""
    max_rollout_turns: Count = 32
    """Model calls after which an episode ends as truncated."""
    seed: int = Field(42, ge=0)
    """Seeds the order of the data and every sample."""
    normalize_rewards: bool = True
    """Divide advantages by the standard deviation of the rewards."""
    use_leave_one_out_baseline: bool = False
    """Leave each episode out of its own mean and standard deviation."""
    advantage_clip_low: float | None = None
    """Lower bound on advantages."""
    advantage_clip_high: float | None = None
    """Upper bound on advantages."""
    invalid_tool_call_advantage: float | None = None
    """The advantage of a turn whose text has one of `env.nemo_gym.invalid_tool_call_patterns`. Gym only."""
    malformed_thinking_advantage: float | None = None
    """The advantage of any other turn that has a stray thinking tag. Gym only."""
    overlong_filtering: bool = False
    """Keep truncated episodes out of the loss; they stay in the baseline."""
    seq_logprob_error_threshold: float | None = Field(None, ge=1)
    """Keep episodes whose own `token_mult_prob_error` is higher out of the loss. It costs a forward pass."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """The most rows tried for one place in a batch, after equal rewards or failures."""
    val_period: int = Field(10, ge=0)
    """Steps between validations; 0 for none."""
    val_at_start: bool = False
    """Validate before training, as step 0."""
    val_at_end: bool = False
    """Validate after the last step."""
    max_val_samples: Count | None = None
    """Validate on the first rows only; null for all."""
    val_num_generations_per_prompt: Count = 1
    """Samples for each validation row; pass@k is logged for k up to this."""
    val_pass_above: float = 0.0
    """For pass@k, a sample passes if its reward is above this."""
    stop_at_validation_metric: str | None = Field(None, min_length=1)
    """Save and end once this validation metric, such as `accuracy` or `DATASET/pass@4`, reaches the threshold."""
    stop_at_validation_threshold: float | None = None
    """The least value of that metric that ends the run."""
    train_while_generating: bool = True
    """On GPUs, [work on a step's finished groups](algorithms.md#training-while-generating) while the rest still run."""
    adv_estimator: AdvEstimatorConfig = AdvEstimatorConfig()
    async_grpo: AsyncGrpoConfig = AsyncGrpoConfig()
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    reward_scaling: RewardScalingConfig = RewardScalingConfig()

    @property
    def stop_metric(self) -> str | None:
        """`stop_at_validation_metric` as it is logged. It may be typed so, or as `val:NAME`, or bare."""
        name = self.stop_at_validation_metric
        return name and "validation/" + name.removeprefix("val:").removeprefix("validation/")

    @property
    def lag(self) -> int:
        """The most steps by which a trained token's weights may be behind. Sync is a lag of 0."""
        return self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0

    @property
    def needs_whole_step(self) -> bool:
        """Whether no group has its advantages until all the groups of its step are there."""
        return self.adv_estimator.name != "grpo"

    @property
    def in_flight(self) -> int:
        """The most rollouts that training asks for at once."""
        return self.num_prompts_per_step * self.num_generations_per_prompt * (self.lag + 1)


class LossConfig(Section):
    ratio_clip_min: NonNegative = 0.2
    """The probability ratio is clipped at 1 minus this."""
    ratio_clip_max: NonNegative = 0.2
    """The probability ratio is clipped at 1 plus this."""
    ratio_clip_c: float | None = Field(None, gt=1)
    """Dual clip: the largest ratio that a negative advantage can have."""
    token_level_loss: bool = True
    """Average over all tokens; if false, within each episode and then over episodes."""
    constant_denominator: bool = False
    """Dr. GRPO: divide the summed token loss by episodes times `max_new_tokens`."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for each episode."""
    use_cispo: bool = False
    """CISPO: clip the weight of each token's gradient, and never drop it."""
    disable_ppo_ratio: bool = False
    """REINFORCE: no ratio and no clipping."""
    force_on_policy_ratio: bool = False
    """Insist on a ratio of 1, which holds anyway with one update a step."""
    reference_policy_kl_penalty: NonNegative = 0.0
    """Weight of the KL term; at 0 no reference model is loaded."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The KL estimator."""
    kl_input_clamp_value: Positive | None = 20.0
    """Bound on the log-ratio that enters the estimator."""
    kl_output_clamp_value: Positive | None = 10.0
    """Bound on each token's KL."""
    use_on_policy_kl_approximation: bool = False
    """Weight each token's KL by its probability under the trainer over the sampler."""
    use_kl_in_reward: bool = False
    """For `reinforce_plus_plus`: take each token's KL off its reward, and have no KL term in the loss."""
    use_importance_sampling_correction: bool = False
    """Weight the loss by the probability under the trainer over the sampler."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """Clamp those weights, zero the tokens out of bounds, or zero the episodes out of bounds."""
    truncated_importance_sampling_ratio: Positive | None = None
    """Their upper bound."""
    truncated_importance_sampling_ratio_min: NonNegative | None = None
    """Their lower bound; null means 0."""

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether the loss has a term for each episode, so that no episode may be split between micro-batches."""
        return self.sequence_level_importance_ratios or self.truncated_importance_sampling_type == "seq-mask-tis"
