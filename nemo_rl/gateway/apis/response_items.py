"""The Responses API has an item for each of a reply's thinking, text and calls. A chat has one message for them all."""

import operator
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Tag, TypeAdapter

from nemo_rl.gateway.bodies import count_while
from nemo_rl.gateway.requests import Call, Function, Items, Message, Text
from nemo_rl.types import Json


class MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""


class ReasoningItem(BaseModel):
    content: Text = ""
    summary: Text = ""  # where Gym, and clients that drop `content`, have the thinking


class CallItem(BaseModel):
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    call_id: str
    output: Text


def _type_of(item: Any) -> str | None:
    return f"{item.get('type') or 'message'}" if isinstance(item, dict) else None


type Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


_read_items = TypeAdapter[list[Item]](Items[Item]).validate_python


class ItemReader:
    """Turns the `input` of a rollout's requests into messages, and reuses those that the last request began with."""

    def __init__(self) -> None:
        self._last_sent: Sequence[Any] = ()
        self._last_read: list[Message] = []
        self._ends = [(0, 0)]  # the items and the messages of each earlier request that the last one continues

    def read(self, sent: Sequence[Any]) -> list[Message]:
        """Raises `ValidationError`, which counts from the first item that is new."""
        shared = count_while(operator.is_, sent, self._last_sent)
        while self._ends[-1][0] > shared:
            self._ends.pop()
        items, messages = self._ends[-1]
        self._last_read = self._last_read[:messages] + as_messages(_read_items(sent[items:]))
        self._last_sent = sent
        if len(sent) > items and self._last_read[-1].role != "assistant":  # A later item could add to a reply.
            self._ends.append((len(sent), len(self._last_read)))
        return self._last_read


def as_messages(items: Sequence[Item]) -> list[Message]:
    """Turn items into messages. The items of one reply become the message that they were made from."""
    messages: list[Message] = []
    previous: Item | None = None
    for item in items:
        match item:
            case ReasoningItem():
                messages.append(Message(role="assistant", reasoning_content=item.content or item.summary or None))
            case MessageItem(role="assistant") if isinstance(previous, ReasoningItem | CallItem):
                messages[-1].content += item.content
            case MessageItem():
                messages.append(Message(role=item.role, content=item.content))
            case CallItem():
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant"))
                calls = messages[-1].tool_calls or []
                calls.append(Call(id=item.call_id, function=Function(name=item.name, arguments=item.arguments)))
                messages[-1].tool_calls = calls
            case ResultItem():
                messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
        previous = item
    return messages


def as_items(message: Json, status: str) -> Iterator[Json]:
    """Turn an assistant's message, as a chat completion has it, into output items."""
    if "reasoning_content" in message:
        part = {"type": "reasoning_text", "text": message["reasoning_content"]}
        yield {"type": "reasoning", "id": new_id("rs"), "summary": [], "content": [part]}
    if message["content"] is not None:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield {"type": "message", "id": new_id("msg"), "role": "assistant", "status": status, "content": [part]}
    for call in message.get("tool_calls", []):
        identity = {"id": new_id("fc"), "call_id": call["id"]}
        yield {"type": "function_call", "status": "completed", **identity, **call["function"]}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
