"""`env=nemo_gym`: rows go to their agent's `/run`, and token ids, logprobs and a reward come back."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import aiohttp
import orjson

from nemo_rl.concurrency import cancel
from nemo_rl.config.schema import Config
from nemo_rl.data.prompts import agent_of
from nemo_rl.environments.gym_result import read_result
from nemo_rl.environments.gym_servers import GymServers
from nemo_rl.errors import ComponentError, InputError, RolloutError
from nemo_rl.gateway.chat import ROLLOUT_KEY, Chat
from nemo_rl.gateway.server import Gateway
from nemo_rl.runtime.children import Children
from nemo_rl.types import Json, Outcome, Rollout


class GymEnvironment:
    def __init__(
        self,
        config: Config,
        chat: Awaitable[Chat],
        gateway: Gateway,
        wanted: Mapping[str | None, str],
        children: Children,
    ) -> None:
        """`wanted` has each agent that the data asks for, and where it first does."""
        self._config, self._pending_chat, self._wanted = config.env.nemo_gym, chat, wanted
        self._redact, self._posts = children.redact, count()
        policy = {
            "policy_base_url": f"{gateway.url}/v1",
            "policy_api_key": gateway.token,
            "policy_model_name": config.policy.model_name,
        }
        self._servers = None if self._config.url else GymServers(self._config, policy, config.grpo.in_flight, children)
        connector = aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket)
        # No cookies, so that each attempt gets a fresh session in Gym. The caller sets the deadline.
        self._http = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout(total=None)
        )
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._agents = await (self._servers.start() if self._servers else self._attach())
        names = ", ".join(self._agents) or "none"
        for name, where in self._wanted.items():
            if name is None and len(self._agents) != 1:
                raise InputError(f"{where}: needs an agent_ref. Gym's agents are: {names}")
            if name is not None and name not in self._agents:
                raise InputError(f"{where}: agent_ref names {name}. Gym's agents are: {names}")
        if self._servers:
            self._supervisor = asyncio.create_task(self._supervise(self._servers))
        self._chat = await self._pending_chat

    async def run(self, rollout: Rollout) -> Outcome:
        agent = agent_of(rollout.prompt.data) or next(iter(self._agents))
        epoch = await self._until_healthy()
        with self._chat.session(rollout) as session:
            params = rollout.prompt.params
            params = {**params, "metadata": {**(params.get("metadata") or {}), ROLLOUT_KEY: session.id}}
            try:
                result = await self._post(agent, {**rollout.prompt.data, "responses_create_params": params})
            except RolloutError as error:
                await asyncio.sleep(0.2)  # If a server has died, let that be seen before the next attempt.
                cause = f" The model's own error was {session.error}" if session.error else ""
                raise RolloutError(self._redact(f"{error}{cause}")) from None
        if await self._until_healthy() != epoch:
            # Gym calls a restarted server again as if nothing had happened, but the episode's state there is gone.
            raise RolloutError("a Gym server was restarted during the rollout")
        if self._servers:
            self._servers.note_success()
        return read_result(result, agent, session.truncated)

    async def close(self) -> None:
        if self._supervisor:
            await cancel([self._supervisor])
        await self._http.close()
        if self._servers:
            await self._servers.close()

    async def _post(self, agent: str, body: Json) -> Any:
        copies = self._agents[agent]
        url = f"{copies[next(self._posts) % len(copies)]}/run"
        try:
            async with self._http.post(url, json=body) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            raise RolloutError(f"{url} ({agent}): {type(error).__name__}: {error}") from None
        if response.status != 200:
            text = content.decode(errors="replace").replace("\\", "")
            raise RolloutError(f"{url} ({agent}) answered {response.status}: {text[:1000]}{text[1000:][-1000:]}")
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(content)
        try:
            return json.loads(content)  # slower, but it reads NaN
        except (ValueError, RecursionError):
            raise RolloutError(f"{url} ({agent}) did not answer with JSON") from None

    async def _supervise(self, servers: GymServers) -> None:
        while True:
            await asyncio.sleep(0.5)
            await servers.repair()

    async def _until_healthy(self) -> int:
        """Waits out any restart, and returns how many there have been."""
        while self._servers and self._supervisor and not self._servers.healthy:
            await asyncio.wait([self._supervisor], timeout=0.2)
            if self._supervisor.done():
                self._supervisor.result()
        return self._servers.epoch if self._servers else 0

    async def _attach(self) -> dict[str, list[str]]:
        url, problem = f"{(self._config.url or '').rstrip('/')}/server_instances", "it does not answer"
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.startup_timeout_s):
                while True:
                    try:
                        return await self._find_agents(url)
                    except (aiohttp.ClientError, LookupError, TypeError, ValueError) as error:
                        problem = f"{type(error).__name__}: {error}"
                    await asyncio.sleep(0.5)
        raise ComponentError("gym", f"{url} was not ready within env.nemo_gym.startup_timeout_s: {problem}")

    async def _find_agents(self, url: str) -> dict[str, list[str]]:
        async with self._http.get(url, raise_for_status=True) as response:
            servers = await response.json()
        for server in servers:  # The list fills before they are up.
            (await self._http.get(server["url"])).release()
        agents = {s["process_name"]: [s["url"]] for s in servers if s["server_type"] == "responses_api_agents"}
        if not agents:
            raise ValueError("it lists no agent")
        return agents


def _keepalive_socket(address: Any) -> socket.socket:
    """A rollout can be silent for an hour; this notices a peer that has vanished meanwhile."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection
