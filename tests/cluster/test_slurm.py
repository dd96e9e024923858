"""`tools/ray.sub` and `tools/launch` on a real Slurm, with a real Ray across two nodes."""

import asyncio
import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM

from nemo_rl.config.compose import load_config
from nemo_rl.environments.gym.venv import gym_venv
from nemo_rl.processes.local_ray import COMMON_ENV
from nemo_rl.processes.venvs import ensure_venv
from nemo_rl.shipped import ROOT
from tests.cluster.network import ADDRESSES
from tests.cluster.slurm import Slurm, unavailable
from tests.rig.configs import make_children
from tests.rig.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.xdist_group("slurm")]

BENCHMARK = ROOT / "tools/benchmark"
LIST_NODES = "import ray; ray.init(); print('nodes', *sorted(node['NodeManagerAddress'] for node in ray.nodes()))"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "SLURM_", "SBATCH_"))}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env |= {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_NO_SYNC": "1", "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    slurm = Slurm(tmp_path_factory.mktemp("slurm"), env)
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.close()


@pytest.fixture
def slurm(cluster, tmp_path):
    yield cluster
    for log in sorted([*tmp_path.glob("*.out"), *tmp_path.glob("*-logs/*.log")]):  # shown if the test has failed
        print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")
    print("--- still running:", [process.info["cmdline"] for process in cluster.processes()])
    for job in cluster.queue():
        cluster.run("scancel", job)
    wait_for(lambda: not cluster.queue(), 90, "an empty queue")


@pytest.fixture
def gym(tmp_path):
    """The nodes reach no package index."""
    config = load_config("quickstart", [f"logger.log_dir={tmp_path / 'install'}"])
    asyncio.run(ensure_venv(gym_venv("0.4.0"), "gym", make_children(config)))


def sbatch(slurm, folder, **env):
    return slurm.submit(folder, "sbatch", "--nodes=2", f"--output={folder}/job.out", "tools/ray.sub", **env)


def launch(slurm, folder, model, *overrides):
    common = [
        f"policy.model_name={model}",
        "policy.optimizer.kwargs.lr=1e-2",
        "cluster.num_nodes=2",
        "cluster.gpus_per_node=0",
        "grpo.num_prompts_per_step=2",
        "grpo.max_val_samples=4",
        f"logger.log_dir='{folder}/the run'",
        f"checkpointing.checkpoint_dir={folder}/saved",
    ]
    return slurm.submit(folder, sys.executable, "tools/launch", "quickstart", *common, *overrides)


def trained(folder):
    path = folder / "the run/metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [metrics for metrics in map(json.loads, lines) if "train/loss" in metrics]


def worker_nodes(slurm):
    """A worker is known by the log that its output goes to."""
    found = {}
    for process in slurm.processes():
        with suppress(OSError):
            found[Path(os.readlink(f"/proc/{process.pid}/fd/1")).stem] = slurm.node_of(process)
    nodes = [found.get(name) for name in ("policy_rank_0", "engine_0")]
    return nodes if all(nodes) else None


def test_trains_through_gym_with_trainer_and_engine_on_different_nodes(slurm, gym, tiny_model, tmp_path):
    noise = [f"env.nemo_gym.root={BENCHMARK}", "env.nemo_gym.config_paths=[noise.yaml]"]
    job = launch(
        slurm, tmp_path, tiny_model, *noise, "policy.generation.colocated.enabled=false", "grpo.max_num_steps=2"
    )
    assert job.reach(lambda: worker_nodes(slurm), "its workers started") == ["n1", "n2"]
    assert job.exit_code(400) == 0
    first, second = trained(tmp_path)
    assert first["train/grad_norm"] > 0
    # At this learning rate, an engine that kept its first weights would be far off in the second step.
    assert second["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-3)
    before, after = (
        AutoModelForCausalLM.from_pretrained(path).get_input_embeddings().weight
        for path in (tiny_model, tmp_path / "saved/step_2/model")
    )
    assert (after - before).abs().mean() > 1e-3
    assert (job.logs / "ENDED").exists()


def test_the_drivers_code_is_the_jobs_and_the_nodes_are_freed(slurm, tmp_path):
    job = sbatch(slurm, tmp_path, COMMAND="echo leaving; exit 42", SETUP_COMMAND="echo on $SLURMD_NODENAME")
    job.reach((job.logs / "ray-driver.log").exists, "the driver started")
    assert job.exit_code(30) == 42
    assert "leaving" in (job.logs / "ray-driver.log").read_text()
    for index, node in enumerate(ADDRESSES):
        assert f"on {node}" in (job.logs / f"setup-{index}.log").read_text()
    assert (job.logs / "ENDED").exists()


def test_a_killed_sidecar_ends_the_job(slurm, tmp_path):
    job = sbatch(slurm, tmp_path, COMMAND="sleep 1000")
    job.reach((job.logs / "ray-driver.log").exists, "the driver started")
    [sidecar] = [p for p in slurm.processes() if slurm.node_of(p) == "n2" and "--block" in p.info["cmdline"]]
    sidecar.kill()
    assert job.exit_code(30) == 137
    assert "ray-worker-1 exited" in (tmp_path / "job.out").read_text()


def test_the_signal_saves_and_requeues_and_the_run_resumes(slurm, tiny_model, tmp_path):
    """Colocated, so each node has a rank and an engine."""
    endless = ["grpo.max_num_steps=100000", "grpo.max_num_epochs=1000", "checkpointing.save_period=100000"]
    job = launch(slurm, tmp_path, tiny_model, "env=python", f"env.reward={BENCHMARK}/workloads.py:noise", *endless)
    job.reach(lambda: trained(tmp_path), "its first step")
    job.signal("USR1")
    job.reach(lambda: job.field("Restarts") == "1", "it was requeued")
    [saved] = [int(folder.name.removeprefix("step_")) for folder in tmp_path.glob("saved/step_*")]
    assert saved == len(trained(tmp_path))

    job.reach(lambda: len(trained(tmp_path)) > saved, "it resumed")
    job.signal("TERM")
    assert job.exit_code(120) == 143
    log = (tmp_path / f"{job.id}-1-logs/ray-driver.log").read_text()
    assert f"at step {saved}." in log
    assert "SIGTERM received" not in log  # from Ray's crash handler, which would abort a slower save
    assert (tmp_path / "the run/processes/policy_rank_1.log").exists()
    steps = trained(tmp_path)
    assert [metrics["step"] for metrics in steps] == list(range(1, len(steps) + 1))
    assert steps[saved]["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-3)
    assert (tmp_path / f"saved/step_{len(steps)}").exists()


def test_an_idle_cluster_is_guarded_and_can_be_attached_to(slurm, tmp_path):
    job = sbatch(slurm, tmp_path)
    job.reach(job.attach.exists, "Ray came up")
    printed = slurm.run(job.attach, env={"COMMAND": shlex.join(["uv", "run", "python", "-c", LIST_NODES])})
    assert f"nodes {' '.join(ADDRESSES.values())}" in printed
    assert slurm.run(job.attach, 1, env={"COMMAND": "printenv SLURMD_NODENAME"}) == "n2\n"

    servers = [process for process in slurm.processes() if process.info["name"] in ("gcs_server", "raylet")]
    assert sorted(map(slurm.node_of, servers)) == ["n1", "n1", "n2"]
    homes = set()
    for env in map(psutil.Process.environ, servers):
        assert env.items() >= {**COMMON_ENV, "RAY_AUTH_MODE": "token"}.items()
        assert Path(env["HOME"], "ray_bootstrap_config.yaml").read_text().strip() == "{}"
        homes.add(Path(env["HOME"]))
    token = Path(env["RAY_AUTH_TOKEN_PATH"]).read_text()
    assert len(token) == 64
    assert not [process for process in slurm.processes() if token in " ".join(process.info["cmdline"] or [])]
    ray_logs = [path for home in homes for path in home.glob("session_latest/logs/*.*")]
    assert ray_logs and not [path for path in ray_logs if token.encode() in path.read_bytes()]
    assert "Connection refused" in slurm.run("bash", "-c", "(: </dev/tcp/127.0.0.1/8265) 2>&1", check=False)

    slurm.run("scancel", job.id)
    job.exit_code(60)
    assert not [home for home in homes if home.exists()]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]
