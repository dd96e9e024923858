"""The features of NeMo-RL's large recipes: each is honoured, replaced with one warning, or refused."""

import os
import re
from pathlib import Path

import pytest

from nemo_rl.compat.convert import convert
from nemo_rl.compat.load import load_recipe
from tests.rig.their_recipes import GYM, MEGATRON, ON_CPU, M, V, load, refusals, write

pytestmark = pytest.mark.usefixtures("nemo_rl_checkout")

G = "policy.generation"
D = "policy.dtensor_cfg"
FUSED_ADAM = "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam"
SINGLE_CONTROLLER = {"grpo.async_grpo": None, "async_rl.max_buffered_rollouts": 64}
LAYOUT = {
    "tensor_model_parallel_size": 4,
    "sequence_parallel": True,
    "context_parallel_size": 2,
    "pipeline_model_parallel_size": 3,
    "expert_model_parallel_size": 8,
    "expert_tensor_parallel_size": 2,
    "freeze_moe_router": True,
    "moe_router_bias_update_rate": 0.001,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.01,
    "activation_checkpointing": True,
}


def warned_keys(caplog):
    return [message.partition(": ")[0] for message in caplog.messages]


def test_megatrons_layout_and_routing_are_honoured(caplog):
    keys = MEGATRON | {M: LAYOUT, "policy.router_replay.enabled": True, f"{M}.moe_router_enable_expert_bias": True}
    policy = load(keys).policy
    assert policy.megatron_cfg.model_dump() == LAYOUT
    assert policy.router_replay.enabled
    assert not caplog.messages


def test_a_null_in_megatrons_layout_is_the_default():
    nulls = dict.fromkeys(LAYOUT)
    assert not load(MEGATRON | {M: nulls, "policy.router_replay": None}).policy.megatron_cfg.non_default_keys()


def test_torch_refuses_what_changes_the_loss_and_names_what_it_leaves_out(caplog):
    keys = MEGATRON | {M: LAYOUT, "policy.router_replay.enabled": True}
    assert refusals(keys, *ON_CPU).keys() == {f"{M}.moe_router_load_balancing_type", "policy.router_replay.enabled"}
    load(MEGATRON | {M: LAYOUT | {"moe_aux_loss_coeff": 0}}, *ON_CPU)
    assert warned_keys(caplog) == [f"{M}.moe_router_bias_update_rate", f"{M}.freeze_moe_router"]


@pytest.mark.parametrize("backend", ["policy.backend=torch", "policy.backend=megatron"])
def test_dtensors_layout_is_named_and_needs_no_more_ranks(backend, caplog):
    layout = {"tensor_parallel_size": 4, "context_parallel_size": 2, "expert_parallel_size": 8}
    assert load({D: layout | {"sequence_parallel": True}}, backend) == load({}, backend)
    assert warned_keys(caplog) == [f"{D}.{name}" for name in layout]
    assert (
        load(
            {D: layout}, "policy.backend=megatron", f"{M}.context_parallel_size=2"
        ).policy.megatron_cfg.context_parallel_size
        == 2
    )


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        (f"{G}.backend", "sglang", {f"{G}.sglang_cfg": {"tp_size": 1, "disable_cuda_graph": True}}),
        (f"{G}.backend", "trtllm", {}),
        (f"{G}.backend", "dynamo", {}),
        (f"{V}.precision", "fp8", {f"{V}.use_deep_gemm": True}),
        (f"{V}.kv_cache_dtype", "fp8_e4m3", {}),
        (f"{M}.fp8_cfg.enabled", True, {f"{M}.fp8_cfg.fp8": "e4m3", f"{M}.first_last_layers_bf16": True}),
        (f"{M}.mtp_num_layers", 5, {f"{M}.mtp_loss_scaling_factor": 0.3}),
        ("grpo.use_best_at_k", True, {"grpo.best_at_k_k": 8}),
    ],
)
def test_a_replacement_gives_the_plain_run_with_one_warning(caplog, key, value, beside):
    plain = load(MEGATRON)
    assert load(MEGATRON | beside | {key: value}) == plain
    assert load(MEGATRON | beside, f"++{key}={value}") == plain
    assert warned_keys(caplog) == [key, key]


