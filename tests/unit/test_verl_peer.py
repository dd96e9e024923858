"""The benchmark's verl peer, as far as a CPU can check it."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from uv import find_uv_bin

from nemo_rl.shipped import ROOT

BENCHMARK = ROOT / "tools/benchmark"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# verl's own entry point, up to where it would connect to Ray. Then what its workers would make of the config.
VALIDATE = """
import json
from verl.trainer import main_ppo
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass

def report(config, task_runner_class):
    sections = config.actor_rollout_ref
    model, actor, rollout = (omega_conf_to_dataclass(sections[name]) for name in ("model", "actor", "rollout"))
    found = {
        "attention": model.hf_config._attn_implementation,
        "updates": actor.ppo_epochs * config.data.train_batch_size / actor.ppo_mini_batch_size,
        "replies": [config.data.train_batch_size, rollout.n, rollout.response_length],
        "sampling": [rollout.temperature, rollout.top_p, rollout.top_k],
        "precision": [actor.engine.model_dtype, actor.engine.dtype, rollout.dtype],
        "extra_work": any([need_critic(config), need_reference_policy(config), actor.entropy_coeff]),
    }
    print(json.dumps(found))

main_ppo.run_ppo = report
main_ppo.main()
"""


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    return importlib.import_module


def varlen_on_a_cpu(query, key, value, query_offsets, key_offsets, longest_query, longest_key, *, scale, window_size):
    """What torch documents for its kernel, which needs a GPU."""
    assert query_offsets.dtype == torch.int32 and torch.equal(query_offsets, key_offsets)
    assert longest_query == longest_key == query_offsets.diff().max()
    assert window_size == (-1, 0)
    sequence = torch.repeat_interleave(query_offsets.diff())
    mask = (sequence[:, None] == sequence).tril()
    by_head = (each.transpose(0, 1) for each in (query, key, value))
    return scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def test_a_packed_row_has_the_logprobs_and_gradients_of_its_sequences_one_by_one(benchmark_module, monkeypatch):
    kernels = benchmark_module("verl_kernels")
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "varlen_attn", varlen_on_a_cpu)
    AttentionInterface.register("packed", kernels.packed_attention)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model("qwen2", vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **shape)
    model = AutoModelForCausalLM.from_config(config).to(DEVICE)

    def with_gradient(logprobs):
        gradients = torch.autograd.grad(logprobs.square().sum(), model.parameters())
        return logprobs, torch.cat([each.flatten() for each in gradients])

    for lengths in ([5, 1, 9], [2, 13]):  # The second row is as long as the first, and must not get its boundaries.
        token_ids, labels = torch.randint(50, (2, sum(lengths)), device=DEVICE)
        positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])
        model.set_attn_implementation("eager")
        logits = torch.cat([model(each[None]).logits[0] for each in token_ids.split(lengths)])
        plain = with_gradient(torch.distributions.Categorical(logits=logits).log_prob(labels))
        model.set_attn_implementation("packed")
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            logits = model(token_ids[None], position_ids=positions[None], use_cache=False).logits[0]
        with torch.compiler.set_stance("force_eager" if DEVICE == "cpu" else "default"):  # to need no C++ compiler
            packed = with_gradient(kernels.label_logprobs(logits, labels))
        for found, wanted in zip(packed, plain, strict=True):
            assert (found - wanted).norm() / wanted.norm() < (1e-5 if DEVICE == "cpu" else 0.05)


@pytest.mark.slow
def test_verl_accepts_the_overrides_and_reads_them_as_the_same_work(benchmark_module, tiny_model, tmp_path):
    pytest.importorskip("vllm")
    packages = tmp_path / "packages"
    install = [find_uv_bin(), "pip", "install", "--no-deps", "--python", sys.executable, "--target", packages]
    subprocess.run([*install, "-r", BENCHMARK / "verl_requirements.txt"], cwd=tmp_path, check=True)
    workload = benchmark_module("workloads").WORKLOADS["long"]
    overrides = benchmark_module("verl_settings").overrides(
        Path(tiny_model), tmp_path / "rows.jsonl", workload, steps=3
    )
    inherited = {**os.environ, "PYTHONPATH": str(packages)}
    env = benchmark_module("verl_peer").environment(inherited, tmp_path / "metrics.jsonl")
    script = tmp_path / "validate.py"
    script.write_text(VALIDATE)

    command = [sys.executable, script, f"--config-path={packages}/verl/trainer/config", *overrides]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "attention": "packed",
        "updates": 1,
        "replies": [32, 8, 128],
        "sampling": [1, 1, -1],
        "precision": ["fp32", "bfloat16", "bfloat16"],
        "extra_work": False,
    }
