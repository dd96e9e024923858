"""The `agent` recipe on Megatron and vLLM, with generation beside training."""

import pytest

import nemo_rl
from tests.gpu.conftest import MODEL


@pytest.mark.slow
def test_the_agent_recipe_learns_in_async(tmp_path):
    overrides = [
        f"policy.model_name={MODEL}",
        "policy.backend=megatron",
        "policy.generation.backend=vllm",
        "grpo.max_num_steps=32",
        "cluster.gpu_memory_gib=20",
        "grpo.async_grpo.enabled=true",
        "grpo.async_grpo.in_flight_weight_updates=true",
        "loss_fn.use_importance_sampling_correction=true",
        "checkpointing.enabled=false",
        f"logger.log_dir={tmp_path}",
    ]
    metrics = nemo_rl.train("agent", overrides).metrics
    print([step["validation/accuracy"] for step in (metrics[0], metrics[-1])])
    assert metrics[-1]["validation/accuracy"] - metrics[0]["validation/accuracy"] >= 0.3