def test_vllm_takes_over_the_context_and_the_size_of_the_engine_that_it_replaces():
    sglang = {f"{G}.backend": "sglang", f"{G}.sglang_cfg": {"context_length": 80, "tp_size": 4}}
    policy = load(sglang | {f"{V}.max_model_len": 10}).policy
    assert (policy.max_total_sequence_length, policy.generation.vllm_cfg.tensor_parallel_size) == (80, 4)
    assert load(sglang, f"{V}.tensor_parallel_size=1").policy.generation.vllm_cfg.tensor_parallel_size == 1
    assert load(sglang, f"{G}.backend=vllm") == load({})

    megatron = MEGATRON | {f"{G}.backend": "megatron", f"{G}.mcore_generation_config.max_model_len": 70}
    policy = load(megatron).policy
    assert (policy.max_total_sequence_length, policy.generation.vllm_cfg.tensor_parallel_size) == (70, 2)


@pytest.mark.parametrize(("tensor", "theirs", "ours"), [(4, 1, 1), (4, 4, 4), (4, 16, 4), (1, 8, 1)])
def test_vllm_splits_experts_within_one_replica(caplog, tensor, theirs, ours):
    layout = {"tensor_parallel_size": tensor, "expert_parallel_size": theirs, "pipeline_parallel_size": 2}
    vllm = load({V: layout}).policy.generation.vllm_cfg
    assert (vllm.expert_parallel_size, vllm.gpus) == (ours, 2 * tensor)
    assert warned_keys(caplog) == ([] if theirs == ours else [f"{V}.expert_parallel_size"])


def test_the_engine_may_repeat_the_models_overrides_but_not_have_its_own():
    keys = {"policy.hf_config_overrides.rope_theta": 5, f"{G}.vllm_kwargs.hf_overrides.rope_theta": 5}
    assert load(keys).policy.hf_config_overrides == {"rope_theta": 5}
    assert refusals(keys, "policy.hf_config_overrides.rope_theta=6").keys() == {f"{G}.vllm_kwargs.hf_overrides"}


def test_fused_adam_is_adamw_with_its_own_default_decay(caplog):
    storage = {"master_weights": True, "store_param_remainders": True, "exp_avg_dtype": "torch.bfloat16"}
    keys = {"policy.optimizer": {"name": FUSED_ADAM, "kwargs": storage | {"betas": [0.9, 0.95]}}}
    assert load(keys) == load({"policy.optimizer.kwargs": {"betas": [0.9, 0.95], "weight_decay": 0}})
    assert warned_keys(caplog) == ["policy.optimizer.name"]
    assert load({"policy.optimizer.kwargs.weight_decay": 0.01}, f"policy.optimizer.name={FUSED_ADAM}") == load({})


@pytest.mark.parametrize(
    ("sampler", "lag"),
    [
        ({}, 1),
        ({"name": "in_order", "max_lookahead_versions": 0}, 0),
        ({"name": "in_order", "max_lookahead_versions": 3, "max_staleness_versions": 2}, 3),
        ({"name": "weight_fifo"}, 1),
        ({"name": "ready_first", "max_staleness_versions": 4}, 4),
        ({"name": "windowed", "max_lookahead_versions": 3, "max_staleness_versions": 2}, 2),
    ],
)
def test_a_sampler_of_async_rl_sets_the_lag(caplog, sampler, lag):
    config = load(SINGLE_CONTROLLER | {"async_rl.sampler": sampler})
    assert config.grpo.lag == lag
    assert config.grpo.async_grpo.in_flight_weight_updates == bool(lag)
    assert warned_keys(caplog) == ([] if sampler.get("name", "in_order") == "in_order" else ["async_rl.sampler.name"])


