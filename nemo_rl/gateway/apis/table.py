"""The three APIs, by their routes below `/v1`. Each validates a request's body, and answers it."""

from collections.abc import Awaitable, Callable
from typing import Any

from nemo_rl.gateway.apis import chat_completions, completions, responses
from nemo_rl.gateway.apis.answer import Answer
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.sessions import Session

APIS: dict[str, Callable[[Any, Session, Chat], Awaitable[Answer]]] = {
    "/chat/completions": chat_completions.answer,
    "/responses": responses.answer,
    "/completions": completions.answer,
}
