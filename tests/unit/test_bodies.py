"""Reading only what is new in a request gives what reading all of it does."""

import json
import random

import orjson
import pytest

from nemo_rl.gateway.apis.response_items import ItemReader, as_messages
from nemo_rl.gateway.apis.responses import ResponseRequest
from nemo_rl.gateway.bodies import BodyParser

ITEMS = [
    {"role": "user", "content": 'a "],\\\u00e9'},
    {"role": "assistant", "content": "b"},
    {"type": "reasoning", "summary": [{"text": "c"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}", "extra": True},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}", "extra": 1},
    {"type": "function_call_output", "call_id": "1", "output": "d"},
]


def test_conversations_that_grow_and_branch_are_read_as_if_anew():
    rng = random.Random(0)
    parser = BodyParser()
    reader = ItemReader()
    items = []
    for _ in range(500):
        kept = len(items) if rng.random() < 0.7 else rng.randint(0, len(items))
        items = items[:kept] + rng.choices(ITEMS, k=rng.randint(0, 3))
        body = json.dumps({"input": items, "seed": kept}, indent=1 if rng.random() < 0.1 else None).encode()
        parsed = parser.parse(body)
        assert repr(parsed) == repr(json.loads(body))
        assert reader.read(parsed["input"]) == as_messages(ResponseRequest(input=items).input)


def test_what_a_request_repeats_is_not_parsed_again():
    parser = BodyParser()
    [first], [again, _] = (parser.parse(orjson.dumps({"messages": ITEMS[:count]}))["messages"] for count in (1, 2))
    assert again is first


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b'{"input": [1,]}',
        b'{"input": ["\xff"]}',
        b'{"\xff": 1}',
        b'{"input": ["\\ud800"]}',
        b'{"a":' + b"[" * 10**5,
    ],
    ids=range(6),
)
def test_what_is_not_json_is_refused_in_the_same_way(body):
    with pytest.raises(orjson.JSONDecodeError):
        BodyParser().parse(body)
