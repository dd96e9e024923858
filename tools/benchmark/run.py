"""Times whole GRPO steps of this trainer and of TRL, one after the other, on this machine."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from workloads import GROUP_SIZE, SMALL, WARM_UP_STEPS, WORKLOADS, Workload, random_model

HERE = Path(__file__).resolve().parent
# TRL's quickest micro-batch on an H100, or on two cores.
TRL_MICRO_BATCH = {("135m", "short"): 64, ("135m", "long"): 16, ("1.5b", "short"): 16, ("1.5b", "long"): 4}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="for this trainer")
    parser.add_argument("--shape", choices=["135m", "1.5b"], default="135m")
    parser.add_argument("--model", default=SMALL, help="where the 135M model is")
    parser.add_argument("--steps", type=int, default=7, help=f"the first {WARM_UP_STEPS} are not counted")
    parser.add_argument("--prompts", type=int, help="prompts in a step, for this trainer")
    parser.add_argument("--lag", type=int, default=0, help="run this trainer async, with in-flight weight updates")
    parser.add_argument("--gym", action="store_true", help="roll out through NeMo Gym")
    parser.add_argument("--only", choices=["ours", "trl"])
    parser.add_argument("--trl-micro-batch", type=int)
    parser.add_argument("--folder", type=Path, help="keeps the logs, and the 1.5B shape for next time")
    arguments = parser.parse_intermixed_args()
    if arguments.prompts and arguments.only != "ours":
        parser.error("--prompts needs --only ours")
    return arguments


def ours(arguments: argparse.Namespace, workload: Workload, model: str, data: Path) -> dict[str, Any]:
    settings = {
        "policy.model_name": model,
        "data.train.data_path": data,
        "data.shuffle": False,
        "grpo.num_prompts_per_step": workload.prompts,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_num_steps": arguments.steps + 2 * arguments.lag,
        "policy.max_total_sequence_length": workload.context,
        "policy.generation.max_new_tokens": workload.max_new_tokens,
        "checkpointing.enabled": False,
        "logger.log_dir": data.parent,
    }
    if arguments.workload != "cpu":
        settings |= {"policy.backend": "megatron", "policy.generation.backend": "vllm"}
    if arguments.lag:
        options = {"enabled": True, "max_trajectory_age_steps": arguments.lag, "in_flight_weight_updates": True}
        settings |= {f"grpo.async_grpo.{key}": value for key, value in options.items()}
        settings["loss_fn.use_importance_sampling_correction"] = True
    if arguments.gym:
        settings |= {"env": "nemo_gym", "env.nemo_gym.root": HERE, "env.nemo_gym.config_paths": "[noise.yaml]"}
        settings["env.nemo_gym.num_copies"] = max(psutil.cpu_count() // 2, 1)
    else:
        settings["env.reward"] = f"{HERE / 'workloads.py'}:noise"
    command = [sys.executable, str(HERE.parents[1] / "examples/run_grpo.py"), "--config", "grpo"]
    command += [f"{key}={value}" for key, value in settings.items()] + arguments.overrides

    # A step is timed from outside, between the lines that report it, so that nothing can hide between steps.
    marks, memory = [time.time()], 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith(("Ready after", "step ")):
                marks.append(time.time())
                memory = max(memory, psutil.Process(process.pid).memory_info().rss)
    if process.returncode:
        sys.exit(process.returncode)
    metrics = [json.loads(line) for line in (data.parent / "metrics.jsonl").read_text().splitlines()]
    # Both ends would flatter an async run: the first steps are generated while the trainer warms up, and the last
    # have nothing left to generate.
    steady = slice(arguments.lag, arguments.lag + arguments.steps)
    metrics = metrics[steady]
    phases = ("generation", "policy_training", "weight_sync")
    return {
        "start_s": marks[1] - marks[0],
        "steps_s": [end - start for start, end in pairwise(marks[1:])][steady],
        "tokens": [step["train/global_valid_toks"] for step in metrics],
        "peak_gib": max(step["train/peak_memory_gib"] for step in metrics),
        "driver_gib": memory / 2**30,
        "logprob_error": metrics[-1]["train/token_mult_prob_error"],
        **{f"{name}_s": fmean(step[f"timing/train/{name}"] for step in metrics[WARM_UP_STEPS:]) for name in phases},
    }


def trl(arguments: argparse.Namespace, model: str, data: Path) -> dict[str, Any]:
    micro_batch = arguments.trl_micro_batch or TRL_MICRO_BATCH.get((arguments.shape, arguments.workload), 8)
    result = data.with_name("trl.json")
    command = [
        sys.executable,
        HERE / "trl_peer.py",
        model,
        data,
        arguments.workload,
        micro_batch,
        arguments.steps,
        result,
    ]
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
    return json.loads(result.read_text())


def show(name: str, report: dict[str, Any]) -> float:
    steps, tokens = report.pop("steps_s"), report.pop("tokens")
    step = fmean(steps[WARM_UP_STEPS:])
    figures = {"step_s": step, "sampled_tokens_per_s": fmean(tokens[WARM_UP_STEPS:]) / step, **report}
    print(
        f"{name}:", *(f"{key}={value:.5g}" for key, value in figures.items()), f"steps={[round(s, 2) for s in steps]}"
    )
    return step


def main() -> None:
    arguments = parse_arguments()
    folder = (arguments.folder or Path(tempfile.mkdtemp())).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    workload = WORKLOADS[arguments.workload]
    workload = replace(workload, prompts=arguments.prompts or workload.prompts)
    model = arguments.model if arguments.shape == "135m" else random_model("1.5b", arguments.model, folder)
    data = Path(tempfile.mkdtemp(prefix=f"{arguments.shape}-{arguments.workload}-", dir=folder)) / "data.jsonl"
    rows = workload.rows(arguments.gsm8k, workload.prompts * (arguments.steps + 2 * arguments.lag))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    seconds = {}
    if arguments.only != "trl":
        seconds["ours"] = show("ours", ours(arguments, workload, model, data))
    if arguments.only != "ours":
        seconds["trl"] = show("trl", trl(arguments, model, data))
    if len(seconds) == 2:
        print(f"ratio: {seconds['trl'] / seconds['ours']:.2f}")


if __name__ == "__main__":
    main()
