"""`POST /v1/completions`: a text, or its ids, is continued with no chat template."""

import time
import uuid
from typing import Any, Literal

from pydantic import StrictBool, StrictInt, field_validator

from nemo_rl.gateway.apis.answer import Answer, sampled_ids, usage
from nemo_rl.gateway.chat import Chat, Sampling
from nemo_rl.gateway.requests import CompletionOptions, Items, read_as
from nemo_rl.gateway.sessions import Session
from nemo_rl.types import Generation, Json


class CompletionRequest(CompletionOptions):
    prompt: str | Items[StrictInt]
    logprobs: StrictBool | Literal[0] = False  # A higher number asks for tokens that were not sampled.
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("only one prompt is supported in a request")
        return prompt[0]


async def answer(body: Any, session: Session, chat: Chat) -> Answer:
    request = read_as(CompletionRequest, body)
    sampling = Sampling(chat.distribution(request, session), request.max_tokens, request.seed, request.n, request.stop)
    completions = await chat.sample(chat.raw_prompt(request.prompt, session), sampling, session)
    choices = [
        {
            "index": index,
            "text": completion.raw.text,
            "logprobs": None if request.logprobs is False else _logprobs(completion.turn.generation),
            "finish_reason": "length" if completion.truncated else "stop",
            **({} if session.key else sampled_ids(completion)),
        }
        for index, completion in enumerate(completions)
    ]
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": chat.model_name,
    }
    counts = {"usage": usage(completions)}
    if not request.stream:
        return Answer.whole(completions, head | {"choices": choices} | counts)
    chunks = [head | {"choices": [choice]} for choice in choices]
    if request.stream_options.include_usage:
        chunks.append(head | {"choices": []} | counts)
    return Answer.in_chunks(completions, chunks)


def _logprobs(generation: Generation) -> Json:
    return {"tokens": [f"token_id:{token}" for token in generation.token_ids], "token_logprobs": generation.logprobs}
