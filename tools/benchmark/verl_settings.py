"""How verl is told to do a workload, and how it is tuned for one GPU of 80 GB."""

import json
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, LEARNING_RATE, Workload, noise

GIB = 2**30
# With 1.5 billion parameters a token takes about 2.7 MB, and vLLM stays on the GPU. So 16,384 would not fit.
MICRO_BATCH_TOKENS = 12288


def reward(solution_str: str, **_: Any) -> float:
    return noise(solution_str)


def write_rows(data: Path, target: Path) -> None:
    """Copy the prompts, with the two columns without which verl calls no reward."""
    columns = {"data_source": "noise", "reward_model": {"ground_truth": ""}}
    target.write_text("".join(json.dumps(json.loads(line) | columns) + "\n" for line in data.read_text().splitlines()))


def overrides(model: Path, rows: Path, workload: Workload, steps: int) -> list[str]:
    """Return the arguments of `verl.trainer.main_ppo`. A `+` marks a key that verl's own YAML lacks."""
    has_experts = "num_experts_per_tok" in json.loads((model / "config.json").read_text())
    settings = _work(model, rows, workload, steps) | _training(has_experts) | _generation(workload, has_experts)
    return [f"{key}={value}" for key, value in settings.items()]


def _work(model: Path, rows: Path, workload: Workload, steps: int) -> dict[str, object]:
    """verl's defaults do the rest: temperature 1, bfloat16 over float32 weights, no KL term, entropy or checkpoint."""
    return {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": f"'{rows}'",
        "data.val_files": f"'{rows}'",  # It is loaded, though never used.
        "data.shuffle": False,
        "data.train_batch_size": workload.prompts,
        "data.max_prompt_length": workload.context - workload.max_new_tokens,
        "data.max_response_length": workload.max_new_tokens,
        "actor_rollout_ref.model.path": f"'{model}'",
        "actor_rollout_ref.model.external_lib": "verl_plugin",
        "actor_rollout_ref.actor.ppo_mini_batch_size": workload.prompts,
        "actor_rollout_ref.actor.optim.lr": LEARNING_RATE,
        "actor_rollout_ref.rollout.name": "vllm",
        "actor_rollout_ref.rollout.n": GROUP_SIZE,
        "actor_rollout_ref.rollout.max_model_len": workload.context,
        "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
        "reward.custom_reward_function.path": "pkg://verl_settings",
        "reward.custom_reward_function.name": "reward",
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": steps,
        "trainer.val_before_train": False,
        "trainer.resume_mode": "disable",
        "trainer.logger": "[console,file]",
    }


def _training(has_experts: bool) -> dict[str, object]:
    return {
        # The sampler's logprobs serve as the old ones, which saves a forward pass.
        "algorithm.rollout_correction.bypass_mode": True,
        "+actor_rollout_ref.model.override_config.attn_implementation": "packed",
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,
        # For experts, Liger would first try about 200 kernels. transformers has torch's grouped product.
        "actor_rollout_ref.model.use_liger": not has_experts,
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": MICRO_BATCH_TOKENS,
        "actor_rollout_ref.actor.strategy": "fsdp2",
        "actor_rollout_ref.actor.fsdp_config.reshard_after_forward": False,
        # It saves two copies in each micro-batch, but the last needs room for a second gradient, which `moe` lacks.
        "actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation": not has_experts,
        "actor_rollout_ref.actor.optim.override_optimizer_config": "{fused:true}",
    }


def _generation(workload: Workload, has_experts: bool) -> dict[str, object]:
    return {
        "actor_rollout_ref.rollout.max_num_seqs": workload.prompts * GROUP_SIZE,
        "actor_rollout_ref.rollout.max_num_batched_tokens": 16384,
        # vLLM never sleeps, so it gets a cache that holds a whole step of any workload, and little more.
        "actor_rollout_ref.rollout.free_cache_engine": False,
        "actor_rollout_ref.rollout.gpu_memory_utilization": 0.12,  # only what must be free when it starts
        "+actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_memory_bytes": (2 if has_experts else 7) * GIB,
        "+actor_rollout_ref.rollout.engine_kwargs.vllm.moe_backend": "triton",  # as in this trainer
        "actor_rollout_ref.rollout.agent.default_agent_loop": "ids_only",
        "trainer.v1.sampler.custom_sampler.path": "pkg://verl_plugin",
        "trainer.v1.sampler.custom_sampler.name": "QuickReplayBuffer",
    }
