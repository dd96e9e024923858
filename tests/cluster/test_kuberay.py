"""The RayJob's pods as processes in two network namespaces, started, probed and submitted to as KubeRay does it."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import yaml

from nemo_rl.shipped import ROOT
from tests.cluster.network import ADDRESSES, Network, unavailable
from tests.rig.launch import Experiment, read_lines
from tests.rig.waiting import wait_for
from tests.unit.test_kubernetes import files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HEAD = ADDRESSES["n1"]
DASHBOARD = f"http://{HEAD}:8265"
# What KubeRay adds to `rayStartParams`, and what its probes ask.
DEFAULTS = {"block": None, "dashboard-agent-listen-port": 52365, "metrics-export-port": 8080}
RAYLET_PROBE = "wget --tries 1 -T 2 -q -O- http://localhost:52365/api/local_raylet_healthz | grep success"
GCS_PROBE = "wget --tries 1 -T 10 -q -O- http://localhost:8265/api/gcs_healthz | grep success"
RESTARTING = '"$@" || "$@" || "$@"'  # as the kubelet does. Ray gives its agents 15 s, which a busy machine exceeds.


class Pods:
    """Each path that a pod mounts lies under `root` instead."""

    def __init__(self, network, root):
        self.root = root
        self._network = network
        self._started = []
        self._image = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(ROOT),
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": str(root),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
        }

    def start(self, node, group, **parameters):
        """A pod finds its address by its default route. These have none, so they are told it."""
        [container] = group["template"]["spec"]["containers"]
        for path, text in files(group["template"]).items():
            Path(self.moved(path)).parent.mkdir(parents=True, exist_ok=True)
            Path(self.moved(path)).write_text(text)
        env = self._image | {each["name"]: self.moved(each["value"]) for each in container["env"]}
        assert Path(env["HOME"], "ray_bootstrap_config.yaml").exists() and env["RAY_USAGE_STATS_REPORT_URL"]
        limits = container["resources"]["limits"]
        from_limits = {"num-cpus": limits["cpu"], "memory": int(limits["memory"].removesuffix("Gi")) * 2**30}
        parameters = (
            DEFAULTS | from_limits | parameters | group["rayStartParams"] | {"node-ip-address": ADDRESSES[node]}
        )
        flags = [f"--{name}" if value is None else f"--{name}={value}" for name, value in parameters.items()]
        with (self.root / f"{node}.log").open("w") as log:
            command = self._network.on(node, ["bash", "-c", RESTARTING, "pod", "ray", "start", *flags])
            folder = self.moved(container["workingDir"])
            self._started.append(subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log))

    def shell(self, node, script, **env):
        assert all(each.poll() is None for each in self._started), "a pod has ended"
        command = self._network.on(node, ["bash", "-ce", "--", script])
        return subprocess.run(command, env=self._image | env, capture_output=True, text=True, timeout=600)

    def moved(self, text):
        for mount in ("/shared", "/home/ray", "/etc/nemo-rl"):
            text = text.replace(mount, f"{self.root}{mount}")
        return text

    def close(self):
        self._network.close()
        for process in self._started:
            process.wait()


@pytest.fixture
def pods():
    if reason := unavailable() or (not shutil.which("wget") and "not found: wget"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    network = Network()
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # short enough to hold Unix sockets
        pods = Pods(network, Path(root))
        try:
            network.connect()
            yield pods
        finally:
            pods.close()
            for log in [*pods.root.glob("*.log"), *pods.root.glob("ray/session_latest/logs/raylet*.err")]:
                print(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}")  # shown if the test has failed


def test_the_manifests_cluster_passes_the_probes_and_trains_the_submitted_job(pods, tiny_model, tmp_path):
    shared = pods.root / "shared"
    shared.mkdir()
    (tmp_path / "own.yaml").write_text("defaults: [grpo, _self_]\ngrpo: {max_num_steps: 2}\n")
    outputs = {
        "logger.log_dir": "'logs of $(HOME)'",
        "checkpointing.checkpoint_dir": "saves",
        "grpo.max_num_steps": None,
    }
    overrides = Experiment(tmp_path, tiny_model).overrides(outputs)
    render = [sys.executable, ROOT / "tools/kubernetes/rayjob.py", tmp_path / "own.yaml", *overrides, "--cpus", "2"]
    job = yaml.safe_load(subprocess.check_output(render))["spec"]

    cluster = job["rayClusterSpec"]
    pods.start("n1", cluster["headGroupSpec"], **{"head": None, "dashboard-host": "0.0.0.0"})
    wait_for(lambda: not pods.shell("n1", f"{RAYLET_PROBE} && {GCS_PROBE}").returncode, 240, "the head's probes")
    pods.start("n2", cluster["workerGroupSpecs"][0], address=f"{HEAD}:6379")
    wait_for(lambda: not pods.shell("n2", RAYLET_PROBE).returncode, 240, "the worker's probe")

    address = f"--address {DASHBOARD}"
    assert pods.shell("n2", f"ray job list {address}", RAY_AUTH_TOKEN="wrong").returncode
    submit = f"ray job submit {address} --no-wait --submission-id job -- {pods.moved(job['entrypoint'])}"
    submitter = pods.shell("n2", f"{submit} ; ray job logs {address} --follow job")
    status = pods.shell("n2", f"ray job status {address} job").stdout
    assert "succeeded" in status, submitter.stdout + submitter.stderr
    assert [step["step"] for step in read_lines(shared / "logs of $(HOME)/metrics.jsonl")] == [1, 2]
    assert (shared / "saves/step_2/model/config.json").exists()
