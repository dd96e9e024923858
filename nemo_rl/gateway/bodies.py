"""Parses a rollout's requests. Each repeats the conversation so far, and only what is new in it is parsed."""

import operator
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import msgspec
import orjson

_CONVERSATIONS = ("messages", "input")
# These check the syntax, and give each value as the bytes that it was sent as.
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_elements_of = msgspec.json.Decoder(list[msgspec.Raw]).decode


class BodyParser:
    """Where a conversation begins with the same bytes as the last one, it begins with the very same objects."""

    def __init__(self) -> None:
        self._last_sent = b"[]"
        self._last_parsed: list[Any] = []

    def parse(self, body: bytes) -> Any:
        """Return what `orjson.loads` does, and raise what it raises. The result must not be changed."""
        try:
            return {name: self._parse_field(name, value) for name, value in _fields_of(body).items()}
        except (msgspec.DecodeError, ValueError, RecursionError):
            return orjson.loads(body)

    def _parse_field(self, name: str, value: msgspec.Raw) -> Any:
        sent = bytes(value)
        if name not in _CONVERSATIONS or not sent.startswith(b"["):
            return orjson.loads(sent)
        end = len(self._last_sent) - 1  # of the last conversation, before its bracket
        if self._last_parsed and sent.startswith(memoryview(self._last_sent)[:end]) and sent.startswith(b",", end):
            self._last_parsed = self._last_parsed + orjson.loads(b"[" + sent[end + 1 :])
        else:
            self._last_parsed = self._parse_branch(sent)
        self._last_sent = sent
        return self._last_parsed

    def _parse_branch(self, sent: bytes) -> list[Any]:
        elements = _elements_of(sent)
        shared = count_while(operator.eq, elements, _elements_of(self._last_sent))
        return self._last_parsed[:shared] + [orjson.loads(memoryview(each)) for each in elements[shared:]]


def count_while(same: Callable[[Any, Any], bool], one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count the elements that both sequences begin with."""
    return sum(takewhile(bool, map(same, one, other)))
