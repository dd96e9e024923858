"""`POST /v1/responses`, which is answered as the chat request that says the same."""

import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from nemo_rl.gateway.apis.answer import Answer
from nemo_rl.gateway.apis.chat_completions import assistant_message
from nemo_rl.gateway.apis.response_events import events_of
from nemo_rl.gateway.apis.response_items import Item, as_items, as_messages, new_id
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.requests import ChatRequest, InvalidRequestError, Items, Message, Options, read_as, read_request
from nemo_rl.gateway.sessions import Completion, Session
from nemo_rl.types import Json

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class TextOptions(BaseModel):
    format: Json = {"type": "text"}


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponseRequest(Options):
    input: Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Items[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    include: Items[Literal["reasoning.encrypted_content"]] = []  # The thinking comes in the clear instead.
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tools")
    @classmethod
    def _functions_only(cls, tools: list[Json]) -> list[Json]:
        if not all(tool.get("type") == "function" and isinstance(tool.get("name"), str) for tool in tools):
            raise ValueError('a tool must be {"type": "function", "name": ...}')
        return tools


async def answer(body: Any, session: Session, chat: Chat) -> Answer:
    request, messages = _read(body, session)
    history = _earlier_messages(request.previous_response_id, session) + messages
    if not history and not request.instructions:
        raise InvalidRequestError("input: it is empty")
    chat_request = _as_chat(request, history)
    chat.format.require_readable_calls(chat_request)
    [completion] = await chat.reply_to(chat_request, session)
    reply = chat.format.reader.parse(completion.raw, chat_request)
    message = assistant_message(reply, chat_request)
    thought_tokens = chat.format.reader.count_thought(completion.turn.generation.token_ids) if reply.reasoning else 0
    response = _response(request, completion, message, chat.model_name)
    response["usage"] = _usage(completion, thought_tokens)
    if request.store:
        session.conversations[response["id"]] = [*history, Message.model_validate(message)]
    if request.stream:
        return Answer.in_events([completion], events_of(response))
    return Answer.whole([completion], response)


def _read(body: Any, session: Session) -> tuple[ResponseRequest, list[Message]]:
    """Validate a request, and give its `input` as messages."""
    if isinstance(body, dict) and isinstance(body.get("input"), list):
        with suppress(ValidationError):  # Reading the whole request says which item it is.
            return read_as(ResponseRequest, body | {"input": []}), session.items.read(body["input"])
    request = read_as(ResponseRequest, body)
    return request, as_messages(request.input)


def _earlier_messages(response_id: str | None, session: Session) -> list[Message]:
    if response_id is None:
        return []
    if response_id not in session.conversations:
        raise InvalidRequestError("previous_response_id: this rollout has stored no such response")
    return session.conversations[response_id]


def _as_chat(request: ResponseRequest, history: list[Message]) -> ChatRequest:
    """An earlier response's instructions and tools are not carried over, as at OpenAI."""
    instructions = [_system_message(request.instructions)] if request.instructions else []
    functions = [{key: tool[key] for key in _FUNCTION_FIELDS if tool.get(key) is not None} for tool in request.tools]
    shared = ("tool_choice", "parallel_tool_calls", "chat_template_kwargs", "seed", "temperature", "top_p", "top_k")
    return read_request(
        {
            "messages": instructions + history,
            "tools": [{"type": "function", "function": function} for function in functions],
            "max_tokens": request.max_output_tokens,
            "response_format": {"type": request.text.format.get("type"), "json_schema": request.text.format},
            "reasoning_effort": request.reasoning.effort,
            "add_generation_prompt": True,  # This API never continues a last assistant message.
            **{key: getattr(request, key) for key in shared},
        }
    )


@lru_cache(maxsize=256)
def _system_message(instructions: str) -> Message:
    """Give one object for one text, since a history skips the messages that are the very ones it saw last."""
    return Message(role="system", content=instructions)


def _response(request: ResponseRequest, completion: Completion, message: Json, model_name: str) -> Json:
    status = "incomplete" if completion.truncated else "completed"
    echoed = {"instructions", "previous_response_id", "max_output_tokens", "metadata", "store", "text", "reasoning"}
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if completion.truncated else None,
        "output": list(as_items(message, status)),
        **request.model_dump(include=echoed | {"tools", "tool_choice", "parallel_tool_calls"}),
    }


def _usage(completion: Completion, thought_tokens: int) -> Json:
    input_tokens = len(completion.turn.prompt_ids)
    output_tokens = len(completion.turn.generation.token_ids)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # The engines do not report theirs.
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": thought_tokens},
        "total_tokens": input_tokens + output_tokens,
    }
