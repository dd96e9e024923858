"""The RayJob that tools/kubernetes/rayjob.py prints. No test here talks to a Kubernetes."""

import copy
import gzip
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import requests
import yaml

from nemo_rl.config.compose import load_config
from nemo_rl.shipped import ROOT, recipe_names

CRD = os.environ.get("KUBERAY_RAYJOB_CRD")
OPTIONS = ("--image", "team/trainer:1", "--claim", "runs", "--secret", "keys", "--pull-secret", "pull")
TWO_NODES = ("gsm8k", "cluster.num_nodes=2", *OPTIONS, "cluster.gpus_per_node=8")


@pytest.fixture
def render(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def render(*arguments):
        monkeypatch.setattr(sys, "argv", ["rayjob.py", *arguments])
        runpy.run_path(str(ROOT / "tools/kubernetes/rayjob.py"), run_name="__main__")
        return yaml.safe_load(capsys.readouterr().out)

    return render


def pods(job):
    cluster = job["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def mounts(pod):
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    return {each["mountPath"]: each | volumes[each["name"]] for each in pod["spec"]["containers"][0]["volumeMounts"]}


def files(pod):
    """What the kubelet would put in the container from the pod's annotations."""
    found = {}
    for path, mount in mounts(pod).items():
        for item in mount.get("downwardAPI", {}).get("items", []):
            text = pod["metadata"]["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]]
            if mount.get("subPath", item["path"]) == item["path"]:
                found[path if "subPath" in mount else f"{path}/{item['path']}"] = text
    return found


def test_nodes_and_gpus_come_from_the_config_and_the_head_offers_none(render):
    job = render(*TWO_NODES)
    cluster = job["spec"]["rayClusterSpec"]
    [workers] = cluster["workerGroupSpecs"]
    assert [workers[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [2, 2, 2]
    assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods(job)]
    assert [each.get("nvidia.com/gpu") for each in limits] == [None, 8]
    assert "nvidia.com/gpu" not in str(pods(render("quickstart", "cluster.gpus_per_node=0")))


def test_the_cluster_takes_a_token_and_ends_with_the_job(render):
    spec = render(*TWO_NODES)["spec"]
    assert spec["shutdownAfterJobFinishes"] and spec["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert f'"ray[default]=={spec["rayClusterSpec"]["rayVersion"]}"' in (ROOT / "pyproject.toml").read_text()


def test_every_pod_has_the_shared_volume_shared_memory_and_the_metadata_guard(render):
    for pod in pods(render(*TWO_NODES)):
        [container] = pod["spec"]["containers"]
        env = {each["name"]: each["value"] for each in container["env"]}
        assert files(pod)[f"{env['HOME']}/ray_bootstrap_config.yaml"] == "{}"
        assert env["RAY_USAGE_STATS_ENABLED"] == "0"
        with pytest.raises(requests.exceptions.MissingSchema):  # Ray posts to it even so, with this library.
            requests.Request("POST", env["RAY_USAGE_STATS_REPORT_URL"]).prepare()
        assert mounts(pod)[container["workingDir"]]["persistentVolumeClaim"] == {"claimName": "runs"}
        assert Path(env["HF_HOME"]).is_relative_to(container["workingDir"])
        assert mounts(pod)["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
        assert (container["image"], pod["spec"]["imagePullSecrets"]) == ("team/trainer:1", [{"name": "pull"}])


def test_the_entrypoint_gives_the_same_run_from_a_file_that_travels_with_it(render, tmp_path):
    (tmp_path / "My_Run.yaml").write_text("defaults: [gsm8k, _self_]\ngrpo: {seed: 7}\n")
    override = "logger.wandb.name='a b; $c $$ $(HOME)'"
    job = render("My_Run.yaml", override)
    assert not re.search(r"\$[$(]", job["spec"]["entrypoint"])  # which Kubernetes would expand
    *command, recipe, last = shlex.split(job["spec"]["entrypoint"])
    assert (command, job["metadata"]["name"]) == (["nemo-rl", "train", "--config"], "my-run")
    (tmp_path / "in_pod.yaml").write_text(files(pods(job)[0])[recipe])
    assert load_config("in_pod.yaml", [last]) == load_config("gsm8k", ["grpo.seed=7", override])


@pytest.mark.parametrize("env", [{}, {"JUDGE_API_KEY": "sk-never-printed"}])
def test_secrets_go_by_reference(render, env):
    os.environ.update(env)
    job = render("quickstart", "env.nemo_gym.overrides.judge_api_key=${oc.env:JUDGE_API_KEY}", *OPTIONS)
    assert "${oc.env:JUDGE_API_KEY}" in job["spec"]["entrypoint"] and "sk-never" not in str(job)
    assert [pod["spec"]["containers"][0].get("envFrom") for pod in pods(job)] == [
        [{"secretRef": {"name": "keys"}}],
        None,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quickstart", "env.nemo_gym.overrides.judge_api_key=sk-never-printed"], "would hold a secret"),
        (["secret.yaml"], "would hold a secret"),
        (["child.yaml"], "needs the files beside it"),
        (["gsm8k", "logger.log_dir=/tmp/logs"], "logger.log_dir: /tmp/logs would be lost"),
        (["gsm8k", "checkpointing.checkpoint_dir=../up"], "checkpointing.checkpoint_dir"),
        (["gsm8k", "cluster.nodes=2"], "cluster.nodes"),
        (["gsm8k", "--name", "No_Label"], "--name"),
    ],
)
def test_what_cannot_work_or_would_leak_is_refused(render, capsys, tmp_path, arguments, message):
    (tmp_path / "secret.yaml").write_text(
        "defaults: [gsm8k]\npolicy: {generation: {gateway: {token: sk-never-printed}}}"
    )
    (tmp_path / "parent.yaml").write_text("defaults: [gsm8k]")
    (tmp_path / "child.yaml").write_text("defaults: [parent]")
    with pytest.raises(SystemExit, match="2"):
        render(*arguments)
    printed = capsys.readouterr()
    assert message in printed.err and "sk-never" not in printed.err and not printed.out


def strict(schema):
    """Kubernetes would drop an unknown field in silence."""
    if "properties" in schema:
        properties = {name: strict(each) for name, each in schema["properties"].items()}
        return {**schema, "properties": properties, "additionalProperties": False}
    return {key: strict(each) if key in ("items", "additionalProperties") else each for key, each in schema.items()}


@pytest.mark.skipif(not CRD, reason="KUBERAY_RAYJOB_CRD does not name KubeRay's ray.io_rayjobs.yaml, gzipped or not")
def test_every_recipe_is_valid_against_the_crd(render, tmp_path):
    from jsonschema import Draft4Validator

    with (gzip.open if CRD.endswith(".gz") else open)(ROOT / CRD, "rb") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    [schema] = (version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1")
    validator = Draft4Validator(strict(schema))
    (tmp_path / "own.yaml").write_text("defaults: [quickstart]\ncluster: {gpus_per_node: 0}")
    for job in (render(*TWO_NODES), *map(render, {"own.yaml", *recipe_names()} - {"grpo"})):
        assert [error.message for error in validator.iter_errors(job)] == []
    misspelt = copy.deepcopy(job)
    pods(misspelt)[1]["spec"]["containers"][0]["volumeMounts"][0]["subpath"] = "a"
    assert not validator.is_valid(misspelt)
