"""Keys that another setting leaves without effect. They draw a warning, since the run itself is sound."""

import logging
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any, NamedTuple

from nemo_rl.config.schema import (
    CheckpointingConfig,
    Config,
    DataConfig,
    GrpoConfig,
    LoggerConfig,
    LossConfig,
    MegatronConfig,
    PolicyConfig,
)
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.tree import SETTINGS, is_within

log = logging.getLogger(__name__)

_DEFAULTS = Config()
_SWITCHED_OFF = [
    ("grpo.val_period", 0),
    ("grpo.async_grpo.max_trajectory_age_steps", 0),
    ("policy.megatron_cfg.moe_aux_loss_coeff", 0),
    ("env.nemo_gym.effort_levels.low_weight", 0),
]


class _Idle(NamedTuple):
    """Some keys of one section that do nothing in this config, and why."""

    section: str
    names: tuple[str, ...]  # empty for all of the section's keys
    reason: str

    def dotted_keys(self) -> list[str]:
        if self.names:
            return [f"{self.section}.{name}" for name in self.names]
        return sorted(key for key in SETTINGS if is_within(key, self.section))


def warn_of_ineffective_keys(config: Config, overridden: Collection[str], check_recipe: bool) -> None:
    """Warn of the idle keys that are overridden; and with `check_recipe`, of those that differ from their defaults."""
    for idle in _idle_keys(config):
        keys = [key for key in idle.dotted_keys() if _asks_for_something(config, key)]
        changed = [key for key in keys if check_recipe and _value(config, key) != _value(_DEFAULTS, key)]
        named = [key for key in keys if key in overridden or key in changed]
        if named:
            log.warning("%s: no effect on a training run %s.", ", ".join(named), idle.reason)
    for key in _overruled_defaults(config.data):
        log.warning("%s: a default does not undo the section's value. Set that on the datasets that want it.", key)


def _overruled_defaults(data: DataConfig) -> Iterator[str]:
    """Find the keys that a listed dataset spells out at their defaults, though it inherits other values."""
    for section, source in {"train": data.train, "validation": data.validation}.items():
        entries = [entry for entry in source.data_path or () if isinstance(entry, DatasetConfig)]
        for index, (entry, dataset) in enumerate(zip(entries, source.datasets(data.default), strict=False)):
            is_saved_config = entry.model_fields_set == DatasetConfig.model_fields.keys()
            for name in () if is_saved_config else sorted(entry.model_fields_set - {"name"}):
                if getattr(entry, name) != getattr(dataset, name):
                    yield f"data.{section}.data_path[{index}].{name}"


