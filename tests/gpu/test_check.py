"""`nemo-rl check` plays its group on one vLLM engine."""

import pytest

from nemo_rl.commands.check import check
from nemo_rl.config.compose import load_config
from nemo_rl.config.secrets import Redactor


@pytest.mark.slow
def test_check_plays_a_group_on_vllm(capsys):
    overrides = [
        "policy.backend=megatron",
        "policy.generation.backend=vllm",
        "policy.generation.vllm_cfg.enforce_eager=true",
        "cluster.gpu_memory_gib=12",
    ]
    config = load_config("agent", overrides)
    code = check(config, Redactor(config))
    output = capsys.readouterr().out
    with capsys.disabled():
        print(output)
    assert code == 0 and f"ok      group: {config.grpo.num_generations_per_prompt} rollouts of row 0" in output
