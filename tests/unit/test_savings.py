"""What the plan does where memory is short, and what `nemo-rl check` then says."""

import logging

import pytest
from transformers import AutoConfig

from nemo_rl.commands.memory import check_memory
from nemo_rl.config.compose import load_config
from nemo_rl.errors import InputError
from nemo_rl.placement.advice import log_plan
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node, count_cores, host_memory
from nemo_rl.placement.plan import make_plan
from tests.rig.plans import NANO, config_with, described

SHORT = {
    "grpo.num_prompts_per_step": 64,
    "grpo.num_generations_per_prompt": 8,
    "policy.generation.max_new_tokens": 256,
}
QWEN_7B = {
    "num_hidden_layers": 28,
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
QWEN_1_5B = QWEN_7B | {"vocab_size": 49152, "hidden_size": 1536, "intermediate_size": 8960}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return described(tmp_path_factory.mktemp("large"), "qwen2", **QWEN_7B)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return described(tmp_path_factory.mktemp("small"), "qwen2", **QWEN_1_5B)


def plan(model, settings=None, gpus=1, host_gib=128, **more):
    cards = tuple(Gpu(str(index), int(78.6 * GIB), int(79.2 * GIB)) for index in range(gpus))
    return make_plan(config_with(SHORT | (settings or {})), model, [Node(16, cards, memory=host_gib * GIB)], **more)


MOE = {"num_hidden_layers": 4, "vocab_size": 49152, "hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128}
MOE |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("family", "shape", "replicas", "tokens", "cache", "gpu_gib", "host_gib"),
    [
        ("qwen2", QWEN_1_5B, 1, 16527, 5637144576, 66.75, 5.65),
        ("qwen2", QWEN_7B, 1, 4096, 5473079296, 75.62, 92.96),
        ("qwen3_moe", MOE, 2, 10981, 805306368, 71.21, 7.72),
    ],
    ids=["1.5b", "7b", "moe"],
)
def test_the_estimate_is_a_little_above_each_measured_peak(
    tmp_path, family, shape, replicas, tokens, cache, gpu_gib, host_gib
):
    """The runs are those of tools/benchmark/memory.py on an H100, with the sizes that they had."""
    settings = {"policy.generation.num_replicas": replicas, "checkpointing.enabled": False}
    choice = plan(described(tmp_path, family, **shape), settings).choice
    assert 1.03 < choice.memory.peak(tokens, cache) / GIB / gpu_gib < 1.15
    assert host_gib < choice.host_bytes / GIB < host_gib + 12


def savings(made):
    policy = made.ranks[0][0].config.policy
    return policy.recomputes, policy.optimizer_cpu_offload


def test_nothing_is_turned_on_where_all_fits(small, large):
    assert savings(plan(small)) == savings(plan(large, {"tp": 2}, gpus=8, host_gib=1024)) == (False, False)


@pytest.mark.parametrize("backend", ["megatron", "torch"])
def test_7b_fits_one_gpu_and_its_host_and_the_log_says_how(large, backend, caplog):
    settings = {"policy.backend": backend}
    made = plan(large, settings)
    assert savings(made) == (True, True)
    assert made.peak_bytes < 78 * GIB and made.choice.host_bytes < 121 * GIB and made.micro_batch_tokens >= 4000
    assert not made.ranks[0][0].saves_in_background
    with caplog.at_level(logging.INFO):
        log_plan(config_with(SHORT | settings), made)
    assert all(text in caplog.text for text in ("activation_checkpointing", "optimizer_cpu_offload", "snapshot"))
    assert "may not fit" not in caplog.text


def test_a_larger_host_is_used_for_turns_and_snapshots_before_layers_are_recomputed(large):
    made = plan(large, host_gib=512)
    assert made.offload and savings(made) == (False, True) and made.ranks[0][0].saves_in_background
    states, weights = 12 * large.num_parameters, 2 * large.num_parameters
    assert 0 < made.choice.host_bytes - (2 * states + 3 * weights) < 16 * GIB  # vLLM's copy may take twice its size.


def test_what_the_user_turns_off_stays_off_with_a_warning(large, caplog):
    settings = {"policy.optimizer_cpu_offload": False}
    made = plan(large, settings)
    log_plan(config_with(SHORT | settings), made)
    assert savings(made) == (True, False) and "may not fit" in caplog.text


def test_engines_alone_leave_no_room_for_a_trainer(large):
    made = plan(large, {"policy.generation.colocated.offload": True}, trains=False)
    assert savings(made) == (False, False) and made.peak_bytes == made.engine_bytes


@pytest.mark.parametrize("utilization", [None, 0.95])
def test_vllm_finds_its_share_free_beside_an_offloaded_trainer(small, utilization):
    """It refuses to start otherwise. By then, it has its own CUDA context."""
    settings = {"policy.generation.colocated.offload": True, "policy.generation.max_new_tokens": None}
    settings |= {
        "policy.max_total_sequence_length": 8192,
        "policy.generation.vllm_cfg.gpu_memory_utilization": utilization,
    }
    [(spec, _)] = plan(small, settings).replicas
    contexts_and_bucket = 4 * GIB
    assert 60 * GIB < spec.memory_share * 79.2 * GIB < 78.6 * GIB - contexts_and_bucket


def test_a_judge_takes_the_last_gpus_that_generate_and_the_others_make_room(small, large):
    settings = {"judge.model_name": "judge", "judge.num_replicas": 2, "judge.vllm_cfg.tensor_parallel_size": 2}
    alone, judged = plan(small, gpus=8), plan(small, settings, gpus=8, judge=large)
    assert [place.gpus for _, place in judged.judges] == [(6, 7), (4, 5)]
    spec, _ = judged.judges[0]
    assert spec.model is large and not spec.sleeps and spec.config.policy.model_name == "judge"
    least = large.num_parameters + spec.kv_bytes  # half of the weights, at two bytes each
    assert least < judged.peak_bytes - judged.trainer_bytes - judged.engine_bytes < least + 8 * GIB
    assert judged.peak_bytes < 78 * GIB and judged.micro_batch_tokens < alone.micro_batch_tokens
    with pytest.raises(InputError, match=r"judge\.vllm_cfg: tensor_parallel_size is 8"):
        plan(small, settings | {"judge.vllm_cfg.tensor_parallel_size": 8}, gpus=8, judge=large)


def test_a_judge_on_the_cpu_takes_host_memory(small):
    alone, judged = plan(small), plan(small, {"judge.model_name": "judge", "judge.on_cpu": True}, judge=small)
    assert judged.peak_bytes == alone.peak_bytes and judged.judges[0][0].device == "cpu"
    assert judged.choice.host_bytes - alone.choice.host_bytes == 4 * small.num_parameters


@pytest.mark.slow
def test_check_plans_nano_from_its_config_alone_and_its_proposals_fit(tmp_path):
    AutoConfig.for_model("nemotron_h", max_position_embeddings=2**18, **NANO).save_pretrained(tmp_path)

    def check(*overrides):
        findings = check_memory(load_config("nano_v3", [f"policy.model_name={tmp_path}", *overrides]))
        return {each.level for each in findings.values()}, " ".join(each.text for each in findings.values())

    assert check()[0] == check("cluster.num_nodes=2")[0] == {"ok"}
    for fault in ("policy.megatron_cfg.expert_model_parallel_size=1", "policy.megatron_cfg.context_parallel_size=16"):
        levels, text = check("cluster.num_nodes=2", fault)
        proposal = text.partition("The nearest layout that fits: ")[2].split()
        assert levels == {"PROBLEM"} and proposal
        assert check("cluster.num_nodes=2", fault, *proposal)[0] == {"ok"}
    levels, text = check("cluster.num_nodes=1", "cluster.gpus_per_node=4", "cluster.host_memory_gib=128")
    assert levels == {"PROBLEM"} and "No layout fits" in text and "of a host" in text


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}),
        ("0::/", {"memory.max": "4096\n"}),
        ("5:cpu,cpuacct:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "4096\n"}),
    ],
    ids=["slurm", "pod", "version 1"],
)
def test_a_cgroups_limits_count(tmp_path, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in (files | {"cpu.max": "50000 100000\n"}).items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host_memory(tmp_path), count_cores(tmp_path)) == (4096, 1)


@pytest.mark.parametrize(
    ("gib", "settings", "keeps"),
    [
        (139, {}, True),
        (79, {}, False),
        (139, {"policy.generation.top_p": 0.9}, False),
        (139, {"policy.sequence_packing.train_mb_tokens": 8192}, False),
        (139, {"policy.activation_checkpointing": True}, False),
        (139, {"policy.backend": "torch"}, False),
    ],
)
def test_logits_are_kept_only_in_memory_that_nothing_else_wants(small, gib, settings, keeps):
    made = make_plan(config_with(SHORT | settings), small, [Node(16, (Gpu("0", gib * GIB, gib * GIB),))])
    tokens = made.micro_batch_tokens
    assert made.ranks[0][0].kept_targets == tokens * keeps
    beyond = made.peak_bytes - made.choice.memory.peak(tokens, made.replicas[0][0].kv_bytes)
    assert beyond == (tokens * 49152 * 2 + GIB) * keeps
    assert made.peak_bytes <= 0.95 * gib * GIB