def test_async_rl_makes_one_update_a_step_and_limits_rollouts(caplog):
    failure = {"max_infra_attempts_per_prompt": 3, "max_skipped_prompts": 2, "nemo_gym": {"rollout_timeout_s": 9}}
    section = {"max_inflight_prompts": 5, "recompute_kv_cache_after_weight_updates": True, "rollout_failure": failure}
    config = load(GYM | SINGLE_CONTROLLER | {"async_rl": section, "policy.train_global_batch_size": 4})
    assert config.policy.train_global_batch_size is None
    assert config.grpo.async_grpo.recompute_kv_cache_after_weight_updates
    assert (config.env.max_concurrency, config.env.max_retries, config.env.rollout_timeout_s) == (10, 2, 9)
    assert warned_keys(caplog) == ["policy.train_global_batch_size", "async_rl.rollout_failure.on_dropped_prompt"]


def test_our_keys_on_the_command_line_beat_async_rl():
    assert load(SINGLE_CONTROLLER, "grpo.async_grpo.max_trajectory_age_steps=5").grpo.lag == 5
    assert load(SINGLE_CONTROLLER, "grpo.async_grpo.enabled=false").grpo.lag == 0
    assert load(SINGLE_CONTROLLER, "policy.train_global_batch_size=4").policy.train_global_batch_size == 4
    assert load(SINGLE_CONTROLLER, "async_rl=null") == load({})


def test_penalties_and_effort_levels_are_ours_and_not_gyms(caplog):
    penalties = {"penalize_unwanted_tokens": True, "token_ids": {"unwanted": [2], "think_open": 12}}
    ours = {"effort_levels": {"low_string": "brief", "low_weight": 0.1}, "thinking_tags": ["<t>", "</t>"]}
    config = load(GYM | {"reward_penalties": penalties, "env.nemo_gym": ours, "grpo.invalid_tool_call_advantage": -5})
    assert config.reward_penalties.model_dump(exclude_defaults=True) == penalties
    assert config.env.nemo_gym.model_dump(exclude_defaults=True, exclude={"config_paths"}) == ours
    assert config.grpo.invalid_tool_call_advantage == -5
    assert not caplog.messages
    assert load(GYM | {"env.nemo_gym": dict.fromkeys(ours), "reward_penalties.token_ids": None}) == load(GYM)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"target_modules": ["*_proj"], "match_all_linear": True}, {}),
        ({"target_modules": ["*.mlp.*", "*.q_proj"]}, {"target_modules": ["*.mlp.*", "q_proj"]}),
        ({"target_modules": [], "exclude_modules": ["*out_proj*"]}, {"exclude_modules": ["*out_proj*"]}),
        ({"lora_A_init": "uniform"}, {"lora_A_init": "kaiming"}),
    ],
)
def test_dtensors_adapter(theirs, ours):
    lora = load({f"{D}.lora_cfg": {"enabled": True, **theirs}}).policy.lora_cfg
    everywhere = {"target_modules": [], "exclude_modules": [], "lora_A_init": "xavier"}
    assert lora.model_dump() == {"enabled": True, "dim": 4, "alpha": 32} | everywhere | ours


def test_megatrons_adapter_covers_every_linear_layer_unless_some_are_named(caplog):
    peft = {"enabled": True, "dim": 128, "target_modules": [], "exclude_modules": ["*out_proj*"], "lora_dtype": "None"}
    keys = MEGATRON | {f"{M}.peft": peft}
    lora = load(keys).policy.lora_cfg
    assert (lora.dim, lora.target_modules, lora.exclude_modules) == (128, ["*"], ["*out_proj*"])
    assert load(keys, f"{M}.peft.target_modules=[linear_qkv]").policy.lora_cfg.target_modules == ["linear_qkv"]
    assert load(keys, "policy.lora_cfg.target_modules=[]").policy.lora_cfg.target_modules == []
    assert not caplog.messages
    assert load(keys, *ON_CPU).policy.lora_cfg.target_modules == []
    assert warned_keys(caplog) == [f"{M}.peft.target_modules"]


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        (SINGLE_CONTROLLER | {"async_rl.sampler": {"name": "custom", "target": "a.B"}}, "async_rl.sampler.name"),
        (SINGLE_CONTROLLER | {"async_rl.max_inflight_promts": 1}, "async_rl.max_inflight_promts"),
        ({"async_rl.diagnostics": False, "grpo.async_grpo.enabled": True}, "async_rl"),
        (MEGATRON | {f"{M}.moe_router_load_balancing_type": "aux_loss"}, f"{M}.moe_aux_loss_coeff"),
        (
            MEGATRON | {M: LAYOUT | {"moe_router_load_balancing_type": "sinkhorn"}},
            f"{M}.moe_router_load_balancing_type",
        ),
        (MEGATRON | {f"{M}.moe_z_loss_coeff": 0.1}, f"{M}.moe_z_loss_coeff"),
        (MEGATRON | {f"{M}.fp8_cfg.enabeld": True}, f"{M}.fp8_cfg.enabeld"),
        ({"reward_penalties.penalize_empty_final_answer": True}, "reward_penalties.penalize_empty_final_answer"),
        ({f"{D}.lora_cfg": {"enabled": True, "dropout": 0.1}}, f"{D}.lora_cfg.dropout"),
        ({f"{D}.lora_cfg": {"enabled": True, "target_modules": ["linear_qkv"]}}, f"{D}.lora_cfg.target_modules"),
        (
            {"policy.optimizer": {"name": FUSED_ADAM, "kwargs": {"adam_w_mode": False}}},
            "policy.optimizer.kwargs.adam_w_mode",
        ),
    ],
)
def test_what_would_change_the_objective_is_refused(keys, key):
    assert refusals(keys).keys() == {key}


