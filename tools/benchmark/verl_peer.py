"""verl's GRPO on a workload, as `run.py` starts it. Usage: verl_peer.py MODEL DATA WORKLOAD STEPS RESULT [OVERRIDE ...]

It needs a GPU, and the packages of verl_requirements.txt.
"""

import asyncio
import json
import math
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import verl_settings
from huggingface_hub import snapshot_download
from workloads import GROUP_SIZE, WARM_UP_STEPS, WORKLOADS

from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.processes.children import Child, Children
from nemo_rl.processes.local_ray import CLIENT_ENV, LocalRay

HERE = Path(__file__).resolve().parent
RAY_CPUS = 32  # verl reserves more than a dozen, and would wait for ever on a machine with fewer.
RAY_STORE_BYTES = 2**31
PHASES = {"generation_s": "gen", "policy_training_s": "update_actor", "weight_sync_s": "update_weights"}
STAY_LOCAL = {
    "HF_HUB_OFFLINE": "1",  # Otherwise `datasets` reports each load, even of a local file.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def environment(inherited: dict[str, str], metrics_file: Path) -> dict[str, str]:
    """Return the environment of verl's driver, and of the Ray that its workers take theirs from."""
    defaults = {
        # This trainer has the same two.
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "VLLM_DISABLE_COMPILE_CACHE": "0",
        # Ray gets a HOME of its own, with which the compiled kernels would be deleted.
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "TRITON_HOME": str(Path.home()),
    }
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), inherited.get("PYTHONPATH")])),
        "VERL_FILE_LOGGER_PATH": str(metrics_file),
        "HF_DATASETS_CACHE": str(metrics_file.with_name("datasets")),
    }
    return defaults | inherited | STAY_LOCAL | CLIENT_ENV | own


async def clock(driver: Child, metrics_file: Path) -> list[float]:
    """Return when training began and when each step ended: verl opens the file at one, and adds a line at the other."""
    marks: list[float] = []
    while True:
        has_ended = not driver.alive
        if metrics_file.exists():
            marks += [time.time()] * (1 + metrics_file.read_bytes().count(b"\n") - len(marks))
        if has_ended:
            return marks
        await asyncio.sleep(0.005)


async def train(overrides: list[str], metrics_file: Path) -> list[float]:
    """Run verl in a private Ray, which asks no cloud for its metadata, and return the marks of the clock."""
    folder = metrics_file.parent
    children = Children(folder, ["VERL_*", "LIGER_*", "TQ_*"], Redactor(Config()))
    env = environment(children.env, metrics_file)
    local_ray = LocalRay("ray", children, env)
    try:
        address = await local_ray.start(RAY_CPUS, gpus=1, store_bytes=RAY_STORE_BYTES)
        # The last override wins, so none can make verl start a Ray of its own.
        command = [
            sys.executable,
            "-m",
            "verl.trainer.main_ppo",
            *overrides,
            f"++ray_kwargs.ray_init.address={address}",
        ]
        driver = await children.start("verl", command, env, cwd=folder, echo=True)
        return await clock(driver, metrics_file)
    finally:
        await children.stop()
        await local_ray.close()


def measurement(marks: list[float], metrics: list[dict[str, float]], episodes: int) -> dict[str, Any]:
    for step in metrics:  # verl pads a batch whose rollouts failed, and goes on. Its means leave out the padding.
        mean_length = step["prompt_length/mean"] + step["response_length/mean"]
        if not math.isclose(mean_length * episodes, step["perf/total_num_tokens"], rel_tol=1e-5):
            sys.exit(f"Some of verl's rollouts failed in step {step['training/global_step']}. Its log says why.")
    figures = {
        "start_s": marks[0] - psutil.Process().create_time(),
        "peak_gib": max(step["actor/perf/max_memory_allocated_gb"] for step in metrics),
        "sampler_kl": metrics[-1]["actor/ppo_kl"],  # near 0 if vLLM and the trainer compute the same model
    }
    for name, timer in PHASES.items():
        figures[name] = fmean(step[f"timing_s/{timer}"] for step in metrics[WARM_UP_STEPS:])
    return {
        "steps_s": [end - start for start, end in pairwise(marks)],
        "tokens": [step["response_length/mean"] * episodes for step in metrics],
        "figures": figures,
    }


def main(model: str, data: str, workload_name: str, steps: str, result: str, *overrides: str) -> None:
    workload = WORKLOADS[workload_name]
    folder = Path(result).with_name("verl")
    folder.mkdir()
    rows = folder / "rows.jsonl"
    verl_settings.write_rows(Path(data), rows)
    if not Path(model).exists():
        model = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    settings = verl_settings.overrides(Path(model), rows, workload, int(steps))
    metrics_file = folder / "metrics.jsonl"
    marks = asyncio.run(train([*settings, *overrides], metrics_file))
    if len(marks) <= int(steps):  # Once all steps are timed, it does not matter how verl ends.
        sys.exit(f"verl ended before its last step. Its logs are in {folder}.")
    metrics = [json.loads(line)["data"] for line in metrics_file.read_text().splitlines()]
    Path(result).write_text(json.dumps(measurement(marks, metrics, workload.prompts * GROUP_SIZE)))


if __name__ == "__main__":
    main(*sys.argv[1:])
