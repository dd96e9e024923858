"""`POST /v1/chat/completions`."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from nemo_rl.gateway.apis.answer import Answer, sampled_ids, usage
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.dialects.base import ToolCall, to_json
from nemo_rl.gateway.parsing import Reply
from nemo_rl.gateway.requests import ChatRequest, read_request
from nemo_rl.gateway.sessions import Completion, Session
from nemo_rl.types import Generation, Json


async def answer(body: Any, session: Session, chat: Chat) -> Answer:
    if session.key and isinstance(body, dict) and isinstance(body.get("messages"), list):
        body = body | {"messages": session.history.read(body["messages"])}
    request = read_request(body)
    chat.format.require_readable_calls(request)
    completions = await chat.reply_to(request, session)
    choices = []
    for index, completion in enumerate(completions):
        reply = chat.format.reader.parse(completion.raw, request)
        message = assistant_message(reply, request)
        choices.append(
            {
                "index": index,
                "message": message if session.key else message | sampled_ids(completion),
                "logprobs": _logprobs(completion.turn.generation) if request.logprobs else None,
                "finish_reason": _finish_reason(completion, reply),
            }
        )
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": chat.model_name}
    counts = {"usage": usage(completions)}
    if not request.stream:
        return Answer.whole(completions, head | {"object": "chat.completion", "choices": choices} | counts)
    head["object"] = "chat.completion.chunk"
    chunks = [head | {"choices": [piece]} for choice in choices for piece in _pieces(choice)]
    if request.stream_options.include_usage:
        chunks.append(head | {"choices": []} | counts)
    return Answer.in_chunks(completions, chunks)


def assistant_message(reply: Reply, request: ChatRequest) -> Json:
    """Build the message that follows the request's own."""
    only_calls = reply.tool_calls and not reply.content
    message: Json = {"role": "assistant", "content": None if only_calls else reply.content}
    if reply.reasoning is not None:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        # Some templates print a call's id, so it must be the same whenever the rollout is played.
        message["tool_calls"] = [
            _tool_call(call, f"call_{len(request.messages)}_{index}") for index, call in enumerate(reply.tool_calls)
        ]
    return message


def _tool_call(call: ToolCall, call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": to_json(call.arguments)}}


def _logprobs(generation: Generation) -> Json:
    entries: list[Json] = [
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(generation.token_ids, generation.logprobs, strict=True)
    ]
    return {"content": entries}


def _finish_reason(completion: Completion, reply: Reply) -> str:
    if completion.truncated:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _pieces(choice: Json) -> Iterator[Json]:
    """Cut a choice into those of a stream: the role, the thinking, the text, each call, and the end."""
    message = dict(choice["message"])
    calls = message.pop("tool_calls", [])
    deltas = [{key: message.pop(key)} for key in ("role", "reasoning_content") if key in message]
    deltas.append(message)
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)]
    for delta in deltas:
        logprobs = choice["logprobs"] if delta is message else None
        yield {"index": choice["index"], "delta": delta, "logprobs": logprobs, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": choice["finish_reason"]}
