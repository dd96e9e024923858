"""Sync against async, when each reward takes a lognormal time: sigma 1, with a median of one training step."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from workloads import SMALL, noise, random_model

import nemo_rl

GROUPS, LAG = 16, 4


def measure(model: str, steps: int, lag: int, median_s: float) -> list[dict[str, float]]:
    def reward(text: str, row: dict[str, Any]) -> float:
        time.sleep(median_s * random.Random(text).lognormvariate(0, 1))
        return noise(text)

    folder = Path(tempfile.mkdtemp())
    rows = (json.dumps({"prompt": f"Question {number}"}) + "\n" for number in range(GROUPS * steps))
    (folder / "data.jsonl").write_text("".join(rows))
    asynchronous = {"enabled": lag > 0, "max_trajectory_age_steps": lag, "in_flight_weight_updates": True}
    recipe = {
        "data": {"train": {"data_path": folder / "data.jsonl"}},
        "grpo": {"num_prompts_per_step": GROUPS, "num_generations_per_prompt": 4, "async_grpo": asynchronous},
        "loss_fn": {"use_importance_sampling_correction": True},
        "policy": {
            "model_name": model,
            "generation": {"max_new_tokens": 2},
            "tokenizer": {"chat_template": "{{ messages[0].content }}"},
        },
        "env": {"reward_timeout_s": 3600},
        "cluster": {"gpus_per_node": 0},
        "checkpointing": {"enabled": False},
        "logger": {"log_dir": folder},
    }
    return nemo_rl.train(recipe, reward=reward).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL, help="where the tokenizer is")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    model = random_model("tiny", arguments.model, Path(tempfile.mkdtemp()))
    step_s = median(line["timing/train/policy_training"] for line in measure(model, 5, 0, 0.0))
    rates = []
    for lag in (0, LAG):  # Every step counts, the first too, when nothing has been generated yet.
        seconds = [line["timing/train/total_step_time"] for line in measure(model, arguments.steps, lag, step_s)]
        rates.append(3600 * len(seconds) / sum(seconds))
    print(f"training step: {step_s:.2f} s; steps an hour: {rates[0]:.0f} in sync, {rates[1]:.0f} at a lag of {LAG}")
    print(f"ratio: {rates[1] / rates[0]:.2f}")


if __name__ == "__main__":
    main()
