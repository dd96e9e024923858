"""A judge on the run's own engines. It has its own sessions, which no episode is made from."""

import logging
import sys
from itertools import count
from weakref import WeakKeyDictionary

from nemo_rl.config.schema import JudgeConfig, PolicyConfig
from nemo_rl.errors import ComponentError, ContextOverflowError
from nemo_rl.gateway.apis.table import APIS
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.judging import JUDGE, JudgeCalls, JudgeError, JudgeReply
from nemo_rl.gateway.requests import InvalidRequestError, Options
from nemo_rl.gateway.sessions import Session
from nemo_rl.judge.messages import in_judge_keys
from nemo_rl.protocols import Engine
from nemo_rl.types import Distribution, Json, derive_seed

log = logging.getLogger(__name__)

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class _JudgeChat(Chat):
    """Samples as each call asks, since no trainer has to mirror it."""

    def __init__(self, engine: Engine, chat_format: ChatFormat, model: PolicyConfig, temperature: float) -> None:
        super().__init__(engine, chat_format, model, seed=0, max_turns=sys.maxsize)
        self._temperature = temperature

    def distribution(self, request: Options, session: Session) -> Distribution:
        temperature = self._temperature if request.temperature is None else request.temperature
        top_k = request.top_k if request.top_k and request.top_k > 0 else None
        return Distribution(temperature, request.top_p or 1.0, top_k)


class ServedJudge:
    def __init__(self, engine: Engine, chat_format: ChatFormat, config: JudgeConfig, seed: int) -> None:
        self._chat = _JudgeChat(engine, chat_format, config.as_policy(PolicyConfig()), config.temperature)
        self._context_length = config.max_total_sequence_length
        self._seed = derive_seed(seed, JUDGE)
        self._sessions: WeakKeyDictionary[JudgeCalls, Session] = WeakKeyDictionary()
        self._groups = count()
        self._has_warned = False

    async def answer(self, route: str, body: Json, calls: JudgeCalls) -> JudgeReply:
        if calls not in self._sessions:  # With a key, a reply's seed depends on its prompt and not on timing.
            self._sessions[calls] = Session(next(self._groups), self._seed, key=JUDGE)
        try:
            answer = await APIS[route](body, self._sessions[calls], self._chat)
        except ContextOverflowError as error:
            limit = f"judge.max_total_sequence_length={self._context_length}"
            raise JudgeError(f"{limit} leaves no room for a reply: {error}") from None
        except (InvalidRequestError, ComponentError) as error:
            raise JudgeError(in_judge_keys(str(error))) from None
        for completion in answer.completions:
            if completion.truncated and len(completion.turn.generation.token_ids) not in map(body.get, _LIMITS):
                self._warn_of_cut()
        return JudgeReply(answer.body, answer.content_type)

    def _warn_of_cut(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "A reply of the judge was cut off by judge.max_new_tokens or judge.max_total_sequence_length, "
                "and may lack its verdict."
            )
