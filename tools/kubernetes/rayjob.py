"""Prints a KubeRay RayJob that trains a recipe, for `kubectl apply -f -`."""

import argparse
import os
import re
import shlex
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path, PurePosixPath

import yaml

from nemo_rl.compat.load import load_recipe
from nemo_rl.config.schema import ClusterConfig, Config
from nemo_rl.config.secrets import Redactor, is_secret
from nemo_rl.errors import InputError
from nemo_rl.processes.local_ray import COMMON_ENV
from nemo_rl.text import read_text
from nemo_rl.types import Json

_SHARED = "/shared"
_HOME = "/home/ray"
_FILES = "/etc/nemo-rl"
# Ray 2.61 asks three cloud metadata addresses at start-up, even with usage statistics off, unless this is in its HOME.
_GUARD = "ray_bootstrap_config.yaml"
_RECIPE = "recipe.yaml"
_ENV = {
    "HOME": _HOME,
    "HF_HOME": f"{_SHARED}/huggingface",  # The driver downloads the model, and workers read it by its path.
    **COMMON_ENV,
}
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?")  # KubeRay adds to it, and the result must be a DNS label.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="a shipped recipe, or a YAML file, which travels in the manifest")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--name", help="of the job; default: the recipe's")
    parser.add_argument("--image", default="nemo-rl", help="built from tools/docker/Dockerfile")
    parser.add_argument("--claim", default="nemo-rl", help=f"a ReadWriteMany volume claim, mounted at {_SHARED}")
    parser.add_argument("--secret", action="append", default=[], help="a Secret whose keys become variables")
    parser.add_argument("--pull-secret", action="append", default=[], help="a Secret for pulling the image")
    parser.add_argument("--cpus", type=int, help="for each node; default: 8 a GPU")
    parser.add_argument("--memory-gib", type=int, help="for each node; default: 64 a GPU")
    parser.add_argument("--head-cpus", type=int, default=8, help="for the driver and Gym")
    parser.add_argument("--head-memory-gib", type=int, default=32, help="for the driver and Gym")
    parser.add_argument("--retries", type=int, default=0, help="after a failure, resume on a new cluster")
    return parser.parse_intermixed_args()


def read_config(recipe: str, text: str | None, overrides: list[str]) -> Config:
    """Loads the recipe as the pod will: a file stands alone there, and the variables that hold secrets are set."""
    for name in re.findall(r"\$\{oc\.env:(\w+)\}", " ".join([text or "", *overrides])):
        if is_secret(name):
            os.environ.setdefault(name, "set-in-the-pod")
    config = load_recipe(recipe, overrides)
    if text is not None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                alone = load_recipe(str(shutil.copy(recipe, Path(folder, _RECIPE))), overrides)
            except InputError:
                alone = None
        if alone != config:
            raise InputError(f"{recipe} needs the files beside it; `nemo-rl convert` makes one file of them")
    return config


def refuse_secrets(texts: list[str], redact: Redactor) -> None:
    """Refuses texts that spell out a secret, since whoever can list the namespace's jobs can read a manifest."""
    if any(redact(text) != text for text in texts):
        raise InputError("the manifest would hold a secret; write ${oc.env:NAME} in its place, and add --secret")


def require_shared_outputs(log_dir: str, checkpoint_dir: str) -> None:
    folders = {"logger.log_dir": log_dir, "checkpointing.checkpoint_dir": checkpoint_dir}
    for key, folder in folders.items():
        in_pod = os.path.normpath(PurePosixPath(_SHARED, folder))
        if not PurePosixPath(in_pod).is_relative_to(_SHARED):
            raise InputError(f"{key}: {folder} would be lost with its pod; make it relative, or put it in {_SHARED}")


