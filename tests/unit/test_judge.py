"""The judge behind the real gateway: on a scripted engine, or at a server elsewhere."""

import asyncio
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from nemo_rl.config.rules import conflicts
from nemo_rl.config.secrets import Redactor
from nemo_rl.environments.python.reward_pool import start_reward_pool
from nemo_rl.errors import RolloutError
from nemo_rl.gateway.sessions import ROLLOUT_KEY
from nemo_rl.judge import remote
from nemo_rl.judge.client import judge_client
from nemo_rl.types import Distribution, Generation, Outcome, Prompt, Rollout, Turn
from tests.rig.configs import make_children, make_config
from tests.rig.scripted import scripted_judge, serve, spell, user
from tests.unit.test_recording import hold_calls, playing

KEY = "the-judges-own-key"
ASK = {"model": "judge", "messages": [user("Good?")]}
YES = {"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "yes"}}]}


async def ask_and_hide_errors(served, **changes):
    """What a careless reward function does."""
    with served.judge_keys.issue() as access, suppress(openai.APIError):
        reply = await judge_client(access, is_async=True).chat.completions.create(**ASK | changes)
        return reply.choices[0].message.content


async def test_the_judge_answers_each_api_and_adds_no_turn():
    judge, engine = scripted_judge()
    engine.script.extend([spell("yes")] * 3)
    async with serve({"grpo.max_rollout_turns": 1}, judge=judge) as served:
        with playing(served) as agent:
            _, chat = await agent.post(ASK)
            _, response = await agent.post({"model": "judge", "input": "Good?"}, "/v1/responses")
            _, completion = await agent.post({"model": "any", "prompt": "Good?"}, "/judge/v1/completions")
            await agent.say("mine", [user("hi")])
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": "yes"}
    assert response["output"][0]["content"][0]["text"] == completion["choices"][0]["text"] == "yes"
    assert agent.session.turns() == served.engine.turns and len(served.engine.turns) == 1


async def test_the_judge_samples_as_each_call_asks(caplog):
    judge, engine = scripted_judge(max_new_tokens=2)
    async with serve(judge=judge) as served:
        await ask_and_hide_errors(served, max_tokens=1, temperature=0.5, top_p=0.9)
        assert "cut off" not in caplog.text
        await ask_and_hide_errors(served)
    assert [request.distribution for request in engine.requests] == [Distribution(0.5, 0.9), Distribution(0.0)]
    assert "cut off by judge.max_new_tokens" in caplog.text


async def test_a_functions_key_reaches_only_the_judge_and_only_during_its_call():
    async with serve(judge=scripted_judge()[0]) as served:

        async def status(path):
            headers = {"Authorization": f"Bearer {access['api_key']}"}
            async with served.http.post(path, json=ASK | {"model": "policy"}, headers=headers) as response:
                return response.status

        with served.judge_keys.issue() as access:
            assert (await status("/judge/v1/chat/completions"), await status("/v1/chat/completions")) == (200, 401)
        assert await status("/judge/v1/chat/completions") == 401


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"messages": [user("?" * 200)]}, "judge.max_total_sequence_length=100 leaves no room"),
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"timeout": 0.5}, "did not wait"),
    ],
)
async def test_a_failure_that_the_caller_hides_is_no_reward(changes, cause):
    judge, engine = scripted_judge(max_total_sequence_length=100)
    hold_calls(engine)
    async with serve(judge=judge) as served:
        with pytest.raises(RolloutError, match=cause):
            await ask_and_hide_errors(served, **changes)


async def test_without_a_judge_its_name_is_not_the_policys():
    async with serve() as served:
        with playing(served) as agent:
            assert (await agent.post(ASK))[0] == 424
    assert "set judge.model_name" in agent.session.judge_calls.failure and not served.engine.requests


async def test_a_failure_falls_on_the_rollout_that_is_named_or_else_on_all():
    async with serve(judge=scripted_judge(max_total_sequence_length=2)[0]) as served:
        rollout = Rollout(Prompt(0, {}, {}), 0, 0)
        with served.chat.session(rollout) as one, served.chat.session(rollout) as other:
            status, body = await served.post(ASK | {"metadata": {ROLLOUT_KEY: one.id}})
            assert status == 424 and "context length" not in str(body)  # Gym would score that.
            assert one.judge_calls.failure and not other.judge_calls.failure
            await served.post(ASK)
            assert "named no rollout" in other.judge_calls.failure


@asynccontextmanager
async def elsewhere(answers, **settings):
    """A gateway whose judge is a server that gives `answers` in turn. `received` has what that server got."""
    received = []

    async def answer(request):
        received.append((request.path_qs, request.headers["Authorization"], await request.json()))
        return await answers[len(received) - 1](request)

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.port}/v1/?version=2"
        config = make_config({"judge": {"model_name": "big", "url": url, "api_key": KEY, **settings}})
        async with aclosing(remote.RemoteJudge(config.judge, Redactor(config))) as judge, serve(judge=judge) as served:
            served.received = received
            yield served


