"""A key that has no effect draws a warning, and none once it has one."""

import logging

import pytest

from nemo_rl.compat.load import load_recipe
from nemo_rl.config.compose import load_config

VALIDATION = "data.validation.data_path=b.jsonl"
ASYNC = "grpo.async_grpo.enabled=true"
SHAPING = "grpo.reward_shaping.enabled=true"
GYM = "env=nemo_gym env.nemo_gym.config_paths=[a.yaml]"
M = "policy.megatron_cfg"
MEGATRON = "policy.backend=megatron"
# A setting, the overrides that leave it idle, and the overrides under which it works.
SETTINGS = [
    ("policy.lora_cfg.dim=16", "", "policy.lora_cfg.enabled=true"),
    ("policy.lora_cfg.dim=8", "", "policy.lora_cfg.enabled=true"),
    ("grpo.async_grpo.max_trajectory_age_steps=2", "", ASYNC),
    (ASYNC, "grpo.async_grpo.max_trajectory_age_steps=0", ""),
    (
        "grpo.async_grpo.recompute_kv_cache_after_weight_updates=true",
        ASYNC,
        f"{ASYNC} grpo.async_grpo.in_flight_weight_updates=true",
    ),
    ("grpo.reward_shaping.stop_properly_penalty_coef=0", "", SHAPING),
    (
        "grpo.reward_shaping.max_response_length=9",
        f"{SHAPING} grpo.reward_shaping.stop_properly_penalty_coef=0",
        SHAPING,
    ),
    ("grpo.reward_scaling.target_min=-1", "", "grpo.reward_scaling.enabled=true"),
    ("loss_fn.reference_policy_kl_type=k2", "", "loss_fn.reference_policy_kl_penalty=0.1"),
    ("loss_fn.ratio_clip_max=0.3", "loss_fn.disable_ppo_ratio=true", ""),
    ("policy.scheduler.min_lr=1e-7", "", "policy.scheduler.lr_decay_style=cosine"),
    ("policy.scheduler.lr_warmup_init=1e-7", "", "policy.scheduler.lr_warmup_iters=2"),
    (f"{M}.sequence_parallel=true", MEGATRON, f"{MEGATRON} {M}.tensor_model_parallel_size=2"),
    (f"{M}.moe_aux_loss_coeff=0.1", MEGATRON, f"{MEGATRON} {M}.moe_router_load_balancing_type=aux_loss"),
    (f"{M}.moe_router_load_balancing_type=aux_loss", MEGATRON, f"{MEGATRON} {M}.moe_aux_loss_coeff=0.1"),
    ("reward_penalties.token_ids.unwanted=[2]", GYM, f"{GYM} reward_penalties.penalize_unwanted_tokens=true"),
    ("env.nemo_gym.invalid_tool_call_patterns=[x]", GYM, f"{GYM} grpo.invalid_tool_call_advantage=0"),
    ("env.nemo_gym.effort_levels.low_weight=1", GYM, f"{GYM} env.nemo_gym.effort_levels.low_string=brief"),
    ("data.train.seed=0", "", "data.train.split_validation_size=0.1"),
    ("grpo.val_at_start=true", "", VALIDATION),
    (VALIDATION, "grpo.val_period=0", ""),
    ("checkpointing.metric_name=val:pass_k", "", VALIDATION),
    ("checkpointing.higher_is_better=false", f"{VALIDATION} checkpointing.keep_top_k=null", VALIDATION),
    ("checkpointing.save_period=5", "checkpointing.enabled=false", ""),
    ("grpo.max_rollout_turns=4", "", GYM),
    ("env.nemo_gym.version=0.7.0", f"{GYM} env.nemo_gym.venv=gym", GYM),
    ("logger.wandb.project=mine", "", "logger.wandb_enabled=true"),
    ("logger.max_rollout_groups=2", "logger.rollout_period=0", ""),
    ("cluster.gpu_memory_gib=10", "cluster.gpus_per_node=0", ""),
]


@pytest.fixture
def warnings(caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.WARNING)

    def load(overrides, recipe="grpo"):
        caplog.clear()
        load_recipe(recipe, ["data.train.data_path=a.jsonl", *overrides.split()])
        return caplog.messages

    return load


@pytest.mark.parametrize(("setting", "idle", "working"), SETTINGS)
def test_a_key_is_named_exactly_when_it_does_nothing(warnings, setting, idle, working):
    [line] = warnings(f"{setting} {idle}")
    assert line.startswith(setting.partition("=")[0] + ": no effect")
    assert warnings(f"{setting} {working}") == []


def test_keys_of_a_recipe_are_named_too(warnings, tmp_path):
    (tmp_path / "mine.yaml").write_text("policy:\n  lora_cfg: {dim: 16, alpha: 4}\nhydra:\n  run: {dir: out}\n")
    hydra, lora = warnings("", "mine.yaml")
    assert "logger.log_dir" in hydra
    assert lora.startswith("policy.lora_cfg.alpha, policy.lora_cfg.dim: ")


def test_switching_off_what_is_idle_anyway_is_no_mistake(warnings):
    assert warnings("grpo.val_period=0 grpo.val_at_end=false policy.lora_cfg.enabled=false") == []


def test_the_user_is_not_warned_of_a_shipped_recipes_own_keys(warnings):
    assert warnings("checkpointing.enabled=false data.validation.data_path=null", "quickstart") == []


def test_in_nemo_rls_recipes_only_overrides_are_named(warnings, tmp_path):
    (tmp_path / "theirs.yaml").write_text(
        "policy:\n  train_micro_batch_size: 2\n  dtensor_cfg: {enabled: true, lora_cfg: {enabled: false, dim: 4}}\n"
        "logger:\n  wandb: {project: theirs}\n"
    )
    assert warnings("", "theirs.yaml") == []
    for key in ("policy.train_micro_batch_size", "policy.dtensor_cfg.lora_cfg.dim", "logger.wandb.project"):
        [line] = warnings(f"{key}=16", "theirs.yaml")
        assert line.startswith(f"{key}: ")


@pytest.mark.parametrize(("section", "warns"), [("repeat: 3", True), ("repeat: 1", False)])
def test_a_datasets_default_that_its_section_overrules_draws_a_warning(tmp_path, caplog, section, warns):
    datasets = "[{data_path: a.jsonl, repeat: 2}, {data_path: b.jsonl, repeat: 1}, {data_path: c.jsonl}]"
    (tmp_path / "mine.yaml").write_text(f"data:\n  train:\n    {section}\n    data_path: {datasets}\n")
    load_config(str(tmp_path / "mine.yaml"))
    assert [record.args for record in caplog.records] == [("data.train.data_path[1].repeat",)] * warns
