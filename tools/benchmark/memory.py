"""Trains a random model of a real shape for three untuned steps on one GPU, and prints the plan beside the peaks."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil
from ray._private.thirdparty import pynvml
from shapes import SHAPES, random_model
from workloads import GROUP_SIZE, LEARNING_RATE, SMALL, WORKLOADS

from nemo_rl.config.compose import load_config
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import survey
from nemo_rl.placement.plan import Plan, make_plan

HERE = Path(__file__).resolve().parent
STEPS = 3


@dataclass
class Peaks:
    """The most that was in use, in bytes."""

    gpu: int = 0
    host: int = 0
    gpu_by_process: Counter[str] = field(default_factory=Counter)
    host_by_process: Counter[str] = field(default_factory=Counter)
    gpu_by_second: Counter[int] = field(default_factory=Counter)


def watch(process: subprocess.Popen[bytes]) -> Peaks:
    """Sample the GPU 50 times a second, and the host once, until `process` ends."""
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = pynvml.nvmlDeviceGetMemoryInfo(gpu).used  # what the driver itself reserves
    available = psutil.virtual_memory().available
    peaks = Peaks()
    started = time.monotonic()
    while process.poll() is None:
        second = int(time.monotonic() - started)
        if second not in peaks.gpu_by_second:
            peaks.host = max(peaks.host, available - psutil.virtual_memory().available)
            peaks.host_by_process |= _resident_bytes(process.pid)
        used = pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle
        peaks.gpu = max(peaks.gpu, used)
        peaks.gpu_by_second[second] = max(peaks.gpu_by_second[second], used)
        with suppress(pynvml.NVMLError):  # Some containers may not ask.
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            peaks.gpu_by_process |= Counter({str(each.pid): each.usedGpuMemory or 0 for each in running})
        time.sleep(0.02)
    return peaks


def _resident_bytes(pid: int) -> Counter[str]:
    found: Counter[str] = Counter()
    with suppress(psutil.Error):  # One has just ended.
        for each in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            found[f"{each.pid} {each.name()}"] = each.memory_info().rss
    return found


def report(plan: Plan, peaks: Peaks, logs: Path) -> None:
    assert plan.choice
    memory = plan.choice.memory
    policy = plan.choice.config.policy
    print(
        f"plan: {memory.sharing.name}, activation_checkpointing={policy.recomputes}, "
        f"optimizer_cpu_offload={policy.optimizer_cpu_offload}, {len(plan.replicas)} replicas, "
        f"micro-batches of {plan.micro_batch_tokens}, budget {memory.budget}, host budget {plan.choice.host_budget}"
    )
    print("plan, trainer:", asdict(memory.trainer))
    print("plan, engine:", asdict(memory.engine), "cache", plan.replicas[0][0].kv_bytes)
    print("plan, GiB:", _in_gib({"trainer": plan.trainer_bytes, "engines": plan.engine_bytes}))
    print("GPU by process:", _in_gib(peaks.gpu_by_process))
    print("GPU by second:", " ".join(f"{used / GIB:.1f}" for used in peaks.gpu_by_second.values()))
    print("host by process:", _in_gib(dict(peaks.host_by_process.most_common(8))))
    for file in sorted(logs.rglob("engine*.log")):
        lines = [line[-150:] for line in file.read_text(errors="replace").splitlines() if " GiB" in line]
        print(file.name, *lines[:5], sep="\n  ")
    metrics = logs / "metrics.jsonl"
    wanted = ("peak_memory", "prob_error", "grad_norm", "valid_toks", "micro", "timing/train/")
    for step in map(json.loads, metrics.read_text().splitlines() if metrics.exists() else []):
        print({name.rpartition("/")[2]: step[name] for name in step if any(part in name for part in wanted)})
    for name, planned, peak in (("GPU", plan.peak_bytes, peaks.gpu), ("host", plan.choice.host_bytes, peaks.host)):
        print(f"{name}: plan {planned / GIB:.2f} GiB, peak {peak / GIB:.2f} GiB, ratio {planned / max(peak, 1):.3f}")


def _in_gib(sizes: dict[str, int]) -> dict[str, float]:
    return {name: round(size / GIB, 2) for name, size in sizes.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--workload", choices=WORKLOADS, default="short")
    parser.add_argument("--model", default=SMALL, help="where the 135M model is, for its tokenizer")
    parser.add_argument("--folder", type=Path, help="keeps the logs, and the random model for next time")
    return parser.parse_intermixed_args()


def main() -> None:
    from nemo_rl.models.files import read_shape  # Late, since the helper process imports this file.

    arguments = parse_arguments()
    folder = (arguments.folder or Path(tempfile.mkdtemp())).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as helper:
        node = helper.submit(survey, gpus=1).result()
    model = random_model(arguments.shape, arguments.model, folder)

    workload = WORKLOADS[arguments.workload]
    logs = Path(tempfile.mkdtemp(prefix=f"{arguments.shape}-", dir=folder))
    data = logs.with_suffix(logs.suffix + ".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in workload.rows(arguments.gsm8k, workload.prompts * STEPS)))
    settings = {
        "policy.model_name": model,
        "policy.backend": "megatron",
        "policy.generation.backend": "vllm",
        "policy.max_total_sequence_length": workload.context,
        "policy.generation.max_new_tokens": workload.max_new_tokens,
        "grpo.num_prompts_per_step": workload.prompts,
        "grpo.num_generations_per_prompt": GROUP_SIZE,
        "grpo.max_num_steps": STEPS,
        "data.train.data_path": data,
        "env.reward": f"{HERE / 'workloads.py'}:noise",
        "policy.optimizer.kwargs.lr": LEARNING_RATE,
        "cluster.gpus_per_node": 1,
        "checkpointing.enabled": False,
        "logger.log_dir": logs,
    }
    overrides = [*(f"{key}={value}" for key, value in settings.items()), *arguments.overrides]
    config = load_config("grpo", overrides)
    plan = make_plan(config, read_shape(config.policy), [node])
    command = [sys.executable, str(HERE.parents[1] / "examples/run_grpo.py"), "--config", "grpo", *overrides]
    with subprocess.Popen(command) as process:
        peaks = watch(process)
    report(plan, peaks, logs)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
