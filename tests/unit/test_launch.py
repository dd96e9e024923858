"""`tools/ray.sub` and `tools/launch` against stubs. tests/cluster/ has them on a real Slurm."""

import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from nemo_rl.processes.local_ray import COMMON_ENV
from nemo_rl.shipped import ROOT
from tests.rig.stub_slurm import StubSlurm
from tests.rig.waiting import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")

REQUEUE = ["requeue", "7"]
SAVING_DRIVER = """
import os, pathlib, signal, subprocess, sys, time

def save(number, frame):
    time.sleep(1)
    print("child", child.poll(), "ended", os.path.exists("7-logs/ENDED"))
    sys.exit(128 + number)

child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, save)
pathlib.Path("training").touch()
time.sleep(300)
"""


@pytest.fixture
def slurm(tmp_path):
    yield (slurm := StubSlurm(tmp_path))
    for process in slurm.processes():
        with suppress(psutil.Error):
            process.kill()


def code_of(slurm, job):
    code = job.wait(60)
    wait_for(lambda: not slurm.processes(), 20, "the job's processes to end")
    assert list(slurm.folder.glob("7*-logs/ENDED"))
    return code


def signalled(slurm, number, **env):
    (slurm.folder / "driver.py").write_text(SAVING_DRIVER)
    job = slurm.start(COMMAND=f"set -o pipefail; sh -c '{sys.executable} driver.py; exit $?' | tee said", **env)
    wait_for((slurm.folder / "training").exists, 60, "the driver")
    job.send_signal(number)
    return code_of(slurm, job)


def launch(slurm, *arguments, **env):
    env = {**slurm.env, "BASE_LOG_DIR": str(slurm.folder / "jobs"), **env}
    command = [sys.executable, "tools/launch", *arguments]
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)


def test_every_ray_is_guarded_and_starts_after_one_sync(slurm):
    job = slurm.start(COMMAND="env; exit 42", GPUS_PER_NODE="4", BEFORE_RAY='ls "$STUBS"/calls/uv.* || exit')
    assert code_of(slurm, job) == 42
    assert slurm.calls("uv") == [["sync", "--inexact", "--all-extras"]]
    head, worker = slurm.calls("ray")
    assert {"--head", "--include-dashboard=false", "--num-gpus=4"} <= set(head)
    assert {"--address=127.0.0.1:1200", "--num-gpus=4"} <= set(worker)
    assert [path.read_text() for path in slurm.stubs.glob("guard.*")] == ["{}\n"] * 2
    wanted = {**COMMON_ENV, "RAY_ADDRESS": "127.0.0.1:1200", "RAY_AUTH_MODE": "token", "UV_NO_SYNC": "1"}
    assert set(map("=".join, wanted.items())) <= set((slurm.logs / "ray-driver.log").read_text().splitlines())
    assert not [word for call in slurm.calls("srun") for word in call if "container" in word]


def test_the_token_is_fresh_and_on_no_command_line_and_in_no_log(slurm):
    tokens = set()
    for _ in range(2):
        assert code_of(slurm, slurm.start(COMMAND="env", SETUP_COMMAND="env", RAY_AUTH_TOKEN="stale")) == 0
        tokens.add(token := (slurm.stubs / "token").read_text())
        assert [p.name for p in slurm.folder.rglob("*") if p.is_file() and token in p.read_text()] == ["token"]
    assert len(tokens) == 2
    assert "stale" not in (slurm.logs / "ray-driver.log").read_text()


def test_every_step_and_the_attach_script_enter_the_container(slurm):
    job_env = {"NEMO_RL_CACHE_DIR": "/data/cache", "NCCL_DEBUG": "INFO", "CUDA_HOME": "/host", "CONTAINER_ENV": "TZ"}
    job = slurm.start(CONTAINER="/images/rl one.sqsh", MOUNTS="/data:/data", **job_env)
    wait_for((attach := slurm.folder / "7-attach.sh").exists, 60, "the attach script")
    assert subprocess.check_output([attach, "1"], env={**slurm.env, "COMMAND": "echo $RAY_AUTH_MODE"}) == b"token\n"
    job.terminate()
    assert code_of(slurm, job) == 143
    mounts = f"--container-mounts={slurm.folder}:{slurm.folder},{slurm.logs}:{slurm.logs},/data:/data"
    *_, attached = calls = slurm.calls("srun")
    assert len(calls) == 6  # two setups, the sync, two Rays and ours
    for call in calls:
        assert {"--container-image=/images/rl one.sqsh", "--container-name=nemo-rl-7", mounts} <= set(call)
        assert "--container-env=SLURM_JOB_ID,NCCL_DEBUG,NEMO_RL_CACHE_DIR,TZ" in call
    assert {"--jobid=7", "--nodelist=b"} <= set(attached)
    assert not attach.exists()