@pytest.mark.slow
@pytest.mark.skipif("NEMO_RL_TEST_RECIPES" not in os.environ, reason="NEMO_RL_TEST_RECIPES names no folder of recipes")
def test_nemo_rls_own_recipes_load_and_survive_conversion(monkeypatch):
    recipes = sorted(Path(os.environ["NEMO_RL_TEST_RECIPES"]).rglob("*.yaml"))
    assert recipes
    for recipe in map(str, recipes):
        theirs = load_recipe(recipe)
        text = convert(recipe)
        for secret in re.findall(r"oc\.env:(\w+)", text):
            monkeypatch.setenv(secret, "made-up")
        Path("ours.yaml").write_text(text)
        ours = load_recipe("ours.yaml")
        assert (ours.grpo, ours.loss_fn, ours.policy) == (theirs.grpo, theirs.loss_fn, theirs.policy), recipe


def test_a_large_recipe_survives_conversion():
    keys = GYM | MEGATRON | SINGLE_CONTROLLER | {M: LAYOUT, "reward_penalties.penalize_empty_final_answer": True}
    Path("ours.yaml").write_text(convert(write(keys)))
    assert load_recipe("ours.yaml") == load(keys)


def test_the_other_advantage_estimators_keep_their_keys(caplog):
    estimator = {"name": "gdpo", "normalize_rewards": False, "minus_baseline": True, "reward_weights": [2, 1, 1]}
    in_parts = {"data.default.env_name": "math_multi_reward", "data.default.processor": "math_gdpo_data_processor"}
    config = load({"grpo.adv_estimator": estimator, **in_parts, "env.math_multi_reward.num_workers": 8})
    assert (config.grpo.adv_estimator.name, config.grpo.adv_estimator.reward_weights) == ("gdpo", [2, 1, 1])
    assert (config.grpo.normalize_rewards, config.env.reward) == (False, "nemo_rl.rewards:tagged_answer")
    assert "env.math_multi_reward: is scored by" in caplog.text

    kl = {"loss_fn.use_kl_in_reward": True, "loss_fn.reference_policy_kl_penalty": 0.1}
    config = load({"grpo.adv_estimator": {"name": "reinforce_plus_plus", "minus_baseline": False}, **kl})
    assert config.grpo.needs_whole_step and config.loss_fn.use_kl_in_reward
    assert not config.grpo.adv_estimator.minus_baseline
    assert "reinforce_plus_plus" in refusals(kl)["loss_fn.use_kl_in_reward"]
    assert "gdpo" in refusals({"grpo.adv_estimator.name": "opd"})["grpo.adv_estimator.name"]
    shaped = {"grpo.adv_estimator.name": "gdpo", "grpo.reward_shaping.enabled": True}
    assert "gdpo never uses" in refusals(shaped)["grpo.reward_shaping.enabled"]
