"""Gym's servers as our own children.

Gym's launcher is not used: it puts the whole config, keys included, on command lines, and serves it to anyone.
"""

import asyncio
import copy
import json
import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.concurrency import both, together
from nemo_rl.config.schema import NemoGymConfig
from nemo_rl.environments.gym.cohorts import SIZE_KEY, cohort_sizes
from nemo_rl.environments.gym.installation import GymInstallation, ServerSpec
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.errors import ComponentError
from nemo_rl.processes.children import Child, Children
from nemo_rl.processes.local_ray import LocalRay

log = logging.getLogger(__name__)

_SERVER_MAIN = Path(__file__).with_name("server_main.py")
_MAX_RESTARTS = 5  # of one server, with no rollout succeeding in between
_PORT_RETRIES = 3
_OBJECT_STORE_BYTES = 2**28
_STATELESS = ("simple_agent", "gymnasium_agent", "vllm_model")  # Gym's own, and safe to run several of


@dataclass
class _Server:
    spec: ServerSpec
    child: Child
    restarts: int = 0


@dataclass(frozen=True)
class _Launcher:
    """Starts the process of a server."""

    children: Children
    env: Mapping[str, str]
    pythons: Mapping[str, Path]  # by the server's name
    ray_address: str
    timeout_s: float

    async def start(self, spec: ServerSpec) -> Child:
        python = self.pythons[spec.name]
        venv = str(python.parents[1])
        env = {
            **self.env,
            "PATH": f"{python.parent}{os.pathsep}{self.env.get('PATH', '')}",
            "VIRTUAL_ENV": venv,
            "UV_PROJECT_ENVIRONMENT": venv,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(spec.folder), self.env["PYTHONPATH"]])),
            "NEMO_GYM_CONFIG_DICT": json.dumps({**spec.gym_config, "ray_head_node_address": self.ray_address}),
            "NEMO_GYM_CONFIG_PATH": spec.name,
        }
        name = f"gym server {spec.name} {spec.copy}" if spec.copy else f"gym server {spec.name}"
        return await self.children.start(name, [python, *_arguments(spec)], env, cwd=spec.folder)

    async def wait_until_up(self, server: _Server) -> None:
        child = server.child
        try:
            async with asyncio.timeout(self.timeout_s):
                while not child.listens_on(server.spec.port):
                    if not child.alive:
                        raise child.failure(f"exited with code {await child.wait()}")
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise child.failure("was not up within env.nemo_gym.startup_timeout_s") from None


def _arguments(spec: ServerSpec) -> list[str]:
    """Returns what a server's Python is given."""
    model_server = spec.settings.get("model_server")
    is_agent = spec.kind == "responses_api_agents"
    # An agent reaches the model through a route of its own. Any other model, such as a simulated user, is not trained.
    policy_servers = [spec.name, model_server["name"]] if is_agent and isinstance(model_server, dict) else []
    if policy_servers or spec.asks_our_judge:
        return ["-P", str(_SERVER_MAIN), *policy_servers, spec.entrypoint]
    return [spec.entrypoint]


class GymServers:
    """Gym's running servers, as `start_servers` returns them."""

    def __init__(self, servers: Sequence[_Server], launcher: _Launcher) -> None:
        self.restarts = 0  # of all the servers, since they first came up
        self._servers = servers
        self._launcher = launcher
        self._repairing = False

    @property
    def agents(self) -> dict[str, list[str]]:
        """The URLs of each agent's copies, by the agent's name."""
        urls: dict[str, list[str]] = {}
        for spec in (server.spec for server in self._servers):
            if spec.kind == "responses_api_agents":
                urls.setdefault(spec.name, []).append(f"http://{spec.host}:{spec.port}")
        return urls

    @property
    def cohort_sizes(self) -> dict[str, int]:
        return cohort_sizes(self._servers[0].spec.gym_config)

    @property
    def healthy(self) -> bool:
        return not self._repairing and all(server.child.alive for server in self._servers)

    async def repair(self) -> None:
        """Restarts whichever servers have died, and raises once one of them keeps dying."""
        self._repairing = True
        for server in self._servers:
            if not server.child.alive:
                await self._restart(server)
        self._repairing = False

    def note_success(self) -> None:
        """Forgives the servers' deaths so far, since a rollout has got through."""
        for server in self._servers:
            server.restarts = 0

    async def _restart(self, server: _Server) -> None:
        self.restarts += 1
        server.restarts += 1
        if server.restarts > _MAX_RESTARTS:
            raise server.child.failure(f"died {server.restarts} times running")
        log.warning("%s died, and is started again.", server.child.name)
        server.child = await self._launcher.start(server.spec)
        try:
            await self._launcher.wait_until_up(server)
        except ComponentError:
            if server.child.alive:  # If it has died again, the next repair counts that as it does any death.
                raise


