"""The server of `nemo-rl gym-host`: Gym on this machine's loopback, behind one authenticated port, for one trainer."""

import asyncio
import hmac
import logging
import socket
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from nemo_rl.concurrency import first
from nemo_rl.config.schema import NemoGymConfig
from nemo_rl.environments.gym.client import Gym, open_http
from nemo_rl.environments.gym.remote.messages import TOKEN_HEADER, TRAINER_HEADER, Heartbeat, HostStatus
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.environments.gym.supervisor import start_own_gym
from nemo_rl.errors import ComponentError, InputError, RolloutError
from nemo_rl.gateway.endpoint import BACKLOG
from nemo_rl.gateway.server import MAX_REQUEST_BYTES
from nemo_rl.processes.children import Children

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class _Trainer:
    id: str
    address: str  # that its first heartbeat came from
    heartbeat: Heartbeat


class HostServer:
    """Waits for a trainer, starts Gym for it, and relays its rollouts until it leaves or falls silent."""

    def __init__(self, config: NemoGymConfig, children: Children) -> None:
        if not (config.url and config.token):
            raise InputError("gym-host: needs env=nemo_gym with env.nemo_gym.url and .token, as its trainer has them")
        if not (config.config_paths or config.overrides):
            raise InputError("env.nemo_gym.config_paths: name at least one Gym config")
        self._config = config
        self._url = config.url
        self._token = config.token.encode()
        self._children = children
        self._trainer: asyncio.Future[_Trainer] = asyncio.Future()
        self._gym: asyncio.Future[Gym] = asyncio.Future()
        self._failure: Exception | None = None  # of Gym, while it started or later
        self._heard = asyncio.Event()
        self._detached = False

    async def serve(self, stack: AsyncExitStack) -> None:
        """Returns when the trainer has finished. Closing `stack` stops Gym, and then this server."""
        app = web.Application(middlewares=[self._authorize], client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/heartbeat", self._heartbeat)
        app.router.add_post("/detach", self._detach)
        app.router.add_post("/agents/{agent}/run", self._run)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, _listen(self._url), backlog=BACKLOG).start()
        log.info("Waiting for a trainer at %s.", self._url)
        await first(self._wait_until_trainer_leaves(), self._keep_gym(stack))
        if self._failure:
            raise self._failure
        log.info("The trainer has finished.")

    async def _wait_until_trainer_leaves(self) -> None:
        await self._hear(self._config.startup_timeout_s, "no trainer came within env.nemo_gym.startup_timeout_s")
        silence = "the trainer sent no heartbeat within env.nemo_gym.heartbeat_timeout_s"
        while not self._detached:
            await self._hear(self._config.heartbeat_timeout_s, silence)

    async def _hear(self, timeout_s: float, if_silent: str) -> None:
        try:
            await asyncio.wait_for(self._heard.wait(), timeout_s)
        except TimeoutError:
            raise self._failure or ComponentError("gym host", if_silent) from None
        self._heard.clear()

    async def _keep_gym(self, stack: AsyncExitStack) -> None:
        """Runs Gym once a trainer has attached: its model server has to be told where the gateway is."""
        trainer = await asyncio.shield(self._trainer)
        heartbeat = trainer.heartbeat
        try:
            gateway_url = await _find_gateway(heartbeat, trainer.address)
            log.info("A trainer has attached, with its model at %s/v1.", gateway_url)
            model = ServedModel(
                heartbeat.model_name,
                gateway_url,
                heartbeat.gateway_token,
                heartbeat.in_flight,
                has_judge=heartbeat.has_judge,
            )
            http = await stack.enter_async_context(open_http())
            gym = await start_own_gym(self._config, model, http, self._children, stack)
            self._gym.set_result(gym)
            await gym.watch()
        except Exception as error:
            self._failure = error
            await asyncio.Event().wait()  # Stay, so that the trainer hears why.

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(TOKEN_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, self._token):
            raise web.HTTPUnauthorized(text=f"send env.nemo_gym.token as {TOKEN_HEADER}")
        sender = request.headers.get(TRAINER_HEADER)
        if self._trainer.done():
            welcome = sender == self._trainer.result().id
        else:
            welcome = bool(sender) and request.path == "/heartbeat"
        if not welcome:
            raise web.HTTPConflict(text="this host serves only the trainer that attached first")
        return await handler(request)

    async def _heartbeat(self, request: web.Request) -> web.Response:
        try:
            heartbeat = Heartbeat.model_validate_json(await request.read())
        except ValueError:  # Its message would repeat the gateway's token.
            raise web.HTTPBadRequest(reason="not a heartbeat of this version of nemo-rl") from None
        if not self._trainer.done():
            self._children.redact.add(heartbeat.gateway_token)
            self._trainer.set_result(_Trainer(request.headers[TRAINER_HEADER], request.remote or "", heartbeat))
        self._heard.set()
        status = HostStatus(
            agents=list(self._gym.result().agents) if self._gym.done() else None,
            error=self._children.redact(str(self._failure) or repr(self._failure)) if self._failure else None,
            bad_input=isinstance(self._failure, InputError),
            cohort_sizes=dict(self._gym.result().cohort_sizes) if self._gym.done() else {},
        )
        return web.json_response(status.model_dump())

    async def _detach(self, _: web.Request) -> web.Response:
        self._detached = True
        self._heard.set()
        return web.Response()

    async def _run(self, request: web.Request) -> web.Response:
        agent = request.match_info["agent"]
        if not self._gym.done() or agent not in self._gym.result().agents:
            raise web.HTTPNotFound(text=f"Gym has no agent {agent}")
        try:
            answer = await self._gym.result().run(agent, await request.read())
        except (RolloutError, ComponentError) as error:
            raise web.HTTPBadGateway(text=self._children.redact(str(error))) from None
        return web.Response(body=answer, content_type="application/json")


def _listen(url: str) -> socket.socket:
    """Binds the URL's port. Its name may be a service's and not ours, so unless that is loopback, on all interfaces."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or 80
    ipv6 = ":" in host
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    if not is_loopback:
        host = "::" if ipv6 else "0.0.0.0"
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET)
    except OSError as error:
        raise ComponentError("gym host", f"cannot listen on {host}:{port}: {error}") from None


async def _find_gateway(heartbeat: Heartbeat, sender_address: str) -> str:
    """Returns the first URL of the gateway that connects. Gym would try a wrong one for ever, and say nothing."""
    port = heartbeat.gateway_port
    tried = []
    for host in (each or sender_address for each in heartbeat.gateway_hosts):
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        with suppress(OSError):
            _, connection = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_TIMEOUT_S)
            connection.close()
            return url
        tried.append(url)
    raise InputError(
        f"policy.generation.gateway.host: the Gym host cannot reach the gateway at {' or '.join(tried)}. "
        "Set it to 0.0.0.0, or to an address of the trainer's that the host can reach"
    )
