"""The trainer's side of a Gym that runs behind `nemo-rl gym-host`."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NoReturn
from urllib.parse import quote, urlsplit

import aiohttp

from nemo_rl.concurrency import cancel, first
from nemo_rl.config.schema import EnvConfig, NemoGymConfig
from nemo_rl.environments.gym.client import GymClient
from nemo_rl.environments.gym.remote.messages import TOKEN_HEADER, TRAINER_HEADER, Heartbeat, HostStatus
from nemo_rl.environments.gym.remote.sandbox import start_sandbox
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.processes.children import Children

_DETACH_TIMEOUT_S = 2


class _HostLink:
    """Sends heartbeats to a host, and learns its agents from the answers."""

    def __init__(
        self, url: str, config: NemoGymConfig, model: ServedModel, http: aiohttp.ClientSession, meet_by: float
    ) -> None:
        """`meet_by` is the time on the event loop's clock by which the host must first have answered."""
        self._url = url
        self._config = config
        self._model = model
        self._http = http
        self.ready: asyncio.Future[HostStatus] = asyncio.Future()
        self.beating = asyncio.create_task(self._beat(meet_by))

    async def close(self) -> None:
        await cancel([self.beating])
        with suppress(aiohttp.ClientError, TimeoutError):  # The host will miss the heartbeat instead.
            async with asyncio.timeout(_DETACH_TIMEOUT_S):
                response = await self._http.post(f"{self._url}/detach")
                response.release()

    async def _beat(self, meet_by: float) -> NoReturn:
        limit_key = "startup_timeout_s"
        problem = "no answer"
        heartbeat = None
        with suppress(TimeoutError):
            async with asyncio.timeout_at(meet_by) as deadline:
                while True:
                    try:
                        heartbeat = heartbeat or await _heartbeat_for(self._model, self._url)
                        await self._send(heartbeat)
                    except (aiohttp.ClientError, OSError, ValueError) as error:
                        problem = f"{type(error).__name__}: {error}"
                    else:
                        limit_key = "heartbeat_timeout_s"
                        problem = "no answer"
                        deadline.reschedule(asyncio.get_running_loop().time() + self._config.heartbeat_timeout_s)
                    await asyncio.sleep(self._config.heartbeat_interval_s)
        raise _unheard(self._url, limit_key, problem)

    async def _send(self, heartbeat: Heartbeat) -> None:
        # Half, so that one connection that hangs leaves time to try another.
        timeout = aiohttp.ClientTimeout(total=self._config.heartbeat_timeout_s / 2)
        async with self._http.post(f"{self._url}/heartbeat", json=heartbeat.model_dump(), timeout=timeout) as response:
            if response.status == 401 and not self._config.sandbox.url:  # A sandbox's token is not the user's.
                raise InputError(f"env.nemo_gym.token: {self._url} refuses it")
            if response.status == 409:
                raise ComponentError("gym host", f"{self._url} serves another trainer; start one for each run")
            response.raise_for_status()
            status = HostStatus.model_validate_json(await response.read())
        if status.error:
            raise InputError(status.error) if status.bad_input else ComponentError("gym host", status.error)
        if status.agents is not None and not self.ready.done():
            self.ready.set_result(status)


class HostedGym:
    """Plays rollouts on a host, for as long as it and its sandbox are heard from."""

    def __init__(self, client: GymClient, lifelines: Sequence[asyncio.Task[NoReturn]]) -> None:
        self.agents = client.agents
        self.cohort_sizes = client.cohort_sizes
        self.lifelines = lifelines
        self._client = client

    async def run(self, agent: str, body: bytes) -> bytes:
        return await _while_alive(self.lifelines, self._client.run(agent, body))


async def attach_to_host(
    env: EnvConfig, model: ServedModel, http: aiohttp.ClientSession, children: Children, stack: AsyncExitStack
) -> HostedGym:
    """Waits until Gym is up on the host, which is first created if it is a sandbox. Closing `stack` leaves it."""
    config = env.nemo_gym
    token = config.token or secrets.token_urlsafe(32)
    children.redact.add(token)
    http.headers.update({TOKEN_HEADER: token, TRAINER_HEADER: secrets.token_hex(8)})
    meet_by = asyncio.get_running_loop().time() + config.startup_timeout_s
    lifelines = []
    if config.sandbox.url:
        sandbox = await start_sandbox(env, token, children, stack)
        lifelines.append(sandbox.keeping)
        try:
            async with asyncio.timeout_at(meet_by):
                url, headers = await _while_alive(lifelines, asyncio.shield(sandbox.endpoint))
        except TimeoutError:
            raise _unheard(f"the sandbox asked of {config.sandbox.url}", "startup_timeout_s", "no answer") from None
        http.headers.update(headers)
    else:
        url = (config.url or "").rstrip("/")
    link = _HostLink(url, config, model, http, meet_by)
    stack.push_async_callback(link.close)
    lifelines.append(link.beating)
    # Once the host answers, its own deadlines bound the start of Gym.
    status = await _while_alive(lifelines, asyncio.shield(link.ready))
    agents = {name: [f"{url}/agents/{quote(name, safe='')}"] for name in status.agents or ()}
    return HostedGym(GymClient(http, agents, status.cohort_sizes), lifelines)


async def _while_alive[T](lifelines: Sequence[asyncio.Task[NoReturn]], work: Awaitable[T]) -> T:
    """Returns the result of `work`, or raises the error of a lifeline that ends first."""
    return await first(*map(asyncio.shield, lifelines), work)


def _unheard(host: str, limit_key: str, problem: str) -> ComponentError:
    return ComponentError("gym host", f"{host} was not heard from within env.nemo_gym.{limit_key}: {problem}")


async def _heartbeat_for(model: ServedModel, host_url: str) -> Heartbeat:
    gateway = urlsplit(model.url)
    hosts = [gateway.hostname]
    if model.on_every_interface:
        # Our own address is right behind a proxy, and the one that the host sees is right behind a mapped port.
        own = await _own_address(host_url)
        hosts = [None] if ipaddress.ip_address(own).is_loopback else [own, None]
    return Heartbeat(
        gateway_hosts=hosts,
        gateway_port=gateway.port or 80,
        gateway_token=model.token,
        model_name=model.name,
        in_flight=model.in_flight,
        has_judge=model.has_judge,
    )


async def _own_address(url: str) -> str:
    """Returns this machine's address on the route to `url`, by IPv4 if there is such a route."""
    target = urlsplit(url)
    found = await asyncio.get_running_loop().getaddrinfo(target.hostname, target.port or 80, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = next((each for each in found if each[0] == socket.AF_INET), found[0])
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # A datagram socket sends nothing for this.
        return probe.getsockname()[0]
