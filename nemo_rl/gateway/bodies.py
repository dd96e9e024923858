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
        self._last_sent: list[msgspec.Raw] = []
        self._last_parsed: list[Any] = []

    def parse(self, body: bytes) -> Any:
        """Return what `orjson.loads` does, and raise what it raises. The result must not be changed."""
        try:
            return {name: self._parse_field(name, value) for name, value in _fields_of(body).items()}
        except (msgspec.DecodeError, ValueError, RecursionError):
            return orjson.loads(body)

    def _parse_field(self, name: str, value: msgspec.Raw) -> Any:
        text = memoryview(value)
        if name not in _CONVERSATIONS or text[:1] != b"[":
            return orjson.loads(text)
        sent = _elements_of(value)
        shared = count_while(operator.eq, sent, self._last_sent)
        self._last_parsed = self._last_parsed[:shared] + [orjson.loads(memoryview(each)) for each in sent[shared:]]
        self._last_sent = sent
        return self._last_parsed


def count_while(same: Callable[[Any, Any], bool], one: Sequence[Any], other: Sequence[Any]) -> int:
    """Count the elements that both sequences begin with."""
    return sum(takewhile(bool, map(same, one, other)))