def pod(arguments: argparse.Namespace, files: dict[str, str], cpus: int, memory_gib: int, gpus: int) -> Json:
    """Returns a Ray pod's template. `files` travel as annotations, which unlike a ConfigMap go with the job."""
    resources: Json = {"cpu": cpus, "memory": f"{memory_gib}Gi"}
    env = dict(_ENV)
    if gpus:
        resources["nvidia.com/gpu"] = gpus
    else:  # CUDA's images ask for every GPU of the machine, whatever the pod was given.
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
    container = {
        "name": "ray",
        "image": arguments.image,
        "workingDir": _SHARED,
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "resources": {"requests": resources, "limits": dict(resources)},
        "volumeMounts": [
            {"name": "shared", "mountPath": _SHARED},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            {"name": "home", "mountPath": _HOME},
            {"name": "files", "mountPath": f"{_HOME}/{_GUARD}", "subPath": _GUARD},
            {"name": "files", "mountPath": _FILES},
        ],
    }
    items = [{"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['nemo-rl/{name}']"}} for name in files]
    spec = {
        "containers": [container],
        "imagePullSecrets": [{"name": name} for name in arguments.pull_secret],
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}] if gpus else [],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": arguments.claim}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
            {"name": "home", "emptyDir": {}},
            {"name": "files", "downwardAPI": {"items": items}},
        ],
    }
    return {"metadata": {"annotations": {f"nemo-rl/{name}": text for name, text in files.items()}}, "spec": spec}


def ray_cluster(arguments: argparse.Namespace, cluster: ClusterConfig, recipe_text: str | None) -> Json:
    gpus = 1 if cluster.gpus_per_node is None else cluster.gpus_per_node
    cpus = arguments.cpus or 8 * max(gpus, 1)
    memory_gib = arguments.memory_gib or 64 * max(gpus, 1)
    files = {_GUARD: "{}"}
    head_files = files if recipe_text is None else {**files, _RECIPE: recipe_text}
    head = pod(arguments, head_files, arguments.head_cpus, arguments.head_memory_gib, gpus=0)
    # Only the driver needs secrets. It passes on those that cluster.pass_env names.
    head["spec"]["containers"][0]["envFrom"] = [{"secretRef": {"name": name}} for name in arguments.secret]
    return {
        "rayVersion": metadata.version("ray"),
        "authOptions": {"mode": "token"},
        # The driver trains only on nodes that offer CPUs, which leaves the head to itself and Gym.
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0", "num-gpus": "0"}, "template": head},
        "workerGroupSpecs": [
            {
                "groupName": "nodes",
                "replicas": cluster.num_nodes,
                "minReplicas": cluster.num_nodes,
                "maxReplicas": cluster.num_nodes,
                # Ray's store would grow to 30% of the pod's memory, which the plan has other uses for.
                "rayStartParams": {"num-gpus": str(gpus), "object-store-memory": str(4 * 2**30)},
                "template": pod(arguments, files, cpus, memory_gib, gpus),
            }
        ],
    }


def entrypoint(command: list[str]) -> str:
    """Quotes a command for the submitter's shell, and for Kubernetes, which first expands `$(NAME)` and `$$` in it."""
    return re.sub(r"\$(?=[$(])", "$''", shlex.join(command))


def ray_job(arguments: argparse.Namespace) -> Json:
    recipe = Path(arguments.recipe)
    overrides = arguments.overrides
    name = arguments.name or re.sub(r"[^a-z0-9]+", "-", recipe.stem.lower())[:47].strip("-")
    if not _NAME.fullmatch(name):
        raise InputError(f"--name: {name} must be up to 47 small letters, digits and hyphens, and start with a letter")
    text = read_text(recipe, "recipe") if recipe.is_file() else None
    config = read_config(arguments.recipe, text, overrides)
    refuse_secrets([text or "", *overrides], Redactor(config))
    require_shared_outputs(config.logger.log_dir, config.checkpointing.checkpoint_dir)
    recipe_in_pod = arguments.recipe if text is None else f"{_FILES}/{_RECIPE}"
    command = ["nemo-rl", "train", "--config", recipe_in_pod, *overrides]
    # KubeRay's own submitter would not get the secrets for pulling the image.
    resources = {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": 1, "memory": "1Gi"}}
    submitter = {
        "restartPolicy": "Never",
        "imagePullSecrets": [{"name": secret} for secret in arguments.pull_secret],
        "containers": [{"name": "submitter", "image": arguments.image, "resources": resources}],
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": name},
        "spec": {
            "entrypoint": entrypoint(command),
            "backoffLimit": arguments.retries,
            "shutdownAfterJobFinishes": True,
            "submitterPodTemplate": {"spec": submitter},
            "rayClusterSpec": ray_cluster(arguments, config.cluster, text),
        },
    }


if __name__ == "__main__":
    try:
        print(yaml.safe_dump(ray_job(parse_arguments()), sort_keys=False, width=10**6), end="")
    except (InputError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
