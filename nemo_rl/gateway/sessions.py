"""The rollouts under way: how a call finds its own, and the record of the replies that each was given."""

import asyncio
import secrets
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

from nemo_rl.gateway.apis.response_items import ItemReader
from nemo_rl.gateway.bodies import BodyParser
from nemo_rl.gateway.chat_format import EncodedPrompt
from nemo_rl.gateway.context import Context
from nemo_rl.gateway.history import Exchange, History
from nemo_rl.gateway.judging import JudgeCalls
from nemo_rl.gateway.keys import Keys
from nemo_rl.gateway.reader import RawReply
from nemo_rl.gateway.requests import InvalidRequestError, Message
from nemo_rl.gateway.routes import RouteLog
from nemo_rl.types import Generation, Rollout, Routes, Turn, derive_seed

ROLLOUT_KEY = "nemo_rl_rollout"  # in `metadata`, which Gym passes to the model on every turn
ROLLOUT_HEADER = "X-Nemo-Rl-Rollout"
KEY_PREFIX = "sk-rollout-"


@dataclass(frozen=True)
class Completion:
    """A reply that has been sampled. It is trained only once it is delivered."""

    prompt: EncodedPrompt
    turn: Turn
    raw: RawReply
    text: str  # the whole reply, as a reward function gets it
    truncated: bool  # A limit on tokens ended it.


@dataclass(frozen=True)
class _Record:
    """A delivered reply. It shares its context with the other turns, since a list of ids for each is quadratic."""

    context: Context
    generation: Generation
    routes: tuple[Routes, ...]
    text: str
    truncated: bool

    def turn(self) -> Turn:
        return Turn(self.context.ids(), self.generation, self.routes)


class Session:
    """What the gateway has seen of one rollout."""

    def __init__(
        self, group: int, seed: int, *, key: str = "", routes: RouteLog | None = None, for_training: bool = True
    ) -> None:
        self.id = uuid.uuid4().hex
        self.key = key  # its own bearer token, if it has one
        self.group = group
        self.for_training = for_training
        self.bodies = BodyParser()
        self.items = ItemReader()
        self.history = History()
        self.routes = routes  # under router replay
        self.error: str | None = None  # Gym 0.4.0 does not pass the text of a 500 on
        self.judge_calls = JudgeCalls()
        self.was_refused = False  # for want of a turn or of room
        self.conversations: dict[str, list[Message]] = {}  # by the id of the response that each ends with
        self._seed = seed
        self._draws: defaultdict[int | None, Iterator[int]] = defaultdict(count)
        self._delivered: list[list[_Record]] = []  # by call
        self._waiting: set[asyncio.Task[Any]] = set()  # the calls that are at the engine
        self._is_over = False

    @property
    def calls(self) -> int:
        """How many calls were answered or are being answered. One that failed or was abandoned does not count."""
        return len(self._delivered) + len(self._waiting)

    @property
    def truncated(self) -> bool:
        return self.was_refused or any(reply.truncated for call in self._delivered for reply in call)

    @property
    def text(self) -> str:
        """The last reply that was delivered."""
        return self._delivered[-1][0].text if self._delivered else ""

    def turns(self) -> list[Turn]:
        """List the replies that reached the agent, in the order in which they did."""
        return [reply.turn() for call in self._delivered for reply in call]

    def recorded(self, reported: Turn) -> Turn | None:
        """Find the gateway's own copy of a turn that an environment reports."""
        reply_ids = reported.generation.token_ids
        alike = [reply for call in self._delivered for reply in call if reply.generation.token_ids == reply_ids]
        alike.sort(key=lambda reply: reply.generation.logprobs != reported.generation.logprobs)
        return next((turn for turn in map(_Record.turn, alike) if turn.prompt_ids == reported.prompt_ids), None)

    def draw_seed(self, prompt: EncodedPrompt, asked: int | None) -> int:
        """Give a reply its seed, which no other reply of the rollout has."""
        if not self.key:
            return derive_seed(self._seed, next(self._draws[None]), asked or 0)
        # An agent's calls may run in parallel, and the order in which they arrive must not decide what is sampled.
        call = derive_seed(prompt.written.checksum, asked or 0)
        return derive_seed(self._seed, next(self._draws[call]), call)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Count the current task as a call under way, which the end of the rollout cancels."""
        self._require_open()
        task = asyncio.current_task()
        assert task
        self._waiting.add(task)
        try:
            yield
        finally:
            self._waiting.discard(task)

    @contextmanager
    def delivering(self, completions: Sequence[Completion]) -> Iterator[None]:
        """Record a call's replies, and take them back if the block that sends them fails.

        They are recorded first, since the agent may act on them before the sender runs again.
        """
        self._require_open()
        records = [_record(completion) for completion in completions]
        self._delivered.append(records)
        try:
            yield
        except BaseException:
            self._delivered = [call for call in self._delivered if call is not records]
            raise

    def end(self) -> None:
        self._is_over = True
        self.judge_calls.end()
        for task in self._waiting:  # Gym 0.4.0 would wait for ever, and so would a weight update.
            task.cancel()

    def _require_open(self) -> None:
        if self._is_over:  # The rollout ended while the request was being read.
            raise InvalidRequestError("this rollout is over")


class Sessions:
    """The open sessions, by id and by key."""

    def __init__(self, seed: int, *, replays_routes: bool) -> None:
        self._seed = seed
        self._replays_routes = replays_routes
        self._by_id: dict[str, Session] = {}
        self._keys = Keys[Session]()
        self._anonymous_calls = count()

    @contextmanager
    def open(self, rollout: Rollout, *, with_key: bool) -> Iterator[Session]:
        key = KEY_PREFIX + secrets.token_urlsafe(24) if with_key else ""
        routes = RouteLog() if self._replays_routes and rollout.for_training else None
        session = Session(rollout.group, rollout.seed, key=key, routes=routes, for_training=rollout.for_training)
        if not with_key:
            self._by_id[session.id] = session
        try:
            with self._keys.held(key, session) if with_key else nullcontext():
                yield session
        finally:
            self._by_id.pop(session.id, None)
            session.end()

    def with_key(self, key: str) -> Session | None:
        return self._keys.get(key)

    def named(self, name: object) -> Session | None:
        return self._by_id.get(name) if isinstance(name, str) else None

    def note_judge_failure(self, reason: str) -> None:
        """Note that a call that named no rollout has failed. It may have been for any of those that have no key."""
        for session in self._by_id.values():
            session.judge_calls.note_failure(f"{reason}. The call named no rollout, so all that were under way fail")

    def find(self, name: object, seed: object) -> Session:
        """Find the session that a call with the run's token names. A call that names none gets one to itself."""
        if name is None:
            number = next(self._anonymous_calls)
            return Session(-1 - number, derive_seed(self._seed, "anonymous", number) if seed is None else 0)
        if session := self.named(name):
            return session
        raise InvalidRequestError("this rollout is over")  # Gym 0.4.0 would play on after its caller has hung up.


def _record(completion: Completion) -> _Record:
    """Make a reply's record, and put the reply in the history, where a later call can find it."""
    prompt = completion.prompt
    turn = completion.turn
    prompt.exchanges.append(Exchange(prompt.written, turn.generation.token_ids, completion.raw.text))
    context = prompt.written.context
    return _Record(context, turn.generation, turn.routes, completion.text, completion.truncated)
