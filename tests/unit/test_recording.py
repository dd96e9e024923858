"""What a rollout's key lets an agent do, and what the gateway records of it."""

import asyncio
import json
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from nemo_rl.gateway.sessions import ROLLOUT_HEADER, ROLLOUT_KEY
from nemo_rl.rollout.segments import to_segments
from nemo_rl.types import Prompt, Rollout
from tests.rig.models import make_tokenizer
from tests.rig.scripted import PLAIN, TOOLS, serve, spell, template, user
from tests.unit.test_routes import REPLAY, route_by_name

ODD_CALL = '<tool_call> {"arguments":{ "x" :1} ,  "name":"add"}</tool_call>'
HI = {"messages": [user("hi")]}


class Agent:
    """Calls the gateway with its rollout's key."""

    def __init__(self, served, session):
        self.served = served
        self.session = session

    async def post(self, body, path="/v1/chat/completions", **headers):
        headers["Authorization"] = f"Bearer {self.session.key}"
        async with self.served.http.post(path, json=body, headers=headers) as response:
            return response.status, await response.json()

    async def say(self, text, messages, **options):
        """The message that comes back when the engine spells `text`."""
        self.served.engine.script.append(spell(text))
        status, body = await self.post({"messages": messages, **options})
        assert status == 200, body
        return body["choices"][0]["message"]


@contextmanager
def playing(served, seed=0):
    with served.chat.session(Rollout(Prompt(0, {}, {}), group=7, seed=seed), with_key=True) as session:
        yield Agent(served, session)


def hold_calls(engine):
    """Returns a queue that gets the task of each call at the engine, and the event that lets them go on."""
    arrived = asyncio.Queue()
    release = asyncio.Event()

    async def gate():
        arrived.put_nowait(asyncio.current_task())
        await release.wait()

    engine.gate = gate
    return arrived, release


def checked_segments(session, turns):
    """The session's segments, which train each token of `turns` once, after just the tokens that the engine had."""
    segments = to_segments(session.turns())
    sampled = Counter(
        (*turn.prompt_ids, *turn.generation.token_ids[: n + 1], logprob)
        for turn in turns
        for n, logprob in enumerate(turn.generation.logprobs)
    )
    trained = Counter((*s.token_ids[: n + 1], s.logprobs[n]) for s in segments for n in s.sampled.nonzero()[0])
    assert trained == sampled
    return segments


async def branch(agent):
    """Calls a tool, asks two questions after the answer, and goes on with the first of them."""
    messages = [user("go")]
    called = await agent.say(f"<think>ab</think>{ODD_CALL}", messages, tools=TOOLS)
    messages += [called, {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "2"}]
    messages.append(await agent.say("<think>so</think>ab", messages, tools=TOOLS))
    left = await agent.say("<think>l</think>ab left", [*messages, user("left")], tools=TOOLS)
    await agent.say("ab right", [*messages, user("right")], tools=TOOLS)
    await agent.say("ab end", [*messages, user("left"), left, user("more")], tools=TOOLS)


@pytest.mark.parametrize(("name", "replies_by_segment"), [(None, [4, 1]), ("forgetful", [2, 1, 1, 1])])
async def test_branches_are_found_by_their_messages_and_each_reply_is_trained_once(name, replies_by_segment):
    async with serve(tokenizer=name and make_tokenizer(template(name))) as served:
        with playing(served) as agent:
            await branch(agent)
    segments = checked_segments(agent.session, served.engine.turns)
    assert [PLAIN.decode(s.token_ids[s.sampled]).count("<|im_end|>") for s in segments] == replies_by_segment
    assert [PLAIN.decode(s.token_ids).count("<think>ab") for s in segments[1:]] == ([0, 0, 0] if name else [1])


async def test_branches_keep_the_routes_of_the_calls_that_computed_them():
    async with serve(REPLAY) as served:
        route_by_name(served.engine)
        with playing(served) as agent:
            await branch(agent)
    trunk, side = to_segments(agent.session.turns())
    for segment, calls in ((trunk, [1, 2, 3, 5]), (side, [1, 2, 4])):
        assert segment.routes[:, 0, 0].tolist() == segment.token_ids[:-1].tolist()
        assert list(dict.fromkeys(segment.routes[:, 0, 2])) == calls


