"""Every key of a run: its type, its default and its meaning. docs/config.md is generated from this."""

from nemo_rl.config.schema.algorithm import GrpoConfig, LossConfig
from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.data import DataConfig
from nemo_rl.config.schema.env import EnvConfig, NemoGymConfig
from nemo_rl.config.schema.judge import JudgeConfig
from nemo_rl.config.schema.penalties import RewardPenaltiesConfig
from nemo_rl.config.schema.policy import GenerationConfig, MegatronConfig, PolicyConfig, TokenizerConfig, VllmConfig
from nemo_rl.config.schema.run import CheckpointingConfig, ClusterConfig, LoggerConfig, WandbConfig

__all__ = [
    "CheckpointingConfig",
    "Config",
    "DataConfig",
    "EnvConfig",
    "GenerationConfig",
    "GrpoConfig",
    "JudgeConfig",
    "LoggerConfig",
    "LossConfig",
    "MegatronConfig",
    "NemoGymConfig",
    "PolicyConfig",
    "RewardPenaltiesConfig",
    "Section",
    "TokenizerConfig",
    "VllmConfig",
    "WandbConfig",
]


class Config(Section):
    grpo: GrpoConfig = GrpoConfig()
    loss_fn: LossConfig = LossConfig()
    policy: PolicyConfig = PolicyConfig()
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()
    judge: JudgeConfig = JudgeConfig()
    reward_penalties: RewardPenaltiesConfig = RewardPenaltiesConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def environments(self) -> list[EnvConfig]:
        """`env` as it is for each dataset. Datasets that agree share one."""
        datasets = self.data.train_datasets + self.data.validation_datasets
        found = [dataset.environment(self.env) for dataset in datasets] or [self.env]
        return list({env.label: env for env in found}.values())

    @property
    def is_one_reply(self) -> bool:
        """Whether every rollout of every dataset is one reply."""
        return all(env.is_one_reply for env in self.environments)

    @property
    def can_train_early(self) -> bool:
        """Whether a group's gradient may be computed before the other groups of its step are there."""
        grpo = self.grpo
        episodes = grpo.num_prompts_per_step * grpo.num_generations_per_prompt
        needs_whole_step = (
            grpo.needs_whole_step
            or grpo.seq_logprob_error_threshold
            or (self.policy.train_global_batch_size or episodes) < episodes
            or self.policy.megatron_cfg.balances_experts
        )
        return grpo.train_while_generating and not needs_whole_step

    @property
    def uses_gym(self) -> bool:
        return any(env.name == "nemo_gym" for env in self.environments)

    def for_judge(self) -> "Config":
        """Return the config of a served judge's engines, in which the judge has the policy's place."""
        return self.changed({"policy": self.judge.as_policy(self.policy)})
