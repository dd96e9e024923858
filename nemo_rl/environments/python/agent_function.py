"""How an agent is called: with a client of its own for each rollout. This runs beside the user's code."""

import asyncio
import inspect
import ssl
from typing import Any

import openai

from nemo_rl.environments.python.extras import build_extras, extras_named_by, extras_needed_by
from nemo_rl.environments.python.spawner import Source, is_async, require_signature, signature_of


class AgentFunction:
    def __init__(self, source: Source) -> None:
        self._tls = ssl.create_default_context()  # Each client would take 20 ms to make its own.
        self._function = source.load()
        signature = signature_of(self._function)
        extras = extras_named_by(signature)
        require_signature(self._function, "client", "row", keywords=extras)
        self.about = {"extras": extras, "needs": extras_needed_by(signature)}

    async def __call__(self, base_url: str, api_key: str, row: dict[str, Any], described_extras: dict[str, Any]) -> Any:
        extras = build_extras(described_extras, is_async(self._function))
        http = openai.DefaultAsyncHttpxClient(verify=self._tls, trust_env=False)
        # The rollout has a time limit. One for each call would only repeat those that queue at the engine.
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None, http_client=http) as client:
            if inspect.iscoroutinefunction(self._function):
                return await self._function(client, row, **extras)
            result = await asyncio.to_thread(self._function, client, row, **extras)
            return await result if inspect.isawaitable(result) else result
