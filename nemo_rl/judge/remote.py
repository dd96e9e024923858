"""A judge that is served elsewhere. Its key stays in the driver."""

import asyncio
import random
from contextlib import suppress
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import orjson

from nemo_rl.config.schema import JudgeConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import abridged
from nemo_rl.gateway.judging import JudgeCalls, JudgeError, JudgeReply
from nemo_rl.gateway.sessions import ROLLOUT_KEY
from nemo_rl.types import Json

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0


class _TransientError(Exception):
    """An attempt failed in a way that the next may not."""

    def __init__(self, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class RemoteJudge:
    def __init__(self, config: JudgeConfig, redact: Redactor) -> None:
        assert config.url
        self._config = config
        self._url = urlsplit(config.url)
        self._redact = redact
        self._slots = asyncio.Semaphore(config.max_concurrency)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {config.api_key.strip()}"} if config.api_key else None,
            timeout=aiohttp.ClientTimeout(total=config.timeout_s),
            trust_env=True,  # A cluster may reach other hosts only through a proxy.
        )

    async def answer(self, route: str, body: Json, calls: JudgeCalls) -> JudgeReply:
        url = urlunsplit(self._url._replace(path=self._url.path.rstrip("/") + route))
        content = orjson.dumps(_without_rollout(body) | {"model": self._config.model_name})
        attempt = 0
        async with self._slots:  # It is held during a pause too, so that a server that is overloaded gets fewer calls.
            while True:
                try:
                    return await self._post(url, content)
                except _TransientError as error:
                    if attempt == self._config.max_retries:
                        raise self._failure(url, f"{error}; judge.max_retries={attempt} did not help") from None
                    pause = _FIRST_PAUSE_S * 2 ** min(attempt, 10) * random.uniform(0.5, 1)
                    await asyncio.sleep(min(max(pause, error.retry_after_s), _LONGEST_PAUSE_S))
                attempt += 1

    async def aclose(self) -> None:
        await self._http.close()

    async def _post(self, url: str, content: bytes) -> JudgeReply:
        try:
            async with self._http.post(url, data=content, headers={"Content-Type": "application/json"}) as response:
                reply = JudgeReply(await response.read(), response.content_type)
        except TimeoutError:
            raise _TransientError(f"did not answer within judge.timeout_s={self._config.timeout_s:g}") from None
        except aiohttp.ClientError as error:
            raise _TransientError(f"did not answer: {type(error).__name__}: {error}") from None
        if response.status == 200 and not _reports_error(reply):
            return reply
        problem = f"answered {response.status}: {abridged(self._redact(reply.body.decode(errors='replace')))}"
        if response.status == 429 or response.status >= 500:
            raise _TransientError(problem, _retry_after_s(response))
        raise self._failure(url, problem)

    def _failure(self, url: str, problem: str) -> JudgeError:
        return JudgeError(self._redact(f"{url} {problem}"))


def _without_rollout(body: Json) -> Json:
    """Take the rollout's name out of `metadata`, a field that some servers refuse."""
    metadata = body.get("metadata")
    if not isinstance(metadata, dict):
        return body
    others = {key: value for key, value in metadata.items() if key != ROLLOUT_KEY}
    rest = {key: value for key, value in body.items() if key != "metadata"}
    return rest | {"metadata": others} if others else rest


def _reports_error(reply: JudgeReply) -> bool:
    """Say whether a 200 is no answer after all: a proxy's page, or an error in the body or in one of its events."""
    documents = [reply.body]
    if reply.content_type == "text/event-stream":
        events = [line[5:].strip() for line in reply.body.splitlines() if line.startswith(b"data:")]
        documents = [event for event in events if event != b"[DONE]"]
    try:
        parsed = [orjson.loads(document) for document in documents]
    except orjson.JSONDecodeError:
        return True
    return not parsed or any(not isinstance(each, dict) or each.get("error") for each in parsed)


def _retry_after_s(response: aiohttp.ClientResponse) -> float:
    with suppress(ValueError):  # It may be a date.
        return int(response.headers.get("Retry-After", "0"))
    return 0.0
