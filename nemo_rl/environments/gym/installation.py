"""Gym as it is installed on this machine: its venvs, and the servers that its config asks for."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.concurrency import in_thread
from nemo_rl.config.paths import expand
from nemo_rl.config.schema import NemoGymConfig
from nemo_rl.environments.gym.resolve import JUDGE_SERVER
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.environments.gym.venv import gym_venv, server_venv
from nemo_rl.errors import InputError
from nemo_rl.placement.places import ray_address
from nemo_rl.processes.children import Children
from nemo_rl.processes.local_ray import CLIENT_ENV
from nemo_rl.processes.skew import check_skew
from nemo_rl.processes.venvs import VenvSpec, ensure_venv
from nemo_rl.types import Json

log = logging.getLogger(__name__)

_RESOLVE_SCRIPT = Path(__file__).with_name("resolve.py")
_PRINT_FOLDER = (
    "import importlib.util, json; print('@nemo-rl', json.dumps({'file': importlib.util.find_spec('nemo_gym').origin}))"
)


@dataclass(frozen=True)
class ServerSpec:
    """One server of Gym's resolved config."""

    name: str
    kind: str  # such as `resources_servers`
    folder: Path
    entrypoint: str
    host: str
    port: int
    needs: list[str]  # its requirements, if Gym's venv lacks any of them
    gym_config: Json  # the whole of it, which tells the server where the others are
    copy: int = 0

    @property
    def settings(self) -> Json:
        """Its own part of the config."""
        settings: Json = self.gym_config[self.name][self.kind][self.folder.name]
        return settings

    @property
    def asks_our_judge(self) -> bool:
        return any(isinstance(value, dict) and value.get("name") == JUDGE_SERVER for value in self.settings.values())


class GymInstallation:
    """Builds Gym's venvs and reads Gym's config. It starts no server."""

    def __init__(self, config: NemoGymConfig, model: ServedModel, children: Children) -> None:
        self.env = _gym_env(children.env)
        self._config = config
        self._model = model
        self._children = children
        self._venv = None if config.venv else gym_venv(config.version)  # None: the user has a ready-made one

    async def build(self) -> None:
        """Builds and checks every venv that a run would need."""
        await self.server_pythons(await self.list_servers())

    async def missing(self) -> list[str]:
        """Names the venvs that `build` would build."""
        if not self._venv:
            return []
        if not self._venv.built:  # Only Gym can say what its servers are.
            return [f"the environment of Gym {self._config.version} and any that its servers need"]
        try:
            servers = await self.list_servers()
        except InputError:  # Starting Gym says why.
            return ["any environment that Gym's servers need, once Gym accepts its config"]
        own_venvs = self._own_venvs(servers)
        return [f"the environment of gym server {name}" for name, venv in own_venvs.items() if not venv.built]

    async def gym_python(self) -> Path:
        """Returns the Python of Gym's venv, which is built first if need be."""
        if self._venv:
            return await ensure_venv(self._venv, "gym", self._children)
        python = Path(expand(self._config.venv or ""), "bin", "python").absolute()
        if not python.exists():
            raise InputError(f"env.nemo_gym.venv: there is no {python}")
        return python

    async def folder(self) -> Path:
        """Returns the folder that holds Gym's own `resources_servers/`."""
        child = await self._children.start("gym folder", (await self.gym_python(), "-P", "-c", _PRINT_FOLDER), self.env)
        try:
            answer = await child.message(self._config.startup_timeout_s, "was not found in time")
        finally:
            await child.stop()
        return Path(answer["file"]).parents[1]

    async def list_servers(self) -> list[ServerSpec]:
        """Has Gym resolve its config. Each call picks new ports."""
        answer = await self._resolve()
        if "error" in answer:
            error = self._children.redact(answer["error"])
            if answer.get("lacks_judge") and not self._model.has_judge:
                error += "\nOne of its servers wants a judge and has none. With judge.model_name, the run gives it one."
            raise InputError(f"env.nemo_gym: Gym refuses its config: {error}")
        servers = []
        for fields in answer["servers"]:
            folder = Path(fields.pop("folder"))
            server = ServerSpec(**fields, folder=folder, gym_config=answer["config"])
            if not (folder / server.entrypoint).is_file():
                raise InputError(
                    f"env.nemo_gym: {server.name} has no {folder / server.entrypoint}. A server of "
                    "your own lives under env.nemo_gym.root, and needs a requirements.txt, which may be empty"
                )
            servers.append(server)
        return servers

    async def server_pythons(self, servers: Sequence[ServerSpec]) -> dict[str, Path]:
        """Returns the Python of each server by its name, and builds the venvs of those that need their own."""
        gym_python = await self.gym_python()
        pythons = {server.name: gym_python for server in servers}
        for name, venv in self._own_venvs(servers).items():
            pythons[name] = await ensure_venv(venv, f"gym server {name}", self._children)
            remark = await in_thread(check_skew, f"gym server {name}", pythons[name], gym_python)
            if remark:
                log.warning("%s", remark)
        return pythons

    def _own_venvs(self, servers: Sequence[ServerSpec]) -> dict[str, VenvSpec]:
        if not self._venv:
            return {}
        return {server.name: server_venv(self._venv, server.folder, server.needs) for server in servers if server.needs}

    async def _resolve(self) -> Json:
        config = self._config
        root = Path(expand(config.root)).absolute()
        if not root.is_dir():
            raise InputError(f"env.nemo_gym.root: there is no folder {root}")
        initial = {
            "config_paths": [expand(path) for path in config.config_paths],
            **config.overrides,
            **self._model.gym_keys,
        }
        judge = json.dumps(self._model.judge_keys)
        env = {**self.env, "NEMO_RL_GYM_CONFIG": json.dumps(initial), "NEMO_RL_GYM_JUDGE": judge}
        command = (await self.gym_python(), "-P", _RESOLVE_SCRIPT)
        child = await self._children.start("gym config", command, env, cwd=root)
        try:
            return await child.message(config.startup_timeout_s, "was not read within env.nemo_gym.startup_timeout_s")
        finally:
            await child.stop()


def _gym_env(inherited: dict[str, str]) -> dict[str, str]:
    """Returns the environment variables of Gym's processes."""
    # Gym has a Ray of its own. Inside another cluster, Ray's variables describe that one, and the job that we are.
    foreign_prefix = "RAY_" if ray_address() else "RAY_ADDRESS"
    env = {name: value for name, value in inherited.items() if not name.startswith(foreign_prefix)}
    # The working directory must never be on Gym's path: it may have a folder called `nemo_gym`.
    folders = inherited.get("PYTHONPATH", "").split(os.pathsep)
    python_path = [os.path.abspath(folder) for folder in folders if folder and not Path(folder, "nemo_gym").exists()]
    return {**env, **CLIENT_ENV, "WANDB_MODE": "disabled", "PYTHONPATH": os.pathsep.join(python_path)}
