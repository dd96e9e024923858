"""TRL's GRPO on a workload, as `run.py` starts it. Usage: trl_peer.py MODEL DATA WORKLOAD STEPS RESULT KEY=VALUE ..."""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from datasets import Dataset
from transformers import AutoConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload, noise

MAX_TOKENS_WITHOUT_RECOMPUTING = 1024  # of a reply


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [noise(messages[-1]["content"]) for messages in completions]


class StepClock(TrainerCallback):
    """Notes when training begins, and when each step ends."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.time())

    on_train_begin = on_step_end


def tuning(model: str, workload: Workload, gpu: bool) -> dict[str, Any]:
    """TRL always computes its head in chunks, so a large vocabulary needs nothing here."""
    has_experts = hasattr(AutoConfig.from_pretrained(model), "num_experts_per_tok")
    return {
        # A micro-batch is a number of replies. Only two of the longest would fit, and most are far shorter.
        "gradient_checkpointing": workload.max_new_tokens > MAX_TOKENS_WITHOUT_RECOMPUTING,
        # Autocast leaves the experts' grouped product in float32.
        "tf32": True if gpu and has_experts else None,
        "vllm_gpu_memory_utilization": 0.15,
    }


def main(model: str, data: str, workload_name: str, steps: str, result: str, *overrides: str) -> None:
    workload = WORKLOADS[workload_name]
    gpu = torch.cuda.is_available()
    pairs = (override.split("=", 1) for override in overrides)
    tuned = tuning(model, workload, gpu) | {key: json.loads(value) for key, value in pairs}
    settings = GRPOConfig(
        **tuned,
        output_dir=os.path.dirname(result),
        num_generations=GROUP_SIZE,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // tuned["per_device_train_batch_size"],
        max_completion_length=workload.max_new_tokens,
        max_steps=int(steps),
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        router_aux_loss_coef=0.0,  # The other sides have no such term.
        bf16=gpu,
        use_cpu=not gpu,
        use_vllm=gpu,
        vllm_mode="colocate",
        vllm_max_model_length=workload.context,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    clock = StepClock()
    trainer = GRPOTrainer(model, reward, settings, rows, callbacks=[clock])
    # TRL's engine lives in this process. What is allocated before training, but for the weights, is the engine's.
    weight_bytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    engine_bytes = torch.cuda.memory_allocated() - weight_bytes if gpu else 0
    trainer.train()
    peak_bytes = torch.cuda.max_memory_allocated() - engine_bytes if gpu else 0
    lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "reward" in entry]
    measurement = {
        "steps_s": [end - start for start, end in pairwise(clock.marks)],
        "tokens": [length * workload.prompts * GROUP_SIZE for length in lengths],
        "figures": {"start_s": clock.marks[0] - psutil.Process().create_time(), "peak_gib": peak_bytes / 2**30},
    }
    Path(result).write_text(json.dumps(measurement))


if __name__ == "__main__":
    main(*sys.argv[1:])
