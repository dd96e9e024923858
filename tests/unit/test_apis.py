"""The three APIs, as the `openai` client sees them. It checks every body and every event against its own types."""

import openai
import pytest

from nemo_rl.rollout.segments import to_segments
from nemo_rl.types import StopStrings
from tests.rig.scripted import PLAIN, TOOLS, rollout_client, serve, spell, user

CALL = '<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>'
EVERYTHING = f"<think>hm</think>Adding é.{CALL}{CALL}"
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"], "strict": False}]
ASK = {"model": "any", "messages": [user("hi")]}


@pytest.fixture
async def served():
    async with serve({"grpo.max_rollout_turns": 5}) as served:
        yield served


@pytest.fixture
async def client(served):
    async with rollout_client(served) as client:
        yield client


def calls_of(message):
    return [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]


async def test_a_chat_stream_adds_up_to_the_whole_completion(served, client):
    served.engine.script.extend([spell(EVERYTHING), spell("two")] * 2)
    options = {**ASK, "tools": [{**TOOLS[0], "function": {**TOOLS[0]["function"], "strict": True}}], "n": 2}
    whole = await client.chat.completions.create(**options, logprobs=True)
    async with client.chat.completions.stream(**options, logprobs=True, stream_options={"include_usage": True}) as s:
        streamed = await s.get_final_completion()
    for completion in (whole, streamed):
        first, second = completion.choices
        assert (first.message.reasoning_content, first.message.content) == ("hm", "Adding é.")
        assert calls_of(first.message) == [("call_1_0", "add", '{"x": 1}'), ("call_1_1", "add", '{"x": 1}')]
        assert (first.finish_reason, second.finish_reason, second.message.content) == ("tool_calls", "stop", "two")
        assert [entry.token for entry in second.logprobs.content] == [f"token_id:{token}" for token in spell("two")]
        assert completion.usage.completion_tokens == len(spell(EVERYTHING) + spell("two"))
    assert client.session.turns() == served.engine.turns


async def test_n_replies_have_seeds_of_their_own_and_use_one_turn(served, client):
    completion = await client.chat.completions.create(**ASK, n=8, seed=1)
    assert [choice.index for choice in completion.choices] == list(range(8))
    assert len({request.seed for request in served.engine.requests}) == 8
    assert (client.session.calls, len(client.session.turns())) == (1, 8)


async def test_a_stream_that_is_refused_gets_its_status(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.chat.completions.create(model="any", messages=[user("x" * 5000)], stream=True)
    assert refusal.value.code == "context_length_exceeded"


async def test_fields_that_change_nothing_change_nothing(served, client):
    common = {"user": "u", "store": True, "prompt_cache_key": "k", "safety_identifier": "s", "service_tier": "auto"}
    await client.chat.completions.create(**ASK)
    await client.chat.completions.create(**ASK, **common, reasoning_effort="low", verbosity="low", modalities=["text"])
    await client.responses.create(
        model="any",
        input="hi",
        **common,
        reasoning={"effort": "low", "summary": "auto"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content"],
        truncation="disabled",
        max_tool_calls=3,
    )
    of_vllm = {"skip_special_tokens": True, "ignore_eos": False, "stop_token_ids": []}
    await client.chat.completions.create(**ASK, functions=[], function_call="none", extra_body=of_vllm)
    assert len({(tuple(each.prompt_ids), each.max_tokens, each.grammar) for each in served.engine.requests}) == 1


async def test_reasoning_effort_reaches_a_template_that_reads_it():
    template = "{{ reasoning_effort }}:{% for message in messages %}{{ message.content }}{% endfor %}"
    async with serve({"policy.tokenizer.chat_template": template}) as served, rollout_client(served) as client:
        await client.chat.completions.create(**ASK, reasoning_effort="high")
        await client.responses.create(model="any", input="hi", reasoning={"effort": "low"})
    assert [PLAIN.decode(request.prompt_ids) for request in served.engine.requests] == ["high:hi", "low:hi"]


async def test_only_allowed_tools_are_read_as_calls(served, client):
    other = {"type": "function", "function": {"name": "other"}}
    served.engine.script.append(spell(CALL))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    completion = await client.chat.completions.create(**ASK, tools=[*TOOLS, other], tool_choice=choice)
    assert completion.choices[0].message.content == CALL


async def respond(client, streamed, **options):
    if not streamed:
        return await client.responses.create(model="any", **options)
    async with client.responses.stream(model="any", **options) as stream:
        events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("stored", [False, True])
async def test_a_conversation_of_responses_has_the_ids_of_the_same_chat(served, client, streamed, stored):
    served.engine.script.extend([spell(f"Adding ab.{CALL}{CALL}"), spell("two")] * 2)
    options = {"instructions": "Be brief.", "tools": FLAT_TOOLS}
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}]
    first = await respond(client, streamed, input=asked, **options)
    assert [item.type for item in first.output] == ["message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "2"} for call in first.output[1:]]
    more = {"previous_response_id": first.id, "input": results} if stored else {"input": asked + first.output + results}
    assert (await respond(client, streamed, **more, **options)).output_text == "two"
    assert len(to_segments(client.session.turns())) == 1

    async with rollout_client(served) as chatting:
        messages = [{"role": "system", "content": "Be brief."}, user("hi")]
        tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": False}}]
        reply = (await chatting.chat.completions.create(model="any", messages=messages, tools=tools)).choices[0].message
        messages += [reply, *({"role": "tool", "tool_call_id": call.id, "content": "2"} for call in reply.tool_calls)]
        await chatting.chat.completions.create(model="any", messages=messages, tools=tools)
    prompts = [request.prompt_ids for request in served.engine.requests]
    assert prompts[:2] == prompts[2:]


@pytest.mark.parametrize("streamed", [False, True])
async def test_thinking_is_an_item_that_can_be_sent_back(served, client, streamed):
    served.engine.script.append(spell(EVERYTHING))
    first = await respond(client, streamed, input="hi", tools=FLAT_TOOLS)
    assert [part.text for part in first.output[0].content] == ["hm"]
    assert first.usage.output_tokens_details.reasoning_tokens == len("<think>hm</think>")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "2"}
    await respond(client, streamed, input=[user("hi"), *first.output, result], tools=FLAT_TOOLS)
    await respond(client, streamed, input=[result], previous_response_id=first.id, tools=FLAT_TOOLS)
    _, sent_back, stored = served.engine.requests
    assert sent_back.prompt_ids == stored.prompt_ids
    assert PLAIN.decode(stored.prompt_ids).count("<|im_start|>assistant") == 2


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_response_that_is_cut_off_is_incomplete(client, streamed):
    response = await respond(client, streamed, input="hi", max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, client.session.truncated) == ("o", True)


