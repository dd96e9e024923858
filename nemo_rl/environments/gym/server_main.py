"""Runs a Gym server so that its calls to the policy and to our judge name their rollout. A script for Gym's Python.

Gym's model servers have one API key for all rollouts, so `metadata` is all that tells them apart. An agent that builds
a request of its own drops it, as `proof_refinement_agent` and `scicode_agent` do in Gym 0.4.0, and so does every
verifier that asks a judge. This puts it back.

Usage: server_main.py [POLICY_SERVER...] ENTRYPOINT
"""

import os
import runpy
import sys
from contextvars import ContextVar
from typing import Any

# The gateway's and `resolve.py`'s, which cannot be imported here.
ROLLOUT_KEY = "nemo_rl_rollout"
ROLLOUT_HEADER = "X-Nemo-Rl-Rollout"
JUDGE_SERVER = "nemo_rl_judge"
_MODEL_ROUTES = ("/v1/responses", "/v1/chat/completions")

_rollout: ContextVar[str | None] = ContextVar("rollout", default=None)
_judge_failures: ContextVar[list[str] | None] = ContextVar("judge_failures", default=None)


class FailWithJudge:
    """ASGI middleware that withholds a route's answer if a call to the judge has failed on the way.

    Many verifiers catch such an error and give 0. The gateway cannot see one that arises in Gym's own model server.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        failures: list[str] = []
        _judge_failures.set(failures)

        async def send_unless_failed(message: Any) -> None:
            if failures and message["type"] == "http.response.start":
                raise RuntimeError(f"a call to the judge failed: {failures[0]}")
            await send(message)

        await self._app(scope, receive, send_unless_failed)


def note_rollouts() -> None:
    """Has each request that the server serves set `_rollout`, which the tasks that it starts inherit."""
    from fastapi import Depends, Request
    from nemo_gym.server_utils import SimpleServer

    async def note(request: Request) -> None:
        _rollout.set(request.headers.get(ROLLOUT_HEADER))
        if not _rollout.get() and request.method == "POST" and request.url.path.endswith(("/run", *_MODEL_ROUTES)):
            body = await request.json()
            params = body.get("responses_create_params") or body
            _rollout.set((params.get("metadata") or {}).get(ROLLOUT_KEY))

    set_up_sessions = SimpleServer.setup_session_middleware

    def set_up(server: Any, app: Any) -> None:  # A server calls this before it adds its routes.
        app.router.dependencies.append(Depends(note))
        app.add_middleware(FailWithJudge)
        set_up_sessions(server, app)

    SimpleServer.setup_session_middleware = set_up


def name_rollouts(servers: set[str]) -> None:
    """Passes `_rollout` on: in a header of each call, and in the `metadata` of a model call to one of `servers`."""
    from nemo_gym.server_utils import ServerClient
    from pydantic import BaseModel

    send = ServerClient.request

    async def request(client: Any, server_name: str, url_path: str, *args: Any, **options: Any) -> Any:
        rollout = _rollout.get()
        body = options.get("json")
        if rollout:
            options["headers"] = {**(options.get("headers") or {}), ROLLOUT_HEADER: rollout}
        if rollout and body and server_name in servers and url_path.endswith(_MODEL_ROUTES):
            fields = body.model_dump(exclude_unset=True) if isinstance(body, BaseModel) else body
            options["json"] = {**fields, "metadata": {**(fields.get("metadata") or {}), ROLLOUT_KEY: rollout}}
        return await send(client, server_name, url_path, *args, **options)

    ServerClient.request = request


def note_judge_failures() -> None:
    """Adds each call to the judge that fails to `_judge_failures`."""
    from nemo_gym.server_utils import ServerClient

    send = ServerClient.request

    async def request(client: Any, server_name: str, *args: Any, **options: Any) -> Any:
        failures = _judge_failures.get()
        if server_name != JUDGE_SERVER or failures is None:
            return await send(client, server_name, *args, **options)
        try:
            response = await send(client, server_name, *args, **options)
        except BaseException as error:  # The server's own timeout cancels it.
            failures.append(repr(error))
            raise
        if not response.ok:
            failures.append(f"{response.status}: {await response.text():.1000}")
        return response

    ServerClient.request = request


def main() -> None:
    _, *policy_servers, entrypoint = sys.argv
    sys.argv = [entrypoint]
    sys.path.insert(0, os.path.dirname(os.path.abspath(entrypoint)))
    note_rollouts()
    name_rollouts({*policy_servers, JUDGE_SERVER})
    note_judge_failures()
    runpy.run_path(os.path.abspath(entrypoint), run_name="__main__")


if __name__ == "__main__":
    main()
