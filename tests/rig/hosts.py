"""What tests of a remote Gym need: a quick stand-in for Gym's servers, and a trainer's side without a model."""

import asyncio
import socket
import zlib
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from nemo_rl.environments.gym.environment import GymEnvironment
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.job import _shutdown_environments
from nemo_rl.types import Prompt, Rollout
from tests.rig.configs import make_children
from tests.rig.scripted import serve, user

CLI = ("-c", "from nemo_rl.cli import main; main()")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def noise(text):
    return zlib.crc32(text.encode()) % 1000 / 1000


def rollout(**row):
    return Rollout(Prompt(0, row, {"input": [user("Hi")]}), 0, 0)


class StubServers:
    """In place of `GymServers`: one agent that calls the model once. A row's `do` says how to misbehave."""

    def __init__(self, model, port):
        self.agents = {"stub agent": [f"http://127.0.0.1:{port}"]}
        self.cohort_sizes = {}
        self.healthy = True
        self.restarts = 0
        self.broken = False
        self._model = model

    @classmethod
    async def start(cls, config, model, children, stack):
        """In place of `start_servers`."""
        if "gone.yaml" in config.config_paths:
            raise InputError("env.nemo_gym: Gym refuses its config")
        port = free_port()
        servers = cls(model, port)
        app = web.Application()
        app.router.add_post("/run", servers._run)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        return servers

    async def repair(self):
        if self.broken:
            raise ComponentError("gym server stub", "died 6 times running")

    def note_success(self):
        pass

    async def _run(self, request):
        row = await request.json()
        params, action, key = row["responses_create_params"], row.get("do"), self._model.token
        self.restarts += action == "restart"
        self.broken |= action == "break"
        if action in ("hang", "break"):
            await asyncio.Event().wait()
        if action == "raise":
            raise web.HTTPInternalServerError(text=f"the judge is on holiday; {key}")
        url, body = f"{self._model.url}/v1/chat/completions", {"messages": params["input"]}
        options = {"json": {**body, "metadata": params["metadata"]}, "headers": {"Authorization": f"Bearer {key}"}}
        async with aiohttp.request("POST", url, raise_for_status=True, **options) as reply:
            message = (await reply.json())["choices"][0]["message"]
        return web.json_response({"reward": noise(message["content"]), "response": {"output": [message]}})


@asynccontextmanager
async def trainer(config, gateway_settings=None, agent=None, judge=None):
    """An environment that has not started, and its scripted model."""
    async with serve(gateway_settings, judge=judge) as served:
        chat = asyncio.get_running_loop().create_future()
        chat.set_result(served.chat)
        model = ServedModel.at(served.gateway, config.policy, in_flight=1, has_judge=bool(judge))
        environment = GymEnvironment(config.env, model, chat, {agent: "row 0"}, make_children(config))
        try:
            yield environment, served
        finally:
            await _shutdown_environments({"nemo_gym": environment})
