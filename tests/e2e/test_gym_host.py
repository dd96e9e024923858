"""A Gym that is not the trainer's child: behind `nemo-rl gym-host`, or behind a head server."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from nemo_rl.commands import gym_host
from nemo_rl.concurrency import cancel
from nemo_rl.config.rules import conflicts
from nemo_rl.config.secrets import Redactor
from nemo_rl.environments.gym.remote.host_server import _find_gateway
from nemo_rl.environments.gym.remote.messages import TOKEN_HEADER, TRAINER_HEADER
from nemo_rl.environments.gym.remote.running import find_running_gym
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.environments.gym.servers import start_servers
from nemo_rl.errors import ComponentError, InputError, RolloutError
from nemo_rl.shipped import ROOT
from tests.rig.configs import make_children, make_config
from tests.rig.hosts import CLI, StubServers, free_port, is_open, noise, rollout, trainer
from tests.rig.launch import NOISE_GYM, Experiment
from tests.rig.scripted import PLAIN, scripted_judge

TOKEN = "made-up-host-token"
BENCHMARK = ROOT / "tools/benchmark"


@pytest.fixture
def hosted(monkeypatch):
    monkeypatch.setattr("nemo_rl.environments.gym.supervisor.start_servers", StubServers.start)

    @asynccontextmanager
    async def start(**gym):
        port = free_port()
        gym = {"url": f"http://127.0.0.1:{port}", "token": TOKEN, "config_paths": ["stub.yaml"], **gym}
        config = make_config({"env.name": "nemo_gym", "env.nemo_gym": gym})
        job = gym_host.GymHost(config, Redactor(config))

        async def work():  # not `execute`, which would take over this process's signals
            async with job.stack:
                await job.work()

        task = asyncio.create_task(work())
        try:
            async with asyncio.timeout(30):
                while not is_open(port):
                    await asyncio.sleep(0.01)
                yield SimpleNamespace(config=config, task=task, url=gym["url"])
        finally:
            await cancel([task])
        assert not is_open(port)

    return start


@pytest.mark.parametrize("listens_on", ["127.0.0.1", "0.0.0.0"])
async def test_a_rollout_goes_through_the_host_which_ends_with_its_trainer(hosted, listens_on):
    async with hosted() as host:
        async with trainer(host.config.changed({"policy.generation.gateway.host": listens_on})) as (env, served):
            await env.start()
            outcome = await env.run(rollout())
        assert outcome.turns == served.engine.turns and (outcome.reward, outcome.agent) == (noise("ok"), "stub agent")
        await asyncio.wait_for(host.task, 5)


async def test_the_hosts_gym_is_told_of_the_trainers_judge(hosted, monkeypatch):
    told = []

    async def start(config, model, children, stack):
        told.append(model.judge_keys)
        return await StubServers.start(config, model, children, stack)

    monkeypatch.setattr("nemo_rl.environments.gym.supervisor.start_servers", start)
    async with hosted() as host, trainer(host.config, judge=scripted_judge()[0]) as (env, served):
        await env.start()
    assert told == [{"base_url": f"{served.gateway.url}/judge/v1", "api_key": served.gateway.token, "model": "judge"}]


async def test_the_host_takes_the_first_address_of_the_gateway_that_it_can_reach():
    async with Server(web.Application()) as gateway:
        hello = SimpleNamespace(gateway_hosts=["127.0.0.2", None], gateway_port=gateway.port)
        assert await _find_gateway(hello, "127.0.0.1") == f"http://127.0.0.1:{gateway.port}"
    with pytest.raises(InputError, match=r"gateway\.host: .*127\.0\.0\.2.* or .*127\.0\.0\.1"):
        await _find_gateway(hello, "127.0.0.1")


@pytest.mark.parametrize(("token", "message"), [("another-token", "refuses it"), (None, "wants one")])
async def test_a_wrong_token_is_refused_at_once_and_does_not_end_the_host(hosted, token, message):
    async with hosted() as host:
        async with trainer(host.config.changed({"env.nemo_gym.token": token})) as (env, _):
            with pytest.raises(InputError, match=rf"env\.nemo_gym\.token: .*{message}"):
                await env.start()
        async with trainer(host.config) as (env, _):
            await env.start()
            assert (await env.run(rollout())).reward == noise("ok")


async def test_every_route_wants_the_token_and_a_bad_heartbeat_attaches_nobody(hosted):
    async with hosted() as host, aiohttp.ClientSession(host.url) as http:
        for path in ("/heartbeat", "/detach", "/agents/stub agent/run"):
            assert (await http.post(path)).status == 401
        headers = {TOKEN_HEADER: TOKEN, TRAINER_HEADER: "someone"}
        assert (await http.post("/heartbeat", data="{", headers=headers)).status == 400
        assert (await http.post("/detach", headers=headers)).status == 409


async def test_a_second_trainer_is_refused_and_the_first_goes_on(hosted):
    async with hosted() as host, trainer(host.config) as (env, _):
        await env.start()
        async with trainer(host.config) as (second, _):
            with pytest.raises(ComponentError, match="serves another trainer"):
                await second.start()
        await asyncio.sleep(0.3)
        assert (await env.run(rollout())).reward == noise("ok")


async def test_the_host_ends_when_no_trainer_comes(hosted):
    async with hosted(startup_timeout_s=0.5) as host:
        with pytest.raises(ComponentError, match="no trainer came"):
            await host.task


async def test_the_host_lives_as_long_as_the_heartbeat(hosted):
    async with hosted(heartbeat_timeout_s=1) as host, trainer(host.config) as (env, _):
        await env.start()
        await asyncio.sleep(1.5)
        assert not host.task.done()
        await cancel(env._gym.result().lifelines)
        with pytest.raises(ComponentError, match="sent no heartbeat"):
            await host.task


async def test_the_trainer_gives_up_a_host_that_has_gone_or_never_comes(hosted):
    async with hosted(heartbeat_timeout_s=0.5) as host, trainer(host.config) as (env, _):
        await env.start()
        await cancel([host.task])
        await asyncio.sleep(0.7)
        with pytest.raises(ComponentError, match=f"{host.url} was not heard .*heartbeat_timeout_s"):
            await env.run(rollout())
    for token in (TOKEN, None):
        changes = {"env.nemo_gym.startup_timeout_s": 0.2, "env.nemo_gym.token": token}
        async with trainer(host.config.changed(changes)) as (env, _):
            with pytest.raises(ComponentError, match=f"{host.url}.*startup_timeout_s"):
                await env.start()


async def test_failures_on_the_host_reach_the_trainer(hosted):
    async with hosted() as host, trainer(host.config) as (env, served):
        await env.start()
        with pytest.raises(RolloutError, match="on holiday") as failure:
            await env.run(rollout(do="raise"))
        assert served.gateway.token not in str(failure.value)
        with pytest.raises(RolloutError, match="restarted during the rollout"):
            await env.run(rollout(do="restart"))
        with pytest.raises(ComponentError, match="died 6 times"):
            await env.run(rollout(do="break"))


async def test_a_bad_gym_config_is_an_input_error_on_both_sides(hosted):
    async with hosted(config_paths=["gone.yaml"]) as host:
        async with trainer(host.config) as (env, _):
            with pytest.raises(InputError, match="Gym refuses its config"):
                await env.start()
        with pytest.raises(InputError, match="Gym refuses its config"):
            await host.task


@pytest.mark.parametrize(
    ("gym", "key"),
    [
        ({"token": TOKEN}, "token"),
        ({"url": "127.0.0.1:1", "token": TOKEN}, "url"),
        ({"url": "http://127.0.0.1:x", "token": TOKEN}, "url"),
        ({"heartbeat_timeout_s": 5}, "heartbeat_timeout_s"),
        ({"sandbox": {"image": "gym"}}, "sandbox"),
        ({"sandbox": {"url": "http://127.0.0.1:1"}}, "sandbox"),
        ({"sandbox": {"url": "http://127.0.0.1:1", "image": "gym"}, "url": "http://127.0.0.1:2"}, "sandbox.url"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(gym, key):
    settings = {"data.train.data_path": "rows", "env.name": "nemo_gym", "env.nemo_gym": {"config_paths": ["a"], **gym}}
    assert conflicts(make_config(settings))[0].startswith(f"env.nemo_gym.{key}: ")


@pytest.mark.slow
def test_a_step_is_trained_through_a_real_host_that_has_no_model_and_no_data(tmp_path, tiny_model):
    port = free_port()
    gym = {"root": BENCHMARK, "url": f"http://127.0.0.1:{port}", "token": "${oc.env:HOST_TOKEN}"}
    settings = {**NOISE_GYM, **{f"env.nemo_gym.{key}": value for key, value in gym.items()}, "grpo.max_num_steps": 1}
    run, env = Experiment(tmp_path, tiny_model, settings), {"HOST_TOKEN": TOKEN}
    absent = {"policy.model_name": tmp_path / "no-model", "data.train.data_path": tmp_path / "no-data.jsonl"}
    with run.start(absent, env, [*CLI, "gym-host"]) as host, run.start(env=env) as driver:
        assert driver.wait() == 0
        assert host.wait(20) == 0
    assert len(run.episodes()) == 8 and run.metrics[0]["train/grad_norm"] > 0 and not is_open(port)
    for episode in run.episodes():
        [segment] = episode["segments"]
        reply = [token for token, sampled in zip(segment["token_ids"], segment["sampled"], strict=True) if sampled]
        assert episode["reward"] == noise(PLAIN.decode(reply, skip_special_tokens=True))
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
async def test_a_running_gym_is_found_through_its_head_server_and_left_running(tmp_path):
    port = free_port()
    gateway = {"policy.generation.gateway.port": port, "policy.generation.gateway.token": TOKEN}
    model = ServedModel("tiny", f"http://127.0.0.1:{port}", TOKEN)
    gym = {"root": str(BENCHMARK), "config_paths": ["noise.yaml"]}
    config = make_config({"env.name": "nemo_gym", "env.nemo_gym": gym, "logger.log_dir": str(tmp_path)}, gateway)

    async def instances(_):
        specs = [server.spec for server in starting.result()._servers] if starting.done() else []
        return web.json_response(
            [{"process_name": s.name, "server_type": s.kind, "url": f"http://{s.host}:{s.port}"} for s in specs]
        )

    app = web.Application()
    app.router.add_get("/server_instances", instances)
    async with AsyncExitStack() as stack, Server(app) as head:
        starting = asyncio.create_task(start_servers(config.env.nemo_gym, model, make_children(config), stack))
        try:
            attached = config.changed({"env.nemo_gym.url": str(head.make_url("/"))})
            async with trainer(attached, gateway) as (env, served):
                await env.start()
                outcome = await env.run(rollout())
        finally:
            await cancel([starting])
        assert outcome.turns == served.engine.turns and (outcome.reward, outcome.agent) == (noise("ok"), "noise_agent")
        assert starting.result().healthy


async def test_a_running_gym_is_not_used_before_the_servers_that_it_lists_are_up():
    port = free_port()
    agent_url = f"http://127.0.0.1:{port}"
    asked = asyncio.Queue()

    async def instances(_):
        asked.put_nowait(None)
        return web.json_response([{"process_name": "agent", "server_type": "responses_api_agents", "url": agent_url}])

    app = web.Application()
    app.router.add_get("/server_instances", instances)
    async with Server(app) as head, aiohttp.ClientSession() as http:
        finding = asyncio.create_task(find_running_gym(str(head.make_url("/")), 30, http))
        for _ in range(2):
            await asked.get()
        assert not finding.done()
        async with Server(web.Application(), port=port):
            assert (await finding).agents == {"agent": [agent_url]}
