"""Times whole GRPO steps of this trainer and of its peers, TRL and verl, one after the other, on this machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from shapes import SHAPES, random_model
from workloads import GROUP_SIZE, LEARNING_RATE, SMALL, WARM_UP_STEPS, WORKLOADS, Workload

HERE = Path(__file__).resolve().parent
SIDES = ("ours", "trl", "verl")
TRL_MICRO_BATCH = {  # by shape and workload
    # The quickest on an H100.
    ("135m", "short"): 64,
    ("135m", "long"): 16,
    ("1.5b", "short"): 16,
    ("1.5b", "long"): 4,
    # Not tuned. These are what its memory should allow.
    ("reasoner", "short"): 16,
    ("reasoner", "long"): 4,
    ("reasoner", "reasoning"): 8,
    ("moe", "short"): 16,
}
TRL_MICRO_BATCH_OTHERWISE = 8
PHASES = ("generation", "policy_training", "weight_sync")


@dataclass(frozen=True)
class Measurement:
    """What one trainer did. The lists have an entry for each step, the warm-up included."""

    steps_s: list[float]
    tokens: list[float]
    figures: dict[str, float]

    @property
    def step_s(self) -> float:
        return fmean(self.steps_s[WARM_UP_STEPS:])

    @property
    def step_tokens(self) -> float:
        return fmean(self.tokens[WARM_UP_STEPS:])

    @property
    def tokens_per_s(self) -> float:
        return self.step_tokens / self.step_s

    def __str__(self) -> str:
        figures = {"step_s": self.step_s, "sampled_tokens": self.step_tokens, "sampled_tokens_per_s": self.tokens_per_s}
        figures |= self.figures
        text = " ".join(f"{name}={value:.6g}" for name, value in figures.items())
        return f"{text} steps={[round(seconds, 2) for seconds in self.steps_s]}"


def parse_sides(text: str) -> list[str]:
    sides = text.split(",")
    if not set(sides) <= set(SIDES):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SIDES)}, with commas between them")
    return list(dict.fromkeys(sides))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", help="for this trainer")
    parser.add_argument("--shape", choices=["135m", *SHAPES], default="135m")
    parser.add_argument("--model", default=SMALL, help="where the 135M model is")
    parser.add_argument("--steps", type=int, default=7, help=f"the first {WARM_UP_STEPS} are not counted")
    parser.add_argument("--prompts", type=int, help="prompts in a step, for this trainer")
    parser.add_argument("--lag", type=int, default=0, help="run this trainer async, with in-flight weight updates")
    parser.add_argument("--gym", action="store_true", help="roll out through NeMo Gym")
    parser.add_argument("--only", type=parse_sides, default="ours,trl", help=f"some of {','.join(SIDES)}, in order")
    parser.add_argument("--checkout", type=Path, default=HERE.parents[1], help="time another version of this trainer")
    parser.add_argument("--trl-micro-batch", type=int)
    for peer, what in (("trl", "a field of its GRPOConfig, as JSON"), ("verl", "one of its Hydra overrides")):
        parser.add_argument(f"--{peer}", action="append", default=[], metavar="KEY=VALUE", help=f"{what}; repeatable")
    parser.add_argument("--folder", type=Path, help="keeps the logs, and the random model for next time")
    arguments = parser.parse_intermixed_args()
    arguments.checkout = arguments.checkout.resolve()
    if Path(arguments.model).exists():
        arguments.model = str(Path(arguments.model).resolve())
    if (arguments.prompts or arguments.workload == "agent") and arguments.only != ["ours"]:
        parser.error("--prompts and the agent workload need --only ours")
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than the {WARM_UP_STEPS} that warm up")
    return arguments


def total_steps(arguments: argparse.Namespace) -> int:
    """An async run has further steps at both ends, which are not measured because they would flatter it.

    The first are generated while the trainer warms up, and the last have nothing left to generate.
    """
    return arguments.steps + 2 * arguments.lag


def our_command(arguments: argparse.Namespace, workload: Workload, model: str, data: Path) -> list[str]:
    settings: dict[str, Any] = {
        "policy.model_name": model,
        "data.train.data_path": data,
        "data.shuffle": False,
        "grpo.num_prompts_per_step": workload.prompts,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_num_steps": total_steps(arguments),
        "policy.max_total_sequence_length": workload.context,
        "policy.generation.max_new_tokens": workload.max_new_tokens,
        "policy.optimizer.kwargs.lr": LEARNING_RATE,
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
    elif arguments.workload == "agent":
        settings["env.agent"] = f"{HERE / 'agent.py'}:play"
    else:
        settings["env.reward"] = f"{HERE / 'workloads.py'}:noise"
    script = arguments.checkout / "examples/run_grpo.py"
    overrides = [f"{key}={value}" for key, value in settings.items()]
    return [sys.executable, str(script), "--config", "grpo", *overrides, *arguments.overrides]


def measure_ours(arguments: argparse.Namespace, workload: Workload, model: str, data: Path) -> Measurement:
    """Times each step from outside, between the lines that report steps, so that nothing can hide between them."""
    command = our_command(arguments, workload, model, data)
    started = time.time()
    marks = []
    driver_bytes = 0
    env = {**os.environ, "PYTHONPATH": str(arguments.checkout)}
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, cwd=arguments.checkout, **output) as process:  # Workers import from there.
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith(("Ready after", "step ")):
                marks.append(time.time())
                driver_bytes = max(driver_bytes, psutil.Process(process.pid).memory_info().rss)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)

    measured = slice(arguments.lag, arguments.lag + arguments.steps)
    steps_s = [end - start for start, end in pairwise(marks)][measured]
    metrics = [json.loads(line) for line in (data.parent / "metrics.jsonl").read_text().splitlines()][measured]
    figures = {
        "start_s": marks[0] - started,
        "peak_gib": max(step["train/peak_memory_gib"] for step in metrics),
        "driver_gib": driver_bytes / 2**30,
        "logprob_error": metrics[-1]["train/token_mult_prob_error"],
    }
    for phase in PHASES:
        figures[f"{phase}_s"] = fmean(step[f"timing/train/{phase}"] for step in metrics[WARM_UP_STEPS:])
    return Measurement(steps_s, [step["train/global_valid_toks"] for step in metrics], figures)


def measure_peer(peer: str, arguments: argparse.Namespace, model: str, data: Path) -> Measurement:
    if peer == "trl":
        quickest = TRL_MICRO_BATCH.get((arguments.shape, arguments.workload), TRL_MICRO_BATCH_OTHERWISE)
        settings = [f"per_device_train_batch_size={arguments.trl_micro_batch or quickest}", *arguments.trl]
    else:
        settings = arguments.verl
    result = data.with_name(f"{peer}.json")
    command = [sys.executable, HERE / f"{peer}_peer.py", model, data, arguments.workload, str(arguments.steps), result]
    # verl's Ray is started by this version of the trainer, which need not be installed.
    python_path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    subprocess.run([*command, *settings], env={**os.environ, "PYTHONPATH": python_path}, stdout=sys.stderr, check=True)
    return Measurement(**json.loads(result.read_text()))


def comparison(peer: Measurement, ours: Measurement) -> str:
    """The sides sample different replies, so the second ratio corrects for their lengths."""
    return f"{peer.step_s / ours.step_s:.2f} by step, {ours.tokens_per_s / peer.tokens_per_s:.2f} by sampled token"


def main() -> None:
    arguments = parse_arguments()
    folder = (arguments.folder or Path(tempfile.mkdtemp())).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    workload = WORKLOADS[arguments.workload]
    if arguments.prompts:
        workload = replace(workload, prompts=arguments.prompts)
    model = arguments.model if arguments.shape == "135m" else random_model(arguments.shape, arguments.model, folder)
    data = Path(tempfile.mkdtemp(prefix=f"{arguments.shape}-{arguments.workload}-", dir=folder)) / "data.jsonl"
    rows = workload.rows(arguments.gsm8k, workload.prompts * total_steps(arguments))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    results: dict[str, Measurement] = {}
    for side in arguments.only:
        try:
            if side == "ours":
                results[side] = measure_ours(arguments, workload, model, data)
            else:
                results[side] = measure_peer(side, arguments, model, data)
            print(f"{side}: {results[side]}", flush=True)
        except subprocess.CalledProcessError as error:
            print(f"{side}: failed with exit code {error.returncode}", flush=True)
    for peer in results:
        if peer != "ours" and "ours" in results:
            print(f"ratio of {peer} to ours: {comparison(results[peer], results['ours'])}")
    sys.exit(0 if len(results) == len(arguments.only) else 1)


if __name__ == "__main__":
    main()
