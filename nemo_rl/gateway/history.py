"""Finds the earlier call that a request continues by its messages, since most clients drop the token ids."""

import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from nemo_rl.gateway.bodies import count_while
from nemo_rl.gateway.context import Context
from nemo_rl.gateway.requests import Message
from nemo_rl.types import Json


@dataclass(frozen=True)
class WrittenPrompt:
    """A prompt, and what besides its messages and tools decided how it was written."""

    context: Context
    in_thought: bool = False  # It ends inside the model's thinking.
    opens_reply: bool = False  # A last assistant message was not continued.
    variables: Json = field(default_factory=dict)  # the request's, for the template
    checksum: int = 0  # of its text


@dataclass(frozen=True)
class Exchange:
    prompt: WrittenPrompt
    reply_ids: list[int]
    reply_text: str = ""  # as a client of the completions API gets it


@dataclass(frozen=True)
class Lookup:
    """Where a request's messages lead in a history."""

    here: list[Exchange]  # the calls that had just these messages; a new one is added to this list
    earlier: Sequence[Exchange]  # the calls that had the longest beginning of them
    earlier_count: int  # the messages in that beginning


@dataclass(slots=True)
class _Node:
    exchanges: list[Exchange] = field(default_factory=list)
    children: dict[Hashable, "_Node"] = field(default_factory=dict)


class History:
    """The calls of one rollout, as a tree of their messages."""

    def __init__(self) -> None:
        self.of_raw_prompts: list[Exchange] = []
        self._last_sent: list[Any] = []  # the messages of the last request, as JSON
        self._last_read: list[Message] = []  # the same, validated
        self._last_looked_up: Sequence[Message] = ()
        self._last_path = [_Node()]  # the root, and the node after each of those messages

    def read(self, sent: list[Any]) -> list[Any]:
        """Validate a request's messages, but for the very objects that the last request began with too.

        Any from an invalid one on are returned as they are, so that reading the request reports it.
        """
        shared = count_while(operator.is_, sent, self._last_sent)
        del self._last_sent[shared:], self._last_read[shared:]
        with suppress(ValidationError):
            for given in sent[shared:]:
                message = Message.model_validate(given)
                self._last_sent.append(given)
                self._last_read.append(message)
        return self._last_read + sent[len(self._last_read) :]

    def look_up(self, messages: Sequence[Message]) -> Lookup:
        path = self._last_path
        del path[count_while(operator.is_, messages, self._last_looked_up) + 1 :]
        for message in messages[len(path) - 1 :]:
            children = path[-1].children
            key = _identity(message)
            path.append(children.get(key) or children.setdefault(key, _Node()))
        self._last_looked_up = messages
        count = next((count for count in reversed(range(len(messages))) if path[count].exchanges), 0)
        return Lookup(path[-1].exchanges, path[count].exchanges, count)


def _identity(message: Message) -> Hashable:
    """Give all of a message that a template can see."""
    calls = message.tool_calls and tuple(
        [(call.id, call.function.name, str(call.function.arguments)) for call in message.tool_calls]
    )
    return message.role, message.content, message.name, message.thought, message.tool_call_id, calls or None