def _value(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def _asks_for_something(config: Config, key: str) -> bool:
    """Whether a key does more than switch its own feature off, as `val_period=0` does."""
    value = _value(config, key)
    if value is False:
        return _value(_DEFAULTS, key) is True
    return value is not None and (key, value) not in _SWITCHED_OFF


def _idle_keys(config: Config) -> Iterator[_Idle]:
    yield from _async(config.grpo)
    yield from _estimator(config.grpo)
    yield from _reward_shaping(config.grpo)
    yield from _loss(config.loss_fn)
    yield from _policy(config.policy)
    yield from _megatron(config.policy.megatron_cfg)
    yield from _penalties(config)
    yield from _data(config.data)
    yield from _validation(config.grpo, config.data, config.checkpointing)
    yield from _env(config)
    yield from _curriculum(config.data, config.grpo.max_num_epochs)
    yield from _checkpointing(config.checkpointing)
    yield from _logger(config.logger)
    if config.cluster.gpus_per_node == 0:
        yield _Idle("cluster", ("gpu_memory_gib",), "on a CPU")
        yield _Idle("policy.generation.vllm_cfg", ("gpu_memory_utilization",), "on a CPU")


def _switched_off(section: str) -> _Idle:
    return _Idle(section, (), f"without {section}.enabled=true")


def _async(grpo: GrpoConfig) -> Iterator[_Idle]:
    section = "grpo.async_grpo"
    in_flight = "in_flight_weight_updates"
    recompute = "recompute_kv_cache_after_weight_updates"
    if not grpo.async_grpo.enabled:
        yield _switched_off(section)
    elif not grpo.lag:
        yield _Idle(section, ("enabled", in_flight, recompute), f"with {section}.max_trajectory_age_steps=0")
    elif not grpo.async_grpo.in_flight_weight_updates:
        yield _Idle(section, (recompute,), f"without {section}.{in_flight}=true")


def _estimator(grpo: GrpoConfig) -> Iterator[_Idle]:
    section = "grpo.adv_estimator"
    name = grpo.adv_estimator.name
    if name != "gdpo":
        yield _Idle(section, ("reward_weights",), f"without {section}.name=gdpo; see env.reward_weights")
    if name != "reinforce_plus_plus":
        yield _Idle(section, ("minus_baseline",), f"without {section}.name=reinforce_plus_plus")
    else:
        yield _Idle("grpo", ("normalize_rewards", "use_leave_one_out_baseline"), f"with {section}.name={name}")


def _reward_shaping(grpo: GrpoConfig) -> Iterator[_Idle]:
    section = "grpo.reward_shaping"
    if not grpo.reward_shaping.enabled:
        yield _switched_off(section)
    elif grpo.reward_shaping.stop_properly_penalty_coef is not None:
        ramp = ("overlong_buffer_length", "overlong_buffer_penalty", "max_response_length")
        yield _Idle(section, ramp, "beside stop_properly_penalty_coef, which replaces the ramp")
    if not grpo.reward_scaling.enabled:
        yield _switched_off("grpo.reward_scaling")


def _loss(loss: LossConfig) -> Iterator[_Idle]:
    if not loss.reference_policy_kl_penalty:
        names = (
            "reference_policy_kl_type",
            "kl_input_clamp_value",
            "kl_output_clamp_value",
            "use_on_policy_kl_approximation",
            "use_kl_in_reward",
        )
        yield _Idle("loss_fn", names, "while loss_fn.reference_policy_kl_penalty is 0")
    if loss.disable_ppo_ratio:
        yield _Idle("loss_fn", ("ratio_clip_min", "ratio_clip_max"), "with loss_fn.disable_ppo_ratio=true")


def _policy(policy: PolicyConfig) -> Iterator[_Idle]:
    if not policy.lora_cfg.enabled:
        yield _switched_off("policy.lora_cfg")
    if policy.scheduler.lr_decay_style == "constant":
        yield _Idle("policy.scheduler", ("lr_decay_iters", "min_lr"), "while lr_decay_style is constant")
    if not policy.scheduler.lr_warmup_iters:
        yield _Idle("policy.scheduler", ("lr_warmup_init",), "while lr_warmup_iters is 0")


def _megatron(megatron: MegatronConfig) -> Iterator[_Idle]:
    section = "policy.megatron_cfg"
    if megatron.tensor_model_parallel_size == 1:
        yield _Idle(section, ("sequence_parallel",), "while tensor_model_parallel_size is 1")
    if megatron.moe_router_load_balancing_type == "none":
        yield _Idle(section, ("moe_aux_loss_coeff",), "while moe_router_load_balancing_type is none")
    elif not megatron.moe_aux_loss_coeff:
        yield _Idle(section, ("moe_router_load_balancing_type",), "while moe_aux_loss_coeff is 0")


def _penalties(config: Config) -> Iterator[_Idle]:
    tokens = "reward_penalties.token_ids"
    if not config.reward_penalties.penalize_unwanted_tokens:
        yield _Idle(tokens, ("unwanted",), "without reward_penalties.penalize_unwanted_tokens=true")
    if not config.reward_penalties.penalize_malformed_think_tag:
        yield _Idle(tokens, ("think_open", "think_close"), "without reward_penalties.penalize_malformed_think_tag=true")
    if config.grpo.invalid_tool_call_advantage is None:
        yield _Idle("env.nemo_gym", ("invalid_tool_call_patterns",), "without grpo.invalid_tool_call_advantage")
    if not config.env.nemo_gym.effort_levels.enabled:
        yield _Idle("env.nemo_gym.effort_levels", (), "without both a low_string and a low_weight above 0")


def _splits(data: DataConfig) -> bool:
    return any(dataset.split_validation_size for dataset in data.train.datasets(data.default))


def _data(data: DataConfig) -> Iterator[_Idle]:
    reason = "except to pick the rows of data.train.split_validation_size; grpo.seed orders the data"
    if not _splits(data):
        yield _Idle("data.train", ("seed",), reason)
    yield _Idle("data.validation", ("seed",), reason)
    if len(data.train_datasets) == 1:
        yield _Idle("data.train", ("weight",), "with one dataset")


def _validation(grpo: GrpoConfig, data: DataConfig, checkpointing: CheckpointingConfig) -> Iterator[_Idle]:
    how = ("max_val_samples", "val_num_generations_per_prompt", "val_pass_above", "stop_at_validation_metric")
    if not grpo.stop_at_validation_metric:
        yield _Idle("grpo", ("stop_at_validation_threshold",), "without grpo.stop_at_validation_metric")
    if not (data.validation.data_path or _splits(data)):
        reason = "without data.validation.data_path or data.train.split_validation_size"
        yield _Idle("grpo", ("val_period", "val_at_start", "val_at_end", *how), reason)
    elif not (grpo.val_period or grpo.val_at_start or grpo.val_at_end):
        reason = "without grpo.val_period, val_at_start or val_at_end"
        yield _Idle("grpo", how, reason)
        yield _Idle("data.validation", ("data_path",), reason)
    else:
        return
    yield _Idle("policy.generation", ("val_temperature", "val_top_p", "val_top_k"), reason)
    if checkpointing.enabled and (checkpointing.metric_name or "").startswith("val:"):
        yield _Idle("checkpointing", ("metric_name", "higher_is_better"), reason)


def _curriculum(data: DataConfig, epochs: int) -> Iterator[_Idle]:
    repeats = any(dataset.weight or dataset.repeat > 1 for dataset in data.train_datasets)
    if not data.curriculum.enabled:
        yield _switched_off("data.curriculum")
    elif epochs <= data.curriculum.patience and not repeats:
        yield _Idle("data.curriculum", (), "unless grpo.max_num_epochs is above data.curriculum.patience")


def _env(config: Config) -> Iterator[_Idle]:
    gym = config.env.nemo_gym
    if config.env.in_process:
        yield _Idle("env", ("reward_timeout_s", "rollout_timeout_s", "max_processes"), "with env.in_process=true")
    if all(dataset.scoring for dataset in config.data.train_datasets + config.data.validation_datasets):
        yield _Idle("env", ("reward", "agent"), "in which every dataset has its own reward or agent")
    if config.is_one_reply:
        yield _Idle("grpo", ("max_rollout_turns",), "with env=python, whose episodes have one turn")
    if not config.uses_gym:
        yield _Idle("env.nemo_gym", (), "in which Gym plays no dataset")
    elif gym.url and not gym.token:
        yield _Idle("env.nemo_gym", ("config_paths", "root"), "with the running Gym at env.nemo_gym.url")
    elif gym.venv:
        yield _Idle("env.nemo_gym", ("version",), "beside env.nemo_gym.venv, which has its own Gym")


def _checkpointing(checkpointing: CheckpointingConfig) -> Iterator[_Idle]:
    ranking = ("metric_name", "higher_is_better")
    if not checkpointing.enabled:
        names = ("checkpoint_dir", "save_period", "keep_top_k", *ranking)
        yield _Idle("checkpointing", names, "with checkpointing.enabled=false")
    elif checkpointing.keep_top_k is None:
        yield _Idle("checkpointing", ranking, "while keep_top_k is null, which keeps all")
    elif checkpointing.metric_name is None:
        yield _Idle("checkpointing", ("higher_is_better",), "while metric_name is null")


def _logger(logger: LoggerConfig) -> Iterator[_Idle]:
    if not logger.wandb_enabled:
        yield _Idle("logger.wandb", (), "without logger.wandb_enabled=true")
    if not logger.mlflow_enabled:
        yield _Idle("logger.mlflow", (), "without logger.mlflow_enabled=true")
    if not logger.rollout_period:
        yield _Idle("logger", ("max_rollout_groups",), "while logger.rollout_period is 0")
