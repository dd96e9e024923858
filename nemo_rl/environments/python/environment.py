"""`env=python`: one reply, scored by functions."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress

from nemo_rl.config.schema import EnvConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.environments.python.extras import Supplier
from nemo_rl.environments.python.reward_pool import RewardPool, start_reward_pool
from nemo_rl.errors import ContextOverflowError, InputError, RolloutError
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.requests import ChatRequest, InvalidRequestError, read_request
from nemo_rl.processes.children import Children
from nemo_rl.types import Json, Outcome, Prompt, Rollout


class PythonEnvironment:
    """Samples one reply to each prompt, and has the user's reward functions score it."""

    def __init__(
        self, config: EnvConfig, chat: asyncio.Future[Chat], children: Children, suppliers: Mapping[str, Supplier]
    ) -> None:
        """`chat` arrives once the engines are up."""
        self._config = config
        self._chat = chat
        self._children = children
        self._suppliers = suppliers
        self._rewards: asyncio.Future[RewardPool] = asyncio.Future()
        self._stack = AsyncExitStack()
        self._last_read: tuple[Prompt, ChatRequest] | None = None

    def __str__(self) -> str:
        return "the engine and the reward function"

    async def start(self) -> None:
        self._rewards.set_result(await start_reward_pool(self._config, self._children, self._stack, self._suppliers))

    async def run(self, rollout: Rollout) -> Outcome:
        chat = self._chat.result()
        rewards = self._rewards.result()
        try:
            request = self._read(rollout.prompt)
            with chat.session(rollout) as session:
                completion = await chat.complete(request, session)
        except InvalidRequestError as error:
            raise RolloutError(str(error)) from None
        unscored = Outcome([completion.turn], 0.0, completion.truncated, text=completion.text)
        try:
            return await rewards.score_reply(rollout, unscored)
        except RolloutError as error:
            error.reply = completion.text
            raise

    async def close(self) -> None:
        await self._stack.aclose()

    def _read(self, prompt: Prompt) -> ChatRequest:
        """A group's samples start one after the other. They share a request, which is then written only once."""
        if not self._last_read or self._last_read[0] is not prompt:
            self._last_read = (prompt, _request_of(prompt.params))
        return self._last_read[1]


def require_playable(chat_format: ChatFormat, data: Iterable[Prompts | None]) -> None:
    """Refuses the first row that the model's chat template cannot hold, such as several messages if there is none."""
    parts = [part for prompts in data if prompts for part in prompts.by_environment()]
    for prompts in (rows for env, rows in parts if env.is_one_reply):  # An agent may rewrite a row.
        for prompt in prompts.one_of_each_shape():
            try:
                with suppress(ContextOverflowError):  # The run goes on without such a row.
                    request = _request_of(prompt.params)
                    encoded = chat_format.prompt(request)
                    chat_format.grammars.write(request, encoded.ids, encoded.in_thought)
            except InvalidRequestError as error:
                raise InputError(f"{prompt.where}: {error}") from None


def _request_of(params: Json) -> ChatRequest:
    request = read_request(as_chat(params))
    if request.n > 1:
        raise InvalidRequestError("n: a row has one reply; set grpo.num_generations_per_prompt")
    return request


def as_chat(params: Json) -> Json:
    """Rewrites Responses API parameters as a chat request, so that Gym's rows work here too."""
    body = {key: value for key, value in params.items() if value is not None}
    body["messages"] = body.pop("input")
    body["max_tokens"] = body.pop("max_output_tokens", None)
    body["tools"] = [_as_chat_tool(tool) for tool in body.get("tools", [])]
    if variables := body.get("metadata", {}).get("chat_template_kwargs"):  # where Gym's rows have them, as JSON text
        with suppress(TypeError, ValueError):
            variables = json.loads(variables)
        body["chat_template_kwargs"] = variables
    return body


def _as_chat_tool(tool: Json) -> Json:
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
