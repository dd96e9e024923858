"""Recipes written in NeMo-RL's way."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nemo_rl.algorithm.schedule import learning_rate
from nemo_rl.compat import tables
from nemo_rl.compat.convert import convert
from nemo_rl.compat.load import load_recipe
from nemo_rl.data import sources
from nemo_rl.data.prompts import load_prompts
from nemo_rl.errors import InputError
from tests.rig.configs import make_config
from tests.rig.their_recipes import GYM, MEGATRON, ON_CPU, M, V, load, refusals, write

pytestmark = pytest.mark.usefixtures("nemo_rl_checkout")


def test_a_recipe_becomes_the_same_run_in_our_keys_with_their_defaults():
    expected = {
        "grpo": {"num_prompts_per_step": 4, "num_generations_per_prompt": 2},
        "grpo.use_leave_one_out_baseline": True,
        "grpo.max_val_samples": 256,
        "loss_fn.reference_policy_kl_penalty": 0.01,
        "policy": {"model_name": "some/model", "precision": "bfloat16", "max_total_sequence_length": 100},
        "policy.train_global_batch_size": 8,
        "policy.optimizer.kwargs": {
            "lr": 2e-4,
            "weight_decay": torch.optim.AdamW([torch.ones(1)]).defaults["weight_decay"],
        },
        "policy.generation": {"backend": "vllm", "max_new_tokens": 50, "temperature": 0.8},
        "policy.generation.colocated.offload": True,
        f"{V}.gpu_memory_utilization": 0.4,
        "data.train.data_path": "hf://datasets/nvidia/OpenMathInstruct-2/data/train_1M-*.parquet",
        "data.train.split_validation_size": 0.25,
        "data.default": {"input_key": "problem", "output_key": "expected_answer"},
        "env.reward": "nemo_rl.rewards:hf_math_verify",
    }
    assert load({}) == load_recipe("checkout/configs/base.yaml") == make_config(expected)


def test_later_parents_win_and_an_override_marker_discards_a_section():
    Path("checkout/configs/llm/other.yaml").write_text("grpo: {seed: '${add:1, ${max:2, 5}}', num_prompts_per_step: 9}")
    parents = {"defaults": ["../base.yaml", "other.yaml"]}
    grpo = load(parents).grpo
    assert (grpo.seed, grpo.num_prompts_per_step, grpo.num_generations_per_prompt) == (6, 9, 2)
    assert (
        load({**parents, "data": {"_override_": True, "train": {"data_path": "a"}}}).data
        == make_config({"data.train.data_path": "a"}).data
    )


@pytest.mark.parametrize(("parent", "message"), [("child.yaml", "back to itself"), ("gone.yaml", "there is no")])
def test_a_broken_chain_of_defaults_is_refused(parent, message):
    with pytest.raises(InputError, match=message):
        load({"defaults": parent})


def test_overrides_work_in_their_grammar_and_reach_interpolations():
    overrides = [
        "policy.max_total_sequence_length=60",
        "grpo.normalize_rewards=false",
        "~policy.generation.temperature",
    ]
    overrides += [
        "~policy.generation.val_temperature",
        "+grpo.val_batch_size=100",
        "++git_meta=abc",
        "policy.generation.top_k=-1",
    ]
    config = load({}, *overrides)
    generation = config.policy.generation
    assert (generation.max_new_tokens, generation.temperature, generation.top_k) == (30, 1, None)
    assert (config.grpo.normalize_rewards, config.grpo.max_val_samples) == (False, 200)
    wrong = refusals({}, "+grpo.normalize_rewards=false", "~grpo.gone", "policy.train_micro_batch_siz=1")
    assert wrong.keys() == {"+grpo.normalize_rewards", "~grpo.gone", "policy.train_micro_batch_siz"}
    assert "did you mean policy.train_micro_batch_size?" in wrong["policy.train_micro_batch_siz"]


def test_megatrons_optimizer_holds_on_either_back_end_and_our_keys_beat_it():
    policy = load(MEGATRON).policy
    assert (policy.backend, policy.megatron_cfg.tensor_model_parallel_size, policy.max_grad_norm) == (
        "megatron",
        2,
        0.5,
    )
    assert (
        policy.optimizer
        == make_config(
            {"policy.optimizer.kwargs": {"lr": 3e-5, "weight_decay": 0.2, "betas": (0.9, 0.9)}}
        ).policy.optimizer
    )
    assert [learning_rate(step, 99, policy) for step in (1, 3, 10)] == pytest.approx([1e-6, 3e-5, 1e-5])
    on_torch = load(MEGATRON, *ON_CPU).policy
    assert (on_torch.optimizer, on_torch.scheduler) == (policy.optimizer, policy.scheduler)
    ours = load(
        MEGATRON, "policy.optimizer.kwargs.lr=0.1", f"{M}.optimizer.lr=0.2", "policy.scheduler.lr_warmup_iters=0"
    )
    assert learning_rate(1, 99, ours.policy) == pytest.approx(0.1)


def test_what_belongs_to_another_back_end_falls_away_on_a_cpu():
    big = {f"{M}.context_parallel_size": 2, f"{M}.sequence_parallel": True, f"{M}.fp8_cfg.enabled": True}
    big |= {f"{V}.precision": "fp8", f"{V}.tensor_parallel_size": 4, "cluster": {"num_nodes": 4, "gpus_per_node": 8}}
    assert load(MEGATRON | big, *ON_CPU) == load(MEGATRON, *ON_CPU)


def test_every_feature_that_we_lack_is_refused_at_once_and_each_way_out_works():
    # Those of Gym's server count only with Gym.
    lacking = [key for key in tables.LACKING if not key.startswith(("policy.optimizer", "policy.dtensor", f"{V}.http"))]
    keys = dict.fromkeys(lacking, "on") | {f"{key}.enabled": True for key in tables.LACKING_SECTIONS}
    moe = MEGATRON | {f"{M}.expert_model_parallel_size": 2}
    found = refusals(moe | keys)
    assert found.keys() == keys.keys()
    ways_out = [reason.partition("To go without it: ")[2] for reason in found.values()]
    assert load(moe | keys, *ways_out) == load(moe)


@pytest.mark.parametrize(
    ("keys", "key", "reason"),
    [
        ({"policy.generation.backend": "llama.cpp"}, "policy.generation.backend", "=vllm"),
        ({"policy.optimizer.name": "other.Lion"}, "policy.optimizer.name", "AdamW"),
        ({"policy.model_name": "???", "logger.log_dir": "???"}, "logger.log_dir", "set it"),
        ({f"{M}.enabled": True}, "policy.dtensor_cfg.enabled", "turn one off"),
        ({"data.train.dataset_name": "squad"}, "data.train.dataset_name", "DeepScaler"),
        ({"data.default.env_name": "code", "env.code.num_workers": 1}, "env.code", "env.reward"),
        ({"data.default.prompt_file": "gone.txt"}, "prompt_file", "gone.txt"),
        ({"grpo.val_batch_siez": 1}, "grpo.val_batch_siez", "did you mean grpo.val_batch_size?"),
        (GYM | {"env.nemo_gym.config_path": []}, "env.nemo_gym.config_path", "config_paths?"),
        ({"data.train.sead": 1}, "data.train.sead", "did you mean data.train.seed?"),
        ({"grpo.async_grpo.enabeld": True}, "grpo.async_grpo.enabeld", "did you mean grpo.async_grpo.enabled?"),
        ({f"{M}.sequence_paralel": True}, f"{M}.sequence_paralel", f"did you mean {M}.sequence_parallel?"),
        (MEGATRON | {f"{M}.optimizer.novel": 1}, f"{M}.optimizer.novel", "unknown key"),
        (
            {"policy.generation.vllm_kwargs.quantization": "awq"},
            "policy.generation.vllm_kwargs.quantization",
            "unknown",
        ),
        (
            GYM | {f"{V}.http_server_serving_chat_kwargs.tool_parser": "x"},
            f"{V}.http_server_serving_chat_kwargs.tool_parser",
            "hermes",
        ),
    ],
)
def test_a_refusal_names_its_key_and_the_way_out(keys, key, reason):
    found = refusals(keys)
    assert found.keys() == {key} and reason in found[key]


def test_features_that_we_have_are_switched_on():
    keys = {"grpo.async_grpo.enabled": True, "grpo.adv_estimator.normalize_rewards": False, f"{V}.max_model_len": 80}
    keys |= {"policy.dtensor_cfg": {"cpu_offload": True, "lora_cfg": {"enabled": True, "target_modules": ["*.q_proj"]}}}
    keys |= {"policy.generation.colocated": {"enabled": False, "resources": {"num_nodes": 1, "gpus_per_node": 8}}}
    keys |= {"cluster": {"num_nodes": 3, "gpus_per_node": 8}, "loss_fn.truncated_importance_sampling_ratio": 2}
    config = load(keys | {"loss_fn.use_importance_sampling_correction": True})
    policy = config.policy
    assert (config.grpo.lag, config.grpo.normalize_rewards, policy.max_total_sequence_length) == (3, False, 80)
    assert policy.lora_cfg.model_dump(exclude_defaults=True) == {
        "enabled": True,
        "dim": 4,
        "target_modules": ["q_proj"],
        "lora_A_init": "xavier",
    }
    assert policy.generation.colocated.model_dump(exclude_defaults=True) == {
        "enabled": False,
        "resources": {"num_nodes": 1},
    }
    assert config.loss_fn.truncated_importance_sampling_type == "tis"
    assert policy.optimizer_cpu_offload


WARM_UP = ("LinearLR", {"start_factor": 0.1, "total_iters": 4})
FLAT = ("ConstantLR", {"factor": 1.0, "total_iters": 10**9})


def scheduled(phases, milestones):
    entries = [{"name": f"torch.optim.lr_scheduler.{name}", "kwargs": kwargs} for name, kwargs in phases]
    return {"policy.scheduler": entries[0] if milestones is None else [*entries, {"milestones": milestones}]}


@pytest.mark.parametrize(
    ("phases", "milestones"),
    [
        ([WARM_UP, FLAT], [4]),
        ([WARM_UP, FLAT], [7]),
        ([FLAT], []),
        ([("LinearLR", {})], None),
        ([("ConstantLR", {"factor": 0.5, "total_iters": 10**9})], None),
        ([("CosineAnnealingLR", {"T_max": 12})], None),
        ([WARM_UP, ("CosineAnnealingLR", {"T_max": 8, "eta_min": 1e-5})], [4]),
        ([WARM_UP, ("LinearLR", {"start_factor": 1.0, "end_factor": 0.2, "total_iters": 5})], [4]),
    ],
)
def test_a_schedule_gives_the_rates_of_torchs_own(phases, milestones):
    policy = load(scheduled(phases, milestones)).policy
    optimizer = torch.optim.SGD([torch.ones(1)], lr=2e-4)
    parts = [getattr(torch.optim.lr_scheduler, name)(optimizer, **kwargs) for name, kwargs in phases]
    scheduler = parts[0] if milestones is None else torch.optim.lr_scheduler.SequentialLR(optimizer, parts, milestones)
    for step in range(1, 14):
        assert learning_rate(step, 13, policy) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-12)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("phases", "milestones"),
    [
        ([WARM_UP, FLAT], [2]),
        ([WARM_UP, FLAT], []),
        ([FLAT, WARM_UP], [4]),
        ([("StepLR", {})], None),
        ([("ConstantLR", {})], None),
    ],
)
def test_a_schedule_that_ours_cannot_follow_is_refused(phases, milestones):
    keys = scheduled(phases, milestones)
    assert refusals(keys).keys() == {"policy.scheduler"}
    assert (
        load(keys, "policy.scheduler=null", "policy.scheduler.lr_warmup_iters=3").policy.scheduler.lr_warmup_iters == 3
    )


def test_gyms_block_becomes_its_overrides_and_its_server_settings_the_gateways(caplog):
    used = {"sums": {"resources_servers": {"sums": {"digits": 2}}}, "port_range_low": 5000}
    used["policy_model"] = {"responses_api_models": {"vllm_model": {"uses_reasoning_parser": False}}}
    block = {**used, "is_trajectory_collection": False, "other": {"resources_servers": {"other": {"workers": 1}}}}
    keys = GYM | {"env.nemo_gym": block, f"{V}.http_server_serving_chat_kwargs.tool_parser": "qwen3_coder"}
    config = load(keys, *ON_CPU, "env.nemo_gym.overrides.max_steps=3")
    generation = config.policy.generation
    assert config.env.nemo_gym.overrides == used | {"max_steps": 3} and "env.nemo_gym.other: is left out" in caplog.text
    assert (generation.tool_parser, generation.parse_reasoning, config.grpo.max_val_samples) == (
        "qwen3_xml",
        False,
        None,
    )
    assert config.grpo.max_rollout_turns > 1000 and load(keys, "grpo.max_rollout_turns=3").grpo.max_rollout_turns == 3


def test_their_prompt_file_is_found_here_or_above_the_recipe_or_else_replaced_aloud(caplog):
    def prompt():
        config = load({"data.default.prompt_file": "examples/prompts/cot.txt"})
        return Path(config.data.default.prompt_file).read_text().format("Q?")

    assert "Q?" in prompt() and "\\boxed{}" in prompt() and "in other words" in caplog.text
    for folder in ("checkout", "."):
        caplog.clear()
        Path(folder, "examples/prompts").mkdir(parents=True)
        Path(folder, "examples/prompts/cot.txt").write_text(f"{folder} {{}}")
        assert prompt() == f"{folder} Q?" and "in other words" not in caplog.text


def pairs(prompts):
    return [(prompt.params["input"][0]["content"], prompt.data.get("answer")) for prompt in prompts or ()]


def test_named_datasets_are_read_from_stand_ins_for_the_hub(monkeypatch, tmp_path):
    files = {
        "nvidia/OpenMathInstruct-2/data/train_1M-00000-of-00001.parquet": [{"problem": "o", "expected_answer": "1"}]
        * 4,
        "nvidia/OpenMathInstruct-2/data/train-00000-of-00001.parquet": [{"problem": "another split"}],
        "HuggingFaceH4/aime_2024/data/train-00000-of-00001.parquet": [{"problem": "a", "answer": "2", "solution": "x"}],
        "BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet": [
            {"prompt": [{"role": "user", "content": "d"}], "reward_model": {"ground_truth": "3"}}
        ],
        "me/sums/data/test-00000-of-00001.parquet": [{"input": "s", "output": "4"}],
    }
    for name, rows in files.items():
        Path("hub", name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), Path("hub", name))
    monkeypatch.setattr(sources.HubFiles, "folder", lambda files: tmp_path / "hub" / files.repo)
    own = {"dataset_name": "ResponseDataset", "data_path": "me/sums", "split": "test"}
    keys = {
        "data.train": [{"dataset_name": "OpenMathInstruct-2"}, own],
        "data.validation": {"dataset_name": "AIME2024", "repeat": 2},
    }
    train, validation = load_prompts(load(keys).data)
    assert (pairs(train), pairs(validation)) == ([("o", "1")] * 3 + [("s", "4")], [("o", "1"), ("a", "2"), ("a", "2")])
    # This one inherits a share to hold out, which NeMo-RL's class for it never reads.
    train, validation = load_prompts(load({"data.train.dataset_name": "DAPOMath17K"}).data)
    assert (pairs(train), validation) == ([("d", "3")], None)


@pytest.mark.parametrize(("column", "more"), [("problem", []), ("prompt", []), ("q", ["data.default.input_key=q"])])
def test_files_on_the_command_line_replace_a_named_dataset_and_its_split(column, more):
    Path("a.jsonl").write_text(json.dumps({column: "p", "answer": "1"}))
    config = load({}, "data.train.data_path=a.jsonl", "data.validation.data_path=a.jsonl", *more)
    assert list(map(pairs, load_prompts(config.data))) == [[("p", "1")]] * 2


SEVERAL = {"data.train": [{"dataset_name": "DeepScaler"}, {"dataset_name": "GSM8K", "repeat": 2}]}


@pytest.mark.parametrize("keys", [MEGATRON, GYM, SEVERAL | {"data.default.prompt_file": "examples/prompts/cot.txt"}])
def test_the_converted_recipe_gives_the_same_config(keys):
    text = convert(write(keys), ["grpo.seed=3"])
    Path("ours.yaml").write_text(text)
    assert load_recipe("ours.yaml") == load(keys, "grpo.seed=3") and "dtensor_cfg" not in text
