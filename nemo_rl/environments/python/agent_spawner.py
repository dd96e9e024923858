"""`spawner.py` for an agent: each call gets a client of its own, and takes its programs with it when it ends.

Usage: agent_spawner.py FILE_OR_MODULE:FUNCTION SOCKET
"""

import asyncio
import inspect
import os
import ssl
import sys
from collections.abc import Callable
from typing import Any

import openai  # Before the forks, which then share it.
import psutil

from nemo_rl.environments.python.extras import build_extras, extras_named_by, extras_needed_by
from nemo_rl.environments.python.programs import find_programs, mark_programs, own_programs
from nemo_rl.environments.python.spawner import Source, is_async, main, require_signature, signature_of


class Agent:
    """The user's function, as the driver calls it."""

    def __init__(self, source: Source) -> None:
        mark_programs()
        self._reaper = psutil.Process().parents()[1]  # The first is the spawner.
        self._tls = ssl.create_default_context()  # Each client would take 20 ms to make its own.
        self._function: Callable[..., Any] = source.load()
        signature = signature_of(self._function)
        extras = extras_named_by(signature)
        require_signature(self._function, "client", "row", keywords=extras)
        [programs] = find_programs(self._reaper, [os.getpid()]).values()  # Those of the import serve all calls.
        self.about = {
            "extras": extras,
            "needs": extras_needed_by(signature),
            "programs": [each.pid for each in programs],
        }

    async def __call__(
        self, number: int, base_url: str, api_key: str, row: dict[str, Any], described_extras: dict[str, Any]
    ) -> Any:
        extras = build_extras(described_extras, is_async(self._function))
        http = openai.DefaultAsyncHttpxClient(verify=self._tls, trust_env=False)
        # The rollout has a time limit. One for each call would only repeat those that queue at the engine.
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None, http_client=http) as client:
            with own_programs(number, self._reaper):
                if inspect.iscoroutinefunction(self._function):
                    return await self._function(client, row, **extras)
                result = await asyncio.to_thread(self._function, client, row, **extras)
                return await result if inspect.isawaitable(result) else result


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1], load=Agent)