def answering(status, body=YES, **headers):
    async def answer(_):
        return web.json_response(body, status=status, headers=headers)

    return answer


async def hanging_up(request):
    request.transport.close()
    return web.Response()


async def stalling(_):
    await asyncio.sleep(0.3)
    return web.json_response(YES)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def test_a_judge_elsewhere_is_tried_again_and_told_only_what_it_needs(short_pauses):
    answers = [answering(429, **{"Retry-After": "1"}), answering(500), answering(503), hanging_up, answering(200)]
    async with elsewhere(answers) as served:
        start = asyncio.get_running_loop().time()
        assert await ask_and_hide_errors(served, metadata={ROLLOUT_KEY: "some"}) == "yes"
        assert asyncio.get_running_loop().time() - start >= 1
    assert served.received == [("/v1/chat/completions?version=2", f"Bearer {KEY}", ASK | {"model": "big"})] * 5


@pytest.mark.parametrize(
    ("answer", "attempts", "cause"),
    [
        (answering(429), 3, "answered 429.*judge.max_retries=2"),
        (answering(502), 3, "answered 502"),
        (stalling, 3, "judge.timeout_s"),
        (answering(401, {"error": f"{KEY} is wrong"}), 1, r"answered 401.*\*\*\* is wrong"),
        (answering(200, {"error": {"message": "out of credit"}}), 1, "out of credit"),
    ],
)
async def test_a_judge_elsewhere_is_given_up_on(short_pauses, answer, attempts, cause):
    async with elsewhere([answer] * 9, max_retries=2, timeout_s=0.2 if answer is stalling else 30) as served:
        with pytest.raises(RolloutError, match=cause):
            await ask_and_hide_errors(served)
    assert len(served.received) == attempts


def test_the_key_of_a_judge_elsewhere_is_a_secret():
    config = make_config({"judge": {"model_name": "big", "url": "http://127.0.0.1:1/v1", "api_key": KEY}})
    assert Redactor(config).config()["judge"]["api_key"] == "***"


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        ({"url": "http://127.0.0.1:1"}, "judge.url: needs judge.model_name"),
        ({"model_name": "m", "api_key": "k"}, "judge.api_key: needs judge.url"),
        ({"model_name": "m", "url": "127.0.0.1:1"}, "judge.url: write http"),
        ({"model_name": "m", "url": "http://127.0.0.1:1", "temperature": 1}, "judge.temperature: cannot change"),
        ({"model_name": "m", "vllm_cfg": {"enforce_eager": True}}, "judge.vllm_cfg: needs"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(judge, message):
    config = make_config().model_validate({"judge": judge})
    assert any(conflict.startswith(message) for conflict in conflicts(config))


FORMS = """
import contextlib
ASK = {"model": "any", "messages": [{"role": "user", "content": "Good?"}]}
def own(text, row, judge):
    with contextlib.suppress(Exception):
        return len(judge.chat.completions.create(**ASK, **row).choices[0].message.content)
    return 0
async def verl(solution_str, ground_truth, judge):
    return len((await judge.chat.completions.create(**ASK)).choices[0].message.content)
def trl(completions, judge, **columns):
    return [len(judge.chat.completions.create(**ASK).choices[0].message.content) for _ in completions]
"""


@pytest.mark.slow
async def test_each_form_of_reward_function_gets_a_client(tmp_path):
    (tmp_path / "forms.py").write_text(FORMS)

    async def start(*names):
        functions = [f"{tmp_path}/forms.py:{name}" for name in names]
        config = make_config({"env.reward": functions, "logger.log_dir": str(tmp_path)})
        return await start_reward_pool(config.env, make_children(config), stack, {"judge": served.judge_keys.issue})

    async with serve(judge=scripted_judge()[0]) as served, AsyncExitStack() as stack:
        pool = await start("verl", "trl")
        rollout = Rollout(Prompt(0, {"answer": "1"}, {"input": []}), 0, 0)
        outcome = await pool.score_reply(rollout, Outcome([Turn([1], Generation([1], [0.0]))], 0.0, text=""))
        [outcome] = await outcome.score_group([outcome])
        assert outcome.rewards == {"verl": 2, "trl": 2}

        pool = await start("own")
        assert await pool.score("", Prompt(0, {}, {})) == 2
        with pytest.raises(RolloutError, match=r"a call to the judge failed.*top_logprobs"):
            await pool.score("", Prompt(0, {"top_logprobs": 3}, {}))