async def test_a_client_that_drops_the_thinking_gets_a_prompt_without_it():
    async with serve() as served:
        with playing(served) as agent:
            reply = await agent.say("<think>SECRET</think>ab", [user("go")])
            assert reply.keys() == {"role", "content", "reasoning_content"}
            await agent.say("two", [user("go"), {"role": "assistant", "content": reply["content"]}, user("more")])
    _, second = checked_segments(agent.session, served.engine.turns)
    assert "SECRET" not in PLAIN.decode(second.token_ids)


async def test_a_conversation_that_ends_with_the_models_own_reply_gets_a_new_turn():
    async with serve() as served:
        with playing(served) as agent:
            messages = [user("go")]
            for text in ("ab", "two", "three"):
                messages.append(await agent.say(text, messages))
    [segment] = checked_segments(agent.session, served.engine.turns)
    assert PLAIN.decode(segment.token_ids).count("<|im_start|>assistant") == 3


async def test_the_same_call_twice_gives_two_replies_and_either_can_be_continued():
    async with serve() as served:
        with playing(served) as agent:
            first, _ = [await agent.say(text, [user("go")]) for text in ("ab one", "ab two")]
            await agent.say("three", [user("go"), first, user("more")])
    segments = checked_segments(agent.session, served.engine.turns)
    assert [PLAIN.decode(s.token_ids[s.sampled], skip_special_tokens=True) for s in segments] == [
        "ab onethree",
        "ab two",
    ]


async def test_a_raw_prompt_is_spliced_on_the_reply_that_it_repeats():
    async with serve() as served:
        with playing(served) as agent:
            for prompt in ("Q:", "Q:abab Q:", "Q:abab Q:abab!"):
                served.engine.script.append(spell("abab", stop=False))
                assert (await agent.post({"prompt": prompt}, "/v1/completions"))[0] == 200
    [segment] = checked_segments(agent.session, served.engine.turns)
    assert segment.token_ids.tolist() == spell("Q:abab Q:abab!abab", stop=False)


@pytest.mark.parametrize(("sampled", "stop"), [(spell("abab"), None), (spell("ababXY!", stop=False), "XY")])
async def test_a_raw_reply_keeps_its_ids_though_the_client_never_saw_what_ended_it(sampled, stop):
    async with serve() as served:
        with playing(served) as agent:
            served.engine.script.append(sampled)
            _, first = await agent.post({"prompt": "Q:", "stop": stop}, "/v1/completions")
            await agent.post({"prompt": f"Q:{first['choices'][0]['text']} Q:"}, "/v1/completions")
    assert served.engine.requests[1].prompt_ids == spell("Q:abab Q:", stop=False)


@pytest.mark.parametrize("earlier", ["a", "ab " * 100 + "a", "ab " * 100 + "\u00e9" * 40, "ab" * 100])
async def test_a_raw_prompt_that_grows_without_the_reply_is_tokenized_as_a_whole_would_be(earlier):
    prompts = [earlier, earlier, earlier + "b ab", earlier + "b aba", earlier + "b abab"]
    async with serve() as served:
        with playing(served) as agent:
            for prompt in prompts:
                await agent.post({"prompt": prompt}, "/v1/completions")
    assert [request.prompt_ids for request in served.engine.requests] == list(map(PLAIN.encode, prompts))


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"messages": [{"role": "nobody"}]}', b'{"messages": ["\xff"]}'])
async def test_a_request_that_cannot_be_read_is_its_rollouts_error(body):
    async with serve() as served:
        with playing(served) as agent:
            key = {"Authorization": f"Bearer {agent.session.key}"}
            async with served.http.post("/v1/chat/completions", data=body, headers=key) as response:
                assert response.status == 400
                assert (await response.json())["error"]["message"] in agent.session.error


async def test_seeds_follow_the_rollout_and_the_call_in_whatever_order_calls_arrive():
    async def seeds(rollout_seed, questions):
        served.engine.requests.clear()
        with playing(served, rollout_seed) as agent:
            for question in questions:
                await agent.say("ok", [user(question)])
        assert {request.group for request in served.engine.requests} == {7}
        return {(tuple(request.prompt_ids), request.seed) for request in served.engine.requests}

    async with serve() as served:
        first = await seeds(1, "xxy")
        assert first == await seeds(1, "yxx")
        assert len({seed for _, seed in first | await seeds(2, "xxy")}) == 6


async def test_parallel_calls_cannot_pass_the_turn_limit():
    async with serve({"grpo.max_rollout_turns": 3}) as served, asyncio.timeout(30):
        _, release = hold_calls(served.engine)
        with playing(served) as agent:
            calls = [asyncio.create_task(agent.post({"messages": [user(str(n))]})) for n in range(4)]
            status, refusal = await next(asyncio.as_completed(calls))
            release.set()
            statuses = sorted(status for status, _ in await asyncio.gather(*calls))
    assert (status, refusal["error"]["code"], statuses) == (400, "context_length_exceeded", [200, 200, 200, 400])
    assert len(checked_segments(agent.session, served.engine.turns)) == 3
    assert agent.session.truncated