@pytest.mark.parametrize(
    ("env", "code", "said"),
    [
        ({"BEFORE_STEP": "[[ $3 == ray-worker-1 ]] && exit 42"}, 42, "ray-worker-1 exited with code 42"),
        ({"BEFORE_STEP": "[[ $3 == ray-head ]] && exit 0"}, 1, "ray-head exited with code 0"),
        ({"BEFORE_STEP": "[[ $3 == ray-worker-1 ]] && exec sleep 300", "START_TIMEOUT": "5"}, 1, "-1 did not start"),
        ({"BEFORE_RAY": "echo no room; exit 3"}, 3, "no room"),
        ({"SETUP_COMMAND": "exit 4"}, 4, "setup-"),
        ({"SYNC_CODE": "5"}, 5, "sync exited"),
    ],
)
def test_a_step_that_fails_or_never_starts_ends_the_job(slurm, env, code, said):
    assert code_of(slurm, slurm.start(COMMAND="true", **env)) == code
    assert said in (slurm.folder / "job.out").read_text()
    assert not (slurm.logs / "ray-driver.log").exists()


def test_rays_start_is_tried_twice(slurm):
    assert code_of(slurm, slurm.start(COMMAND="true", BEFORE_RAY='mkdir "$STUBS/tried" && exit 1')) == 0
    assert ["--head" in call for call in slurm.calls("ray")] == [True, True, False]


@pytest.mark.parametrize(
    ("number", "env", "requeued"),
    [(signal.SIGUSR1, {}, True), (signal.SIGTERM, {}, False), (signal.SIGUSR1, {"MAX_RESTARTS": "0"}, False)],
)
def test_a_signal_reaches_the_python_driver_alone_and_ray_outlives_the_save(slurm, number, env, requeued):
    assert signalled(slurm, number, **env) == 128 + number
    assert (slurm.folder / "said").read_text() == "child None ended False\n"
    assert (REQUEUE in slurm.calls("scontrol")) == requeued


def test_a_job_that_is_signalled_before_its_command_is_not_requeued(slurm):
    job = slurm.start(COMMAND="true", BEFORE_RAY="exec sleep 300")
    wait_for(lambda: slurm.calls("ray"), 60, "Ray")
    job.send_signal(signal.SIGUSR1)
    assert code_of(slurm, job) == 138
    assert REQUEUE not in slurm.calls("scontrol")


def test_launch_submits_what_the_recipe_needs_and_overrides_survive(slurm):
    overrides = [
        """logger.wandb.name="it's a $HOME `run`; \\"really\\"" """.strip(),
        "cluster.pass_env=[MY_*, 'b c']",
        "policy.tokenizer.chat_template_kwargs={enable_thinking: false}",
        "policy.generation.gateway.token=hunter2hunter2",
    ]
    done = launch(slurm, "qwen3_8b_two_nodes", *overrides, ACCOUNT="lab", PARTITION="big", NUM_MINUTES="20")
    assert done.returncode == 0, done.stderr
    [call] = slurm.calls("sbatch")
    assert {"--nodes=2", "--gres=gpu:8", "--account=lab", "--partition=big", "--time=20"} <= set(call)
    assert "--signal=B:USR1@300" in call
    assert call[-1] == str(ROOT / "tools/ray.sub")
    env = dict(entry.split("=", 1) for entry in (slurm.stubs / "submitted").read_text().split("\0")[:-1])
    assert (env["GPUS_PER_NODE"], env["UV_SYNC_ARGS"]) == ("8", "--extra megatron --extra vllm")
    received = subprocess.check_output(["bash", "-c", env["COMMAND"]], env=slurm.env, text=True).split("\0")[:-1]
    assert received == ["run", "examples/run_grpo.py", "--config", "qwen3_8b_two_nodes", *overrides]


@pytest.mark.parametrize(("flags", "env"), [(["--dry-run"], {}), ([], {"DRYRUN": "1"})])
def test_a_dry_run_submits_nothing_and_prints_no_secret(slurm, flags, env):
    overrides = [
        "policy.generation.gateway.token=pw123",
        """env.nemo_gym.overrides={judge: {api_key: "it's-hidden"}}""",
        "logger.wandb.name=from-the-shell",
        "cluster.gpus_per_node=0",
    ]
    secrets = {"HF_TOKEN": "from-the-shell", "CONTAINER": "docker://me:letmein@localhost/image"}
    done = launch(slurm, "quickstart", *flags, *overrides, **secrets, **env)
    assert done.returncode == 0, done.stderr
    assert not slurm.calls("sbatch")
    assert "--nodes=1" in shlex.split(done.stdout)
    assert "cluster.gpus_per_node=0" in done.stdout
    assert not [text for text in ("--gres", "pw123", "hidden", "from-the-shell", "letmein") if text in done.stdout]


@pytest.mark.parametrize(
    ("override", "env", "named"),
    [
        ("grpo.no_such_key=1", {}, "grpo.no_such_key"),
        ("policy.generation.vllm_cfg.tensor_parallel_size=3", {}, "tensor_parallel_size"),
        ("grpo.seed=1", {"NUM_MINUTES": "4:00:00"}, "NUM_MINUTES"),
        ("grpo.seed=1", {"NUM_MINUTES": "5", "SAVE_SECONDS": "300"}, "SAVE_SECONDS"),
    ],
)
def test_launch_refuses_bad_input_before_the_queue(slurm, override, env, named):
    done = launch(slurm, "qwen3_8b_two_nodes", override, **env)
    assert (done.returncode, slurm.calls("sbatch")) == (2, [])
    assert named in done.stderr
