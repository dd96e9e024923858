"""Starts a Ray cluster that talks to nothing beyond this machine."""

import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path

from nemo_rl.errors import ComponentError
from nemo_rl.processes.children import Children, scratch_folder

_HEAD_SCRIPT = Path(__file__).with_name("ray_head.py")
_START_TIMEOUT_S = 300
_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process, so it cannot differ between runs.
COMMON_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # A head of `ray start` would still report that its reports are off.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload this folder and install it again.
    "RAY_process_group_cleanup_enabled": "1",  # A dead engine's children would keep its GPU memory.
}
CLIENT_ENV = {
    **COMMON_ENV,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: stay on 127.0.0.1
}


class LocalRay:
    """A Ray cluster of one node, on loopback, that wants this process's token."""

    def __init__(self, name: str, children: Children, env: Mapping[str, str]) -> None:
        self._name = name
        self._children = children.new_group()
        self._env = {variable: value for variable, value in env.items() if variable != "RAY_ADDRESS"}

    async def start(self, cpus: int, gpus: int, store_bytes: int, python: str | Path = sys.executable) -> str:
        """Starts the cluster with the `python` that its clients use, and returns its address."""
        try:
            return await self._start_head(cpus, gpus, store_bytes, python)
        except ComponentError:  # Ray gives its agents a fixed 15 s, which a first start can exceed.
            await self.close()
        return await self._start_head(cpus, gpus, store_bytes, python)

    async def close(self) -> None:
        await self._children.stop()

    async def _start_head(self, cpus: int, gpus: int, store_bytes: int, python: str | Path) -> str:
        scratch = scratch_folder()
        # Ray 2.61 asks three cloud metadata addresses at start-up, even with usage statistics and the dashboard off,
        # unless this file is in its HOME.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        env = {**self._env, **CLIENT_ENV, "HOME": str(scratch), "RAY_prestart_worker_first_driver": "0"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_without_agents(scratch)), env.get("PYTHONPATH")]))
        command = [python, "-P", _HEAD_SCRIPT, scratch, str(cpus), str(gpus), str(store_bytes)]
        head = await self._children.start(self._name, command, env, cwd=scratch, scratch=scratch)
        return await head.message(_START_TIMEOUT_S, f"did not start within {_START_TIMEOUT_S} s")


def _without_agents(scratch: Path) -> Path:
    """Return a folder that hides a package of `ray[default]`.

    Ray 2.61 has no other switch for its dashboard's agent, which is slow to start, and listens on three more ports.
    """
    folder = scratch / "minimal"
    folder.mkdir()
    (folder / "aiohttp_cors.py").write_text("raise ModuleNotFoundError\n")
    return folder
