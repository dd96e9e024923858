"""TRL's GRPO on a workload, as `run.py` starts it. Usage: trl_peer.py MODEL DATA WORKLOAD MICRO_BATCH STEPS RESULT"""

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
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, WORKLOADS, noise


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [noise(messages[-1]["content"]) for messages in completions]


def main(model: str, data: str, name: str, micro_batch: str, steps: str, result: str) -> None:
    workload, gpu, marks = WORKLOADS[name], torch.cuda.is_available(), []

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            marks.append(time.time())

        on_train_begin = on_step_end

    settings = GRPOConfig(
        output_dir=os.path.dirname(result),
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // int(micro_batch),
        max_completion_length=workload.max_new_tokens,
        max_steps=int(steps),
        learning_rate=1e-6,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=gpu,
        use_cpu=not gpu,
        use_vllm=gpu,
        vllm_mode="colocate",
        vllm_max_model_length=workload.context,
        vllm_gpu_memory_utilization=0.15,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = GRPOTrainer(model, reward, settings, rows, callbacks=[Stopwatch()])
    before = torch.cuda.memory_allocated() if gpu else 0
    trainer.train()
    lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history if "reward" in entry]
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    report = {
        "start_s": marks[0] - psutil.Process().create_time(),
        "steps_s": [end - start for start, end in pairwise(marks)],
        "tokens": [length * workload.prompts * GROUP_SIZE for length in lengths],
        # Its engine lives in the same process; what was allocated before training, but for the weights, is that.
        "peak_gib": (torch.cuda.max_memory_allocated() - before + weights) / 2**30 if gpu else 0.0,
    }
    Path(result).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
