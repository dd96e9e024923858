"""Sync against async, when each reward takes a lognormal time: sigma 1, with a median of one training step."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

from shapes import random_model
from workloads import SMALL, noise

import nemo_rl

GROUPS = 16
LAG = 4


def train(model: str, steps: int, lag: int, median_s: float) -> list[dict[str, float]]:
    """Trains with rewards whose median wait is `median_s`, and returns each step's metrics."""

    def reward(text: str, row: dict[str, Any]) -> float:
        time.sleep(median_s * random.Random(text).lognormvariate(0, 1))
        return noise(text)

    folder = Path(tempfile.mkdtemp())
    rows = (json.dumps({"prompt": f"Question {number}"}) + "\n" for number in range(GROUPS * steps))
    (folder / "data.jsonl").write_text("".join(rows))
    asynchronous = {"enabled": lag > 0, "max_trajectory_age_steps": lag, "in_flight_weight_updates": lag > 0}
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


def steps_an_hour(metrics: list[dict[str, float]]) -> float:
    """Every step counts, the first too, when nothing has been generated yet."""
    return 3600 / fmean(line["timing/train/total_step_time"] for line in metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL, help="where the tokenizer is")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    model = random_model("tiny", arguments.model, Path(tempfile.mkdtemp()))
    without_waits = train(model, steps=5, lag=0, median_s=0.0)
    step_s = median(line["timing/train/policy_training"] for line in without_waits)
    in_sync = steps_an_hour(train(model, arguments.steps, lag=0, median_s=step_s))
    in_async = steps_an_hour(train(model, arguments.steps, lag=LAG, median_s=step_s))
    print(f"training step: {step_s:.2f} s; steps an hour: {in_sync:.0f} in sync, {in_async:.0f} at a lag of {LAG}")
    print(f"ratio: {in_async / in_sync:.2f}")


if __name__ == "__main__":
    main()