async def start_servers(
    config: NemoGymConfig, model: ServedModel, children: Children, stack: AsyncExitStack
) -> GymServers:
    """Installs Gym if need be, and starts its Ray and its servers. Closing `stack` stops whatever has started."""
    installation = GymInstallation(config, model, children)
    # Without a cluster to join, every server would start a Ray of its own, unguarded.
    ray = LocalRay("gym ray", children, installation.env)
    group = children.new_group()
    stack.push_async_callback(lambda: asyncio.gather(group.stop(), ray.close()))

    async def prepare_servers() -> tuple[list[ServerSpec], dict[str, Path]]:
        specs = await installation.list_servers()
        return specs, await installation.server_pythons(specs)

    gym_python = await installation.gym_python()
    starting_ray = ray.start(os.cpu_count() or 1, 0, _OBJECT_STORE_BYTES, gym_python)
    ray_address, (specs, pythons) = await both(starting_ray, prepare_servers())
    if model.has_judge:
        _say_who_asks_the_judge(specs)
    launcher = _Launcher(group, installation.env, pythons, ray_address, config.startup_timeout_s)

    async def launch(specs: Sequence[ServerSpec]) -> GymServers:
        copies = _copies(specs, config.num_copies, model.in_flight)
        servers = [_Server(spec, await launcher.start(spec)) for spec in (*specs, *copies)]
        await together(*map(launcher.wait_until_up, servers))
        return GymServers(servers, launcher)

    for _ in range(_PORT_RETRIES):
        try:
            return await launch(specs)
        except ComponentError as error:
            # Gym picks ports some seconds before its servers bind them, and another run may get there first.
            if "address already in use" not in str(error).lower():
                raise
        await group.stop()
        specs = await installation.list_servers()
    return await launch(specs)


def _say_who_asks_the_judge(specs: Sequence[ServerSpec]) -> None:
    if names := [spec.name for spec in specs if spec.asks_our_judge]:
        log.info("The run's judge answers %s.", ", ".join(names))
    else:
        log.warning("judge.model_name: none of Gym's servers wants a judge and lacks one.")


def _copies(specs: Sequence[ServerSpec], num_copies: int | None, in_flight: int) -> list[ServerSpec]:
    """Returns further copies of the servers, since each is one Python process and spends milliseconds on a rollout.

    A copy calls only the copies with its own number, so a rollout's session stays in one place.
    """
    if num_copies is None:
        specs = [spec for spec in specs if spec.folder.name in _STATELESS]
        num_copies = min(4, (os.cpu_count() or 1) // 4, in_flight // 128)
    specs = [spec for spec in specs if SIZE_KEY not in spec.settings]  # A cohort must meet in one process.
    if not specs:
        return []
    copies = []
    with ExitStack() as held_ports:
        for number in range(1, num_copies):
            gym_config = copy.deepcopy(specs[0].gym_config)
            for spec in specs:
                listener = held_ports.enter_context(socket.create_server((spec.host, 0)))
                port = listener.getsockname()[1]
                gym_config[spec.name][spec.kind][spec.folder.name]["port"] = port
                copies.append(replace(spec, port=port, gym_config=gym_config, copy=number))
    return copies