async def test_a_previous_response_is_known_only_to_its_own_rollout_and_only_if_stored(served, client):
    stored = await client.responses.create(model="any", input="secret")
    unstored = await client.responses.create(model="any", input="hi", store=False)
    async with rollout_client(served) as other:
        for asker, response in [(other, stored), (client, unstored)]:
            with pytest.raises(openai.BadRequestError, match="previous_response_id"):
                await asker.responses.create(model="any", input="and?", previous_response_id=response.id)
    assert (await served.post({"input": "and?", "previous_response_id": stored.id}, "/v1/responses"))[0] == 400
    assert len(served.engine.requests) == 2


async def test_two_responses_can_branch_from_one_whose_instructions_they_do_not_inherit(served, client):
    first = await client.responses.create(model="any", input="hi", instructions="Be brief.")
    for text in ("left", "right"):
        await client.responses.create(model="any", input=text, previous_response_id=first.id)
        messages = [user("hi"), {"role": "assistant", "content": "ok"}, user(text)]
        wanted = PLAIN.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert PLAIN.decode(served.engine.requests[-1].prompt_ids) == wanted


@pytest.mark.parametrize("prompt", ["1 2", ["1 2"], PLAIN.encode("1 2"), [PLAIN.encode("1 2")]])
async def test_a_completion_continues_its_prompt_as_it_is(served, client, prompt):
    served.engine.script.extend([spell(" 3 4 5"), spell(" <think>")] * 2)
    options = {"model": "any", "prompt": prompt, "n": 2, "stop": " 5", "logprobs": 0}
    whole = (await client.completions.create(**options)).choices
    streamed = [chunk.choices[0] async for chunk in await client.completions.create(**options, stream=True)]
    for choices in (whole, streamed):
        assert [(choice.text, choice.finish_reason) for choice in choices] == [(" 3 4", "stop"), (" <think>", "stop")]
    assert whole[0].logprobs.token_logprobs == client.session.turns()[0].generation.logprobs
    for request in served.engine.requests:
        assert (request.prompt_ids, request.stop) == (PLAIN.encode("1 2"), StopStrings((" 5",)))


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
PREFILL = [user("hi"), {"role": "assistant", "content": "{"}]
REFUSED = [
    ("responses", {}, "input"),
    ("responses", {"input": [IMAGE]}, "only text"),
    ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
    ("responses", {"input": [7]}, "input"),
    ("responses", {"input": "hi", "tools": [{"type": "web_search"}]}, "tools"),
    ("responses", {"input": "hi", "background": True}, "background"),
    ("responses", {"input": "hi", "truncation": "auto"}, "truncation"),
    ("responses", {"input": "hi", "conversation": "c"}, "conversation"),
    ("responses", {"input": "hi", "text": {"format": {"type": "json_schema"}}}, "schema is missing"),
    ("completions", {"prompt": ["a", "b"]}, "only one prompt"),
    ("completions", {"prompt": ""}, "empty"),
    ("completions", {"prompt": [999]}, "vocabulary"),
    ("completions", {"prompt": "a", "echo": True}, "echo"),
    ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("completions", {"prompt": "a", "logprobs": 1}, "logprobs"),
    ("chat/completions", {**ASK, "tools": TOOLS, "tool_choice": {"type": "function", "name": "sub"}}, "tool_choice"),
    ("chat/completions", {**ASK, "tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice"),
    ("chat/completions", {**ASK, "response_format": {"type": "yaml"}}, "response_format"),
    ("chat/completions", {"messages": PREFILL, "response_format": {"type": "json_object"}}, "response_format"),
]


async def test_what_cannot_be_honoured_is_refused_by_name(served):
    for path, body, name in REFUSED:
        status, reply = await served.post(body, f"/v1/{path}")
        assert status == 400, body
        assert name in reply["error"]["message"]
    assert not served.engine.requests
