"""What the gateway knows of a judge. Each call passes through it, so a failure is seen even if the caller hides it."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_rl.errors import RolloutError
from nemo_rl.gateway.keys import Keys
from nemo_rl.types import Json

JUDGE = "judge"  # its name as a model
JUDGE_ROUTES = "/judge/v1"  # Under this path, any model name is the judge.
_ABANDONED = "its caller did not wait for the answer"


class JudgeError(Exception):
    """The judge has no answer to a call. The message says why."""


@dataclass(frozen=True)
class JudgeReply:
    body: bytes
    content_type: str


class JudgeCalls:
    """The calls to the judge on which one reward rests."""

    def __init__(self) -> None:
        self.failure: str | None = None  # the first
        self._waiting: set[asyncio.Task[Any]] = set()

    def note_failure(self, reason: str) -> None:
        self.failure = self.failure or reason

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Count the current task as a call under way, and note how it fails if it does."""
        task = asyncio.current_task()
        assert task
        self._waiting.add(task)
        try:
            yield
        except asyncio.CancelledError:
            self.note_failure(_ABANDONED)
            raise
        except Exception as error:
            self.note_failure(str(error) or repr(error))
            raise
        finally:
            self._waiting.discard(task)

    def end(self) -> None:
        """Abort the calls that are still under way. The reward was given without them."""
        for task in self._waiting:
            self.note_failure(_ABANDONED)
            task.cancel()

    def require_success(self) -> None:
        if self.failure:
            raise RolloutError(f"a call to the judge failed, so the rollout has no reward: {self.failure}")


class Judge(Protocol):
    async def answer(self, route: str, body: Json, calls: JudgeCalls) -> JudgeReply:
        """Answer a request to a route such as `/chat/completions`, or raise `JudgeError`."""


class NoJudge:
    async def answer(self, route: str, body: Json, calls: JudgeCalls) -> JudgeReply:
        raise JudgeError("this run has no judge; set judge.model_name")


class JudgeKeys:
    """Keys for functions with a `judge` parameter, which reach the judge and nothing else."""

    def __init__(self, gateway_url: str) -> None:
        self._base_url = gateway_url + JUDGE_ROUTES
        self._keys = Keys[JudgeCalls]()

    @contextmanager
    def issue(self) -> Iterator[dict[str, str]]:
        """Give a client's settings for one call of a function. Leaving raises `RolloutError` if the judge failed it."""
        key = f"sk-judge-{secrets.token_urlsafe(24)}"
        calls = JudgeCalls()
        try:
            with self._keys.held(key, calls):
                yield {"base_url": self._base_url, "api_key": key}
        finally:
            calls.end()
        calls.require_success()

    def with_key(self, key: str) -> JudgeCalls | None:
        return self._keys.get(key)
