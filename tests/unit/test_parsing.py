import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.gateway.parsing import TOOL_FORMATS, Reply, ToolCall, parse, tool_format_of
from tests.rig.models import TEMPLATE
from tests.rig.scripted import template

TOOLS = {"add": {"properties": {"x": {"type": "integer"}}}, "note": {}}
HERMES, XML = TOOL_FORMATS["hermes"], TOOL_FORMATS["qwen3_xml"]
ADD = ToolCall("add", {"x": 1})
every_format = pytest.mark.parametrize("kind", TOOL_FORMATS)


def write(kind, *calls):
    if kind == "llama3_json":
        return "; ".join(json.dumps({"name": call.name, "parameters": call.arguments}) for call in calls)
    bodies = [json.dumps(vars(call)) if kind == "hermes" else write_xml(call) for call in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def write_xml(call):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in call.arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={call.name}>\n{parameters}</function>"


names = st.text("abc_1", min_size=1, max_size=4)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = leaves | st.lists(leaves, max_size=3) | st.dictionaries(st.text(max_size=3), leaves, max_size=3)
PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=add>", "</function>", "<parameter=x>"),
    *("</parameter>", '{"name": "add"', ', "arguments": ', "{", "}", "[", '"', ";", "\n", "NaN", "\\ud800"),
    *(write(kind, call) for kind in TOOL_FORMATS for call in (ADD, ToolCall("seed_session", {}))),
]


@every_format
@given(st.lists(st.dictionaries(names, values, max_size=3), min_size=1, max_size=3), st.none() | st.text("ab \n{"))
def test_written_calls_are_read_back(kind, all_arguments, thought):
    calls = tuple(ToolCall(f"tool{n}", arguments) for n, arguments in enumerate(all_arguments))
    tools = {
        call.name: {"properties": {k: {"type": "string"} if type(v) is str else {} for k, v in call.arguments.items()}}
        for call in calls
    }
    text = ("" if thought is None else f"<think>{thought}</think>\n\n") + write(kind, *calls)
    assert parse(text, tools, TOOL_FORMATS[kind]) == Reply("", thought, calls)


@every_format
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_any_text_gives_declared_calls_or_stays_whole(kind, text):
    reply = parse(text, TOOLS, TOOL_FORMATS[kind], parse_reasoning=False)
    assert {call.name for call in reply.tool_calls} <= TOOLS.keys()
    assert reply.tool_calls or reply.content == text
    assert parse(text, {}, TOOL_FORMATS[kind], parse_reasoning=False) == Reply(text)


@every_format
def test_a_call_cut_off_anywhere_stays_text(kind):
    whole = write(kind, ADD)
    for end in range(len(whole)):
        assert parse(whole[:end], TOOLS, TOOL_FORMATS[kind]) == Reply(whole[:end])


@pytest.mark.parametrize("kind", ["hermes", "llama3_json"])
@pytest.mark.parametrize(
    "body",
    [
        '{"name": "seed_session", "arguments": {}}',
        '{"name": ["add"], "arguments": {}}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "arguments": {"x": 1,}}',
        '{"name": "add", "arguments": {"x": NaN}}',
        '{"name": "add", "arguments": {"x": 1e999}}',
        '{"name": "add", "arguments": {"x": "\\ud800"}}',
        '{"name": "add", "arguments": {}} and more',
        pytest.param('{"name": "add", "arguments": {"x": ' + "9" * 5000 + "}}", id="endless number"),
        pytest.param('{"name": "add", "arguments": {"x": ' + "[" * 50_000 + "]" * 50_000 + "}}", id="endless depth"),
    ],
)
def test_a_malformed_or_undeclared_json_call_stays_text(kind, body):
    text = f"<tool_call>{body}</tool_call>" if kind == "hermes" else body
    assert parse(text, TOOLS, TOOL_FORMATS[kind]) == Reply(text)


@pytest.mark.parametrize(
    ("kind", "broken"),
    [
        ("hermes", '<tool_call>{"name": "add", "arguments": {"x": "</tool_call>'),
        ("qwen3_xml", "<tool_call><function=add><parameter=x>5</function></tool_call>"),
        ("qwen3_xml", "<tool_call><function=add><parameter=x>5<parameter=y>6</parameter></function></tool_call>"),
        ("qwen3_xml", "<tool_call><function=seed_session></function></tool_call>"),
    ],
)
def test_a_bad_call_does_not_swallow_the_next(kind, broken):
    assert parse(f"So: {broken}\n{write(kind, ADD)}", TOOLS, TOOL_FORMATS[kind]) == Reply(f"So: {broken}", None, (ADD,))


@pytest.mark.parametrize("text", ["Try {}", "Either {{}}; {}", "{}; or not"])
def test_bare_json_amid_prose_is_no_call(text):
    text = text.format(write("llama3_json", ADD))
    assert parse(text, TOOLS, TOOL_FORMATS["llama3_json"]) == Reply(text)


def test_markup_inside_a_json_string_is_an_argument():
    call = ToolCall("note", {"text": write("hermes", ADD)})
    assert parse(write("hermes", call), TOOLS, HERMES) == Reply("", None, (call,))


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "null"}, {"type": "string"}]}, "7", "7"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1]", [1]),
        (True, "7", "7"),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(schema, written, value):
    reply = parse(write("qwen3_xml", ToolCall("add", {"x": written})), {"add": {"properties": {"x": schema}}}, XML)
    assert reply.tool_calls == (ToolCall("add", {"x": value}),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>hm</think>yes", Reply("yes", "hm")),
        ("hm</think>yes", Reply("yes", "hm")),
        ("<think></think>", Reply("", "")),
        ("<think>hm", Reply("<think>hm")),
        ("so <think>hm</think>yes", Reply("so <think>hm</think>yes")),
        ("<think>a</think>b</think>c", Reply("b</think>c", "a")),
    ],
)
def test_a_leading_thought_is_split_off(text, expected):
    assert parse(text, {}, HERMES) == expected


@every_format
@pytest.mark.parametrize("text", ["<think>{}</think>done", "<think>{}", "{}</think>"])
def test_a_call_inside_a_thought_is_no_call(kind, text):
    assert parse(text.format(write(kind, ADD)), TOOLS, TOOL_FORMATS[kind]).tool_calls == ()


@every_format
@pytest.mark.parametrize(
    "unit",
    [
        *("<think>", "<tool_call>", '<tool_call>{"', "<tool_call><function=add><parameter=x>", "};{", '{"a":', " "),
        *("} ", "x" * 100 + write("hermes", ADD), write("llama3_json", ADD) + ";"),
    ],
)
def test_a_model_stuck_in_a_loop_is_parsed_in_linear_time(kind, unit):
    text, start = unit * (500_000 // len(unit)), time.process_time()
    parse(text, TOOLS, TOOL_FORMATS[kind])
    assert time.process_time() - start < 1


def test_the_format_is_read_off_the_template():
    sources = [TEMPLATE, template("one_call"), "<tool_call><function={{ name }}>"]
    assert [tool_format_of(source) for source in sources] == ["hermes", "llama3_json", "qwen3_xml"]
