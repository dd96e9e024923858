"""The gateway's HTTP routes. Gym reads meaning into statuses and error texts, so they are chosen with care."""

import hmac
import logging
from functools import partial
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.errors import ContextOverflowError
from nemo_rl.gateway.apis.table import APIS
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.endpoint import BACKLOG, Endpoint
from nemo_rl.gateway.judging import JUDGE, JUDGE_ROUTES, Judge, JudgeCalls, JudgeError, JudgeKeys, NoJudge
from nemo_rl.gateway.requests import InvalidRequestError, read_request
from nemo_rl.gateway.sessions import ROLLOUT_HEADER, ROLLOUT_KEY, Session
from nemo_rl.types import Json

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 256 * 2**20
_KEYED_SESSION = web.RequestKey("session", Session)  # on a request that came with a rollout's own key
_KEYED_JUDGE_CALLS = web.RequestKey("judge_calls", JudgeCalls)  # on one that came with a reward function's


class Gateway:
    """An OpenAI-compatible server that answers with `chat`, at an endpoint that is already bound."""

    def __init__(
        self,
        endpoint: Endpoint,
        chat: Chat,
        policy: PolicyConfig,
        judge: Judge | None = None,
        judge_keys: JudgeKeys | None = None,
    ) -> None:
        self._judge = judge or NoJudge()
        self._judge_keys = judge_keys or JudgeKeys(endpoint.url)
        self._listener = endpoint.listener
        self._authorization = f"Bearer {endpoint.token}".encode()
        self._chat = chat
        self._model_name = policy.model_name
        self._context_length = policy.max_total_sequence_length
        app = web.Application(middlewares=[self._authorize, self._report_errors], client_max_size=MAX_REQUEST_BYTES)
        for route in APIS:
            app.router.add_post(f"/v1{route}", partial(self._call_model, route))
        app.router.add_get(f"{JUDGE_ROUTES}/models", self._judge_models)
        app.router.add_post(JUDGE_ROUTES + "{route:/.*}", self._call_judge)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=BACKLOG).start()

    async def close(self) -> None:
        """Stop serving. It is safe to call on a gateway that never started."""
        await self._runner.cleanup()

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "")
        key = given.removeprefix("Bearer ")
        if session := self._chat.sessions.with_key(key):
            request[_KEYED_SESSION] = session
        elif request.path.startswith(JUDGE_ROUTES) and (calls := self._judge_keys.with_key(key)):
            request[_KEYED_JUDGE_CALLS] = calls
        elif not hmac.compare_digest(given.encode(errors="replace"), self._authorization):
            message = "send this run's token, or the key of a rollout under way, as `Authorization: Bearer KEY`"
            return _error(401, message, "invalid_api_key")
        return await handler(request)

    @web.middleware
    async def _report_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ContextOverflowError as error:
            message = f"This model's maximum context length is {self._context_length} tokens; {error}"
            return _error(400, message, "context_length_exceeded")
        except InvalidRequestError as error:
            return _error(400, _unlike_overflow(str(error)), "invalid_request")
        except JudgeError as error:  # Clients would try a 429 or a 5xx again, and Gym 0.4.0 for ever.
            return _error(424, _unlike_overflow(f"the judge failed: {error}"), "judge_failed")
        except web.HTTPException as error:
            return _error(error.status, error.reason, "invalid_request")
        except Exception as error:
            log.debug("The gateway failed", exc_info=True)
            return _error(500, f"{type(error).__name__}: {error}", "internal_error")

    async def _call_model(self, route: str, http: web.Request) -> web.Response:
        session = http.get(_KEYED_SESSION)  # A rollout's own key decides, whatever else the call names.
        try:
            body = await _body(http)
            if _field(body, "model") == JUDGE and (session or self._model_name != JUDGE):
                return await self._ask_judge(route, http, body)
            session = session or self._chat.sessions.find(_rollout_named(http, body), _field(body, "seed"))
            answer = await APIS[route](body, session, self._chat)
        except Exception as error:
            if session:
                session.error = f"{type(error).__name__}: {error}"
            raise
        response = web.Response(body=answer.body, content_type=answer.content_type)
        with session.delivering(answer.completions):
            await response.prepare(http)
            await response.write_eof()
        return response

    async def _call_judge(self, http: web.Request) -> web.Response:
        try:
            body = await _body(http)
        except InvalidRequestError as error:
            if calls := self._judge_calls(http, None):
                calls.note_failure(str(error))
            raise
        return await self._ask_judge(http.match_info["route"], http, body)

    async def _ask_judge(self, route: str, http: web.Request, body: Any) -> web.Response:
        known = self._judge_calls(http, body)
        calls = known or JudgeCalls()
        try:
            with calls.answering():
                if route not in APIS:  # The key of a judge elsewhere may be good for much else.
                    raise InvalidRequestError(f"the judge answers {', '.join(APIS)}, and not {route:.100}")
                if not isinstance(body, dict):
                    raise InvalidRequestError("the body is not a JSON object")
                reply = await self._judge.answer(route, body, calls)
        finally:
            if calls.failure and not known:
                self._chat.sessions.note_judge_failure(calls.failure)
        return web.Response(body=reply.body, content_type=reply.content_type)

    def _judge_calls(self, http: web.Request, body: Any) -> JudgeCalls | None:
        """Find whose reward a call to the judge is for."""
        if _KEYED_JUDGE_CALLS in http:
            return http[_KEYED_JUDGE_CALLS]
        session = http.get(_KEYED_SESSION) or self._chat.sessions.named(_rollout_named(http, body))
        return session.judge_calls if session else None

    async def _judge_models(self, _: web.Request) -> web.Response:
        return _json({"object": "list", "data": [_model(JUDGE)]})

    async def _models(self, _: web.Request) -> web.Response:
        models = [_model(self._model_name) | {"max_model_len": self._context_length}]
        if not isinstance(self._judge, NoJudge):
            models.append(_model(JUDGE))
        return _json({"object": "list", "data": models})

    async def _tokenize(self, http: web.Request) -> web.Response:
        body = await _body(http)
        if isinstance(body, dict) and isinstance(body.get("prompt"), str):
            tokens = self._chat.format.raw_ids(body["prompt"], bos=body.get("add_special_tokens") is not False)
        else:
            tokens = self._chat.format.prompt_ids(read_request(body))
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": self._context_length})


async def _body(http: web.Request) -> Any:
    try:
        if (http.content_length or 0) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES)
        parse = http[_KEYED_SESSION].bodies.parse if _KEYED_SESSION in http else orjson.loads
        return parse(await http.read())
    except web.HTTPRequestEntityTooLarge:
        raise InvalidRequestError(f"the request is larger than {MAX_REQUEST_BYTES} bytes") from None
    except (orjson.JSONDecodeError, web.RequestPayloadError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None


def _field(value: Any, name: str) -> Any:
    """Read a field of a body that has not been validated yet."""
    return value.get(name) if isinstance(value, dict) else None


def _rollout_named(http: web.Request, body: Any) -> object:
    name = _field(_field(body, "metadata"), ROLLOUT_KEY)
    return http.headers.get(ROLLOUT_HEADER) if name is None else name


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "nemo-rl"}


def _unlike_overflow(message: str) -> str:
    """Gym takes an error with either of these phrases for an overflow, and would score it."""
    return message.replace("max_tokens", "max-tokens").replace("context length", "context-length")


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(status: int, message: str, code: str) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return _json({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)
