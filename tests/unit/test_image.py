"""The Dockerfile's steps, on stand-ins and with its own variables. No test here builds an image."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from nemo_rl.placement.nodes import versions
from nemo_rl.shipped import ROOT
from tests.rig.packages import claim, make_gated_project, make_venv, make_wheel, without_root_powers

DOCKER = ROOT / "tools" / "docker"
STEPS = re.findall(r"^([A-Z]+) (.*)", (DOCKER / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
ENV = dict(pair.split("=", 1) for kind, text in STEPS if kind == "ENV" for pair in text.split())


@pytest.fixture
def run(tmp_path):
    """Runs a command with the image's variables, whose folders are moved under `tmp_path`."""
    (tmp_path / "opt/uv/bin").mkdir(parents=True)
    (tmp_path / "opt/uv/bin/uv").symlink_to(find_uv_bin())
    env = {name: re.sub(r"/(opt|tmp)/", rf"{tmp_path}/\1/", value) for name, value in ENV.items()}
    env["PATH"] = env["PATH"].replace("${PATH}", f"{Path(sys.executable).resolve().parent}:{os.defpath}")
    env |= {"HOME": str(tmp_path / "home"), "UV_OFFLINE": "1", "PYTHONPATH": str(ROOT)}

    def run(*command, cwd=tmp_path, code=0):
        done = subprocess.run(command, env=env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == code, done.stdout
        return done.stdout

    return run


def cached_venv(tmp_path, name, requirements, **versions):
    folder = tmp_path / "opt/cache/venvs" / name
    make_venv(folder, **{"ray": "2.61.0", "numpy": "2.3.5", "uvicorn": "0.37.0", **versions})
    (folder / "requirements.txt").write_text("\n".join(requirements))
    (folder / "complete").touch()
    return folder


def test_the_dockerfile_runs_every_script_and_needs_no_home_and_no_x86():
    commands = " ".join(text for kind, text in STEPS if kind == "RUN")
    scripts = {f"tools/docker/{path.name}" for path in DOCKER.glob("*.*")} | {"tools/fingerprint.py"}
    assert set(re.findall(r"tools/\S+", commands)) == scripts
    assert not re.search(r"x86|amd64|/root|/home|~|HOME", " ".join(text for _, text in STEPS))
    assert {"UV_PROJECT_ENVIRONMENT", "UV_PYTHON_INSTALL_DIR", "UV_CACHE_DIR", "NEMO_RL_CACHE_DIR"} <= ENV.keys()
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copied = {
        Path(path).parts[0] for kind, text in STEPS if kind == "COPY" for path in text.split()[:-1] if path != "."
    }
    assert copied | {"nemo_rl", "configs", "examples", "3rdparty"} <= kept and "uv.lock" not in kept


def test_the_baked_venv_is_compiled_has_no_jar_and_serves_uv_run_in_a_mounted_checkout(tmp_path, run):
    ray = make_wheel(tmp_path, "ray", files={"ray/__init__.py": "", "ray/jars/ray_dist.jar": ""})
    extra, dev = make_wheel(tmp_path, "engine"), make_wheel(tmp_path, "linter")
    tables = (
        f'dependencies = ["ray @ {ray.as_uri()}"]\noptional-dependencies.engine = ["engine @ {extra.as_uri()}"]\n'
        f'[dependency-groups]\ndev = ["linter @ {dev.as_uri()}"]\n'
    )
    project, venv = make_gated_project(tmp_path / "opt/nemo-rl", "project", tables), tmp_path / "opt/venv"
    (project / "gate").touch(0o600)
    checkout = shutil.copytree(project, tmp_path / "checkout")
    gyms_jars = next(cached_venv(tmp_path, "gym", ["gym"]).glob("lib/*/site-packages")) / "ray/jars"
    gyms_jars.mkdir(parents=True)
    (gyms_jars / "ray_dist.jar").touch()

    run(DOCKER / "install.sh", "--no-install-project", cwd=project)
    run(DOCKER / "install.sh", cwd=project)
    assert len(list(tmp_path.glob("opt/**/*.jar"))) >= 2
    run(DOCKER / "tidy.sh")
    assert not list(tmp_path.rglob("*.jar")) and not (tmp_path / "home").exists()
    compiled = {path.name.partition(".")[0] for path in venv.rglob("*.pyc")}
    assert {"__init__", "engine", "project"} <= compiled and not list(venv.rglob("linter*"))
    assert (project / "gate").stat().st_mode & 0o004

    run("chmod", "-R", "a-w", tmp_path / "opt/venv", project)
    script = "import sys, ray, engine; print(sys.prefix)"
    assert run(*without_root_powers(), "uv", "run", "python", "-c", script, cwd=checkout) == f"{venv}\n"
    assert not (checkout / ".venv").exists() and not (checkout / "uv.lock").exists()
    run("chmod", "-R", "u+w", tmp_path / "opt/venv", project)


def test_by_default_every_gym_recipe_is_baked_for_every_release(monkeypatch):
    built = set()

    async def record(env, children, has_judge):
        built.add((Path(env.nemo_gym.config_paths[0]).stem, env.nemo_gym.version))

    monkeypatch.setattr("nemo_rl.commands.prefetch.build_venvs", record)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr(sys, "argv", ["build_venvs.py", "--gym"])  # as the Dockerfile's empty arguments leave it
    runpy.run_path(str(DOCKER / "build_venvs.py"), run_name="__main__")
    assert built >= {(server, version) for server in ("mcqa", "running_max") for version in ("0.4.0", "0.7.0")}


def test_each_server_is_checked_against_its_own_gym(tmp_path, run):
    check = (sys.executable, DOCKER / "check_venvs.py")
    cached_venv(tmp_path, "old", ["gym==1", "ray"])
    cached_venv(tmp_path, "new", ["gym==2", "ray"], ray="2.70.0", uvicorn="0.100.0")
    server = cached_venv(tmp_path, "a-server", ["gym==2", "ray", "more"], ray="2.70.0", numpy="1.26.4")
    output = run(*check)
    assert "numpy 1.26.4 against 2.3.5" in output and "Checked 3 venvs" in output
    claim(server, ray="2.61.0")
    assert "ray 2.61.0 against 2.70.0" in run(*check, code=1)


def test_an_old_uvicorn_fails_the_image(tmp_path, run):
    cached_venv(tmp_path, "gym", ["gym"], uvicorn="0.36.1")
    assert "uvicorn is 0.36.1" in run(sys.executable, DOCKER / "check_venvs.py", code=1)


def test_a_workers_venv_must_have_our_numpy(tmp_path, run):
    check = (sys.executable, DOCKER / "check_venvs.py", "worker")
    make_venv(tmp_path / "worker", ray=versions()["ray"], numpy=versions()["numpy"])
    assert "Checked 1 venvs" in run(*check)
    claim(tmp_path / "worker", numpy="1.26.4")
    assert "numpy 1.26.4 against" in run(*check, code=1)


def test_the_fingerprint_tells_what_made_an_image_stale(tmp_path, run):
    checkout, baked = tmp_path / "checkout", tmp_path / "fingerprint.json"
    for folder in ("tools", "3rdparty"):
        shutil.copytree(ROOT / folder, checkout / folder)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    tool = (sys.executable, "-IS", checkout / "tools/fingerprint.py")  # with no site-packages
    assert "is not a fingerprint" in run(*tool, "--check", baked, code=2)
    baked.write_text(run(*tool))
    assert json.loads(baked.read_text())["pyproject.toml"] == run("sha256sum", checkout / "pyproject.toml").split()[0]

    for name in ("uv.lock", "README.md", "tools/benchmark/run.py"):
        (checkout / name).write_text("changed")
    assert "matches" in run(*tool, "--check", baked)
    (checkout / "pyproject.toml").write_text("changed")
    (checkout / "3rdparty/gym-0.7.0").rename(checkout / "3rdparty/gym-0.8.0")
    changed = run(*tool, "--check", baked, code=1).partition("since: ")[2].strip().split(", ")
    assert changed == ["3rdparty/gym-0.7.0/pyproject.toml", "3rdparty/gym-0.8.0/pyproject.toml", "pyproject.toml"]
