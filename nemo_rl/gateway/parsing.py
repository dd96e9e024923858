"""Think blocks and tool calls in a model's text. Nothing here raises: what does not parse stays text."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_rl.types import Json

type Tools = Mapping[str, Json]  # each declared tool's JSON schema, by name

MARKUP = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})  # kept in the text even if special
_DECODER = json.JSONDecoder()
_MAX_BAD_CALLS = 32  # Each can cost a pass over the text, and a model in a loop writes thousands.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()


class ToolFormat(Protocol):
    """How one family of models writes a call."""

    example: str  # a call of NAME with no arguments
    opening: re.Pattern[str]
    amid_text: bool  # whether a reply may hold anything beside its calls

    def read(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        """The call that follows an opening at `start`, and its end. Raises ValueError if there is none."""


class Hermes:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes, Qwen2.5 and Qwen3 write it."""

    example = '<tool_call>\n{"name": "NAME", "arguments": {}}\n</tool_call>'
    opening = re.compile(r"<tool_call>\s*")
    amid_text = True
    _closing = re.compile(r"\s*</tool_call>")

    def read(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        value, end = _DECODER.raw_decode(text, start)
        return _from_json(value), _expect(self._closing, text, end).end()


class Llama3Json:
    """The whole reply is `{"name": ..., "parameters": {...}}`, or several with semicolons between."""

    example = '{"name": "NAME", "parameters": {}}'
    opening = re.compile(r"\A\s*(?=\{)|(?<=\})\s*;\s*(?=\{)")
    amid_text = False

    def read(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        value, end = _DECODER.raw_decode(text, start)
        return _from_json(value), end


class Qwen3Xml:
    """`<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`, from Qwen3-Coder on."""

    example = "<tool_call>\n<function=NAME>\n</function>\n</tool_call>"
    opening = re.compile(r"<tool_call>\s*")
    amid_text = True
    _function = re.compile(r"<function=([^<>\s]+)>")
    _parameter = re.compile(r"\s*<parameter=([^<>\s]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.DOTALL)
    _closing = re.compile(r"\s*</function>\s*</tool_call>")

    def read(self, text: str, start: int, tools: Tools) -> tuple[ToolCall, int]:
        function = _expect(self._function, text, start)
        arguments, end = {}, function.end()
        while parameter := self._parameter.match(text, end):
            key, value, end = parameter[1], parameter[2], parameter.end()
            arguments[key] = self._typed(value, tools.get(function[1], {}), key)
        return ToolCall(function[1], arguments), _expect(self._closing, text, end).end()

    @staticmethod
    def _typed(value: str, schema: Json, key: str) -> Any:
        """Values are bare text, so only the tool's schema can tell 7 from "7"."""
        try:
            declared = schema["properties"][key]
            kinds = [option.get("type") for option in declared.get("anyOf", [declared])]
            if any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds):
                return value
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
        except (LookupError, TypeError, AttributeError, ValueError):
            return value


TOOL_FORMATS: Mapping[str, ToolFormat] = {"hermes": Hermes(), "qwen3_xml": Qwen3Xml(), "llama3_json": Llama3Json()}


def tool_format_of(template: str) -> str:
    if "<function=" in template:
        return "qwen3_xml"
    return "llama3_json" if "ipython" in template and "<tool_call>" not in template else "hermes"


def parse(text: str, tools: Tools, tool_format: ToolFormat, parse_reasoning: bool = True) -> Reply:
    # Some templates open the think block themselves, so only its end is sure to be in the reply.
    thought, end, rest = text.partition("</think>")
    if not end:  # A call inside a thought, even an unfinished one, is not a call.
        thought, rest = (text, "") if text.lstrip().startswith("<think>") else ("", text)
    content, calls = _take_calls(rest, tools, tool_format)
    if end and parse_reasoning and "<think>" not in (reasoning := thought.lstrip().removeprefix("<think>")):
        return Reply(content, reasoning, calls)
    return Reply(thought + end + content, None, calls)


def _take_calls(text: str, tools: Tools, tool_format: ToolFormat) -> tuple[str, tuple[ToolCall, ...]]:
    kept, calls, done, bad = [], [], 0, 0
    for opening in tool_format.opening.finditer(text) if tools else ():
        if bad == _MAX_BAD_CALLS:
            break
        if opening.start() < done:
            continue
        try:
            call, end = tool_format.read(text, opening.end(), tools)
            json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()  # it must survive the wire
        except (ValueError, RecursionError):
            call = None
        if call is None or call.name not in tools:  # Gym would use any name as a URL path.
            bad += 1
            continue
        kept.append(text[done : opening.start()])
        calls.append(call)
        done = end
    content = "".join([*kept, text[done:]]).strip()
    return (content, tuple(calls)) if calls and (tool_format.amid_text or content in ("", ";")) else (text, ())


def _expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if match := pattern.match(text, start):
        return match
    raise ValueError(f"expected {pattern.pattern}")


def _from_json(value: Any) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, dict):
            return ToolCall(value["name"], arguments)
    raise ValueError("not a call")