async def test_calls_go_on_after_a_cut_reply_and_after_an_overflow():
    async with serve({"policy.generation.max_new_tokens": 4}) as served:
        with playing(served) as agent:
            cut = await agent.say("ababab", [user("go")])
            assert agent.session.truncated
            assert (await agent.post({"messages": [user("go"), cut, user("x" * 5000)]}))[0] == 400
            await agent.say("ok", [user("go"), cut, user("more")])
    assert len(checked_segments(agent.session, served.engine.turns)) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_an_abandoned_call_is_aborted_and_costs_no_turn(stream):
    async with serve({"grpo.max_rollout_turns": 1}) as served, asyncio.timeout(30):
        arrived, release = hold_calls(served.engine)
        with playing(served) as agent:
            call = asyncio.create_task(agent.post({**HI, "stream": stream}))
            at_engine = await arrived.get()
            call.cancel()
            await asyncio.wait([at_engine])
            assert at_engine.cancelled()
            release.set()
            await agent.say("kept", [user("again")])
    assert (len(agent.session.turns()), agent.session.text, agent.session.truncated) == (1, "kept", False)


async def test_a_reply_is_not_trained_if_the_connection_is_lost_as_it_is_sampled():
    async def lose_connection():
        [connection] = served.server._runner.server.connections
        connection.transport.close()
        lost.set_result(asyncio.current_task())

    lost = asyncio.Future()
    async with serve() as served, asyncio.timeout(30):
        served.engine.gate = lose_connection
        with playing(served) as agent:
            await asyncio.gather(agent.post({**HI, "max_tokens": 1}), return_exceptions=True)
            await asyncio.wait([await lost])
    assert (len(served.engine.turns), agent.session.turns(), agent.session.truncated) == (1, [], False)


async def test_a_child_process_plays_with_the_key():
    program = (
        "import http.client, sys\n"
        "connection = http.client.HTTPConnection(sys.argv[1])\n"
        "connection.request('POST', '/v1/chat/completions', sys.argv[3], {'Authorization': 'Bearer ' + sys.argv[2]})\n"
        "connection.getresponse().read()"
    )
    async with serve() as served:
        with playing(served) as agent:
            body = {"messages": [user("go"), await agent.say("ab", [user("go")]), user("more")]}
            arguments = (served.gateway.url.removeprefix("http://"), agent.session.key, json.dumps(body))
            child = await asyncio.create_subprocess_exec(sys.executable, "-c", program, *arguments)
            assert await child.wait() == 0
    assert len(served.engine.turns) == 2
    assert len(checked_segments(agent.session, served.engine.turns)) == 1


async def test_a_key_adds_turns_to_its_own_rollout_whatever_the_call_names():
    async with serve() as served:
        with playing(served) as agent, playing(served) as other, served.chat.session(Rollout(None, 0, 0)) as gym:
            for name in (other.session.id, gym.id):
                assert (await agent.post({**HI, "metadata": {ROLLOUT_KEY: name}}))[0] == 200
                assert (await agent.post(HI, **{ROLLOUT_HEADER: name}))[0] == 200
            assert (await served.post({**HI, "metadata": {ROLLOUT_KEY: other.session.id}}))[0] == 400
    assert [len(session.turns()) for session in (agent.session, other.session, gym)] == [4, 0, 0]


async def test_a_key_dies_with_its_rollout():
    async with serve() as served:
        with playing(served) as agent:
            assert (await agent.post(HI, "/tokenize"))[0] == 200
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/completions", "/tokenize"):
            assert (await agent.post(HI, path))[0] == 401
    assert not served.engine.requests


async def test_a_call_whose_body_arrives_after_its_rollout_has_ended_is_refused():
    async def body():
        yield b" "
        await asyncio.sleep(0.1)
        rollout.__exit__(None, None, None)
        yield json.dumps(HI).encode()

    async with serve() as served:
        rollout = playing(served)
        agent = rollout.__enter__()
        headers = {"Authorization": f"Bearer {agent.session.key}"}
        async with served.http.post("/v1/chat/completions", data=body(), headers=headers) as response:
            assert response.status in (400, 401)
    assert (served.engine.requests, agent.session.turns()) == ([], [])
