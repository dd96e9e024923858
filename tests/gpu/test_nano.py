"""Five layers at the widths of Nemotron Nano v3, 3 billion parameters, on Megatron and vLLM."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import torch

from nemo_rl.shipped import ROOT
from tests.rig.launch import Experiment
from tests.rig.models import make_model

WIDTHS = {
    "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"],
    "num_hidden_layers": 5,
    "vocab_size": 49152,
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}
GIB_OF_A_RUN = 68
SETTINGS = {
    "cluster.gpus_per_node": 1,
    "cluster.gpu_memory_gib": GIB_OF_A_RUN,
    "cluster.host_memory_gib": 60,  # Two runs may share the host.
    "checkpointing.enabled": False,
    "grpo.max_num_steps": 5,
    "grpo.num_prompts_per_step": 4,
    "grpo.num_generations_per_prompt": 8,
    "policy.backend": "megatron",
    "policy.max_total_sequence_length": 512,
    "policy.optimizer.kwargs.lr": 1e-5,
    "policy.megatron_cfg.moe_router_bias_update_rate": 1e-3,
    "policy.generation.backend": "vllm",
    "policy.generation.max_new_tokens": 160,
}


def test_vllm_follows_the_trainer_for_five_steps_and_no_worse_with_replay(tmp_path):
    with torch.device("cuda"):
        model = make_model(tmp_path / "start", "nemotron_h", **WIDTHS)
    torch.cuda.empty_cache()
    rows = [{"prompt": f"Row {n}. " * 20} for n in range(20)]

    def errors(replay):
        settings = SETTINGS | {"policy.router_replay.enabled": replay}
        experiment = Experiment(tmp_path / f"replay-{replay}", model, settings, rows)
        with experiment.start(env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "4"}) as driver:
            assert driver.wait(500) == 0
        for name in ("token_mult_prob_error", "router_mismatch", "grad_norm", "peak_memory_gib"):
            print(f"replay={replay}", name, [step.get(f"train/{name}") for step in experiment.metrics])
        assert len(experiment.metrics) == 5 and all(step["train/grad_norm"] > 0 for step in experiment.metrics)
        return [step["train/token_mult_prob_error"] for step in experiment.metrics]

    with ThreadPoolExecutor(torch.cuda.mem_get_info()[1] // (GIB_OF_A_RUN * 2**30)) as runs:
        free, replayed = runs.map(errors, (False, True))
    assert max(free + replayed) < 1.05 and fmean(replayed) <= fmean(free)
