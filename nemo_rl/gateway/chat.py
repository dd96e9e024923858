"""One model call, within the limits of the run and of its rollout."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from nemo_rl.concurrency import together
from nemo_rl.config.schema import PolicyConfig
from nemo_rl.errors import ComponentError, ContextOverflowError
from nemo_rl.gateway.chat_format import ChatFormat, EncodedPrompt
from nemo_rl.gateway.reader import RawReply
from nemo_rl.gateway.requests import ChatRequest, InvalidRequestError, Options
from nemo_rl.gateway.sessions import Completion, Session, Sessions
from nemo_rl.protocols import Engine
from nemo_rl.types import Distribution, Generation, GenerationRequest, Rollout, Routes, StopStrings, Turn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """What a call asks of its replies."""

    distribution: Distribution
    max_tokens: int | None = None
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    grammar: str | None = None


class Chat:
    """Answers calls with an engine, and keeps a session for each rollout under way."""

    def __init__(
        self, engine: Engine, chat_format: ChatFormat, policy: PolicyConfig, *, seed: int, max_turns: int
    ) -> None:
        self.format = chat_format
        self.model_name = policy.model_name
        self.sessions = Sessions(seed, replays_routes=policy.router_replay.enabled)
        self._engine = engine
        self._policy = policy
        self._in_training = Distribution.of_training(policy.generation)
        self._in_validation = Distribution.of_validation(policy.generation)
        self._max_turns = max_turns
        self._unwarned_keys = {"temperature", "top_p", "top_k"}

    def session(self, rollout: Rollout, *, with_key: bool = False) -> AbstractContextManager[Session]:
        """Open a session for the rollout. Leaving it ends its key, and aborts its calls that are at the engine."""
        return self.sessions.open(rollout, with_key=with_key)

    async def complete(self, request: ChatRequest, session: Session) -> Completion:
        """Sample one reply for a caller in this process, and record it."""
        completions = await self.reply_to(request, session)
        with session.delivering(completions):
            return completions[0]

    async def reply_to(self, request: ChatRequest, session: Session) -> list[Completion]:
        """Sample the replies to a conversation. They are not recorded until they are delivered."""
        prompt = self.prompt(request, session)
        grammar = self.format.grammars.write(request, prompt.ids, prompt.in_thought)
        max_tokens = request.max_completion_tokens or request.max_tokens
        distribution = self.distribution(request, session)
        sampling = Sampling(distribution, max_tokens, request.seed, request.n, request.stop, grammar)
        return await self.sample(prompt, sampling, session)

    def prompt(self, request: ChatRequest, session: Session) -> EncodedPrompt:
        """Encode a conversation. Where it continues an earlier turn, that turn's own ids are used."""
        with _noting_overflow(session):
            self._require_turn(session)
            return self.format.prompt(request, session.history)

    def raw_prompt(self, prompt: str | list[int], session: Session) -> EncodedPrompt:
        """Encode a text that no template is to see, or take its ids as they are."""
        with _noting_overflow(session):
            self._require_turn(session)
            return self.format.raw_prompt(prompt, session.history)

    async def sample(self, prompt: EncodedPrompt, sampling: Sampling, session: Session) -> list[Completion]:
        """Sample a call's replies. Raises `ContextOverflowError` if the rollout has no turn or no room left."""
        ids = prompt.ids
        if not ids:
            raise InvalidRequestError("the prompt is empty")
        with _noting_overflow(session):
            self._require_turn(session)
            if len(ids) >= self._policy.max_total_sequence_length:
                raise ContextOverflowError(f"the prompt has {len(ids)} tokens")
        with session.sampling():
            seeds = [session.draw_seed(prompt, sampling.seed) for _ in range(sampling.n)]
            if len(seeds) == 1:
                return [await self._sample_one(prompt, sampling, seeds[0], session)]
            return await together(*(self._sample_one(prompt, sampling, seed, session) for seed in seeds))

    def _require_turn(self, session: Session) -> None:
        if session.calls >= self._max_turns:
            # An overflow is the one error after which Gym still scores the episode.
            raise ContextOverflowError(f"the rollout has had its {session.calls} turns (grpo.max_rollout_turns)")

    async def _sample_one(self, prompt: EncodedPrompt, sampling: Sampling, seed: int, session: Session) -> Completion:
        ids = prompt.ids
        reader = self.format.reader
        known_routes = session.routes.known_for(ids) if session.routes else ()
        routes_from = sum(map(len, known_routes)) if session.routes else None
        room = self._policy.max_total_sequence_length - len(ids)
        max_tokens = min(room, sampling.max_tokens or room, self._policy.max_new_tokens)
        stops = StopStrings(tuple(sampling.stop), reader.visible_special_ids) if sampling.stop else None
        wanted = GenerationRequest(
            ids, max_tokens, seed, session.group, routes_from, stops, sampling.grammar, sampling.distribution
        )
        generation = await self._generate(wanted)

        raw = reader.read(generation.token_ids, prompt.in_thought)
        truncated = raw.cut_off
        if any(stop in raw.text for stop in sampling.stop):
            generation, text = self._cut_at_stop(generation, sampling.stop)
            raw = RawReply(text, prompt.in_thought, cut_off=True)
            truncated = False
        routes: tuple[Routes, ...] = ()
        if session.routes and generation.routes is not None:
            routes = (*known_routes, generation.routes.copy())  # Ray's own array would hold on to its object store.
            session.routes.add(ids + generation.token_ids, routes)
        turn = Turn(ids, replace(generation, routes=None), routes)
        return Completion(prompt, turn, raw, reader.text(raw), truncated)

    async def _generate(self, request: GenerationRequest) -> Generation:
        generation = await self._engine.generate(request)
        is_whole = 0 < len(generation.token_ids) == len(generation.logprobs)
        if not (is_whole and math.isfinite(sum(generation.logprobs))):
            raise ComponentError("engine", "its reply is empty, or lacks a finite logprob for each token")
        if request.grammar and len(generation.masks) != len(generation.token_ids):
            raise ComponentError("engine", "its reply lacks the mask that each token was sampled under")
        if request.routes_from is not None:
            rows = len(request.prompt_ids) - request.routes_from + len(generation.token_ids) - 1
            if generation.routes is None or len(generation.routes) != rows:
                raise ComponentError("engine", "its reply lacks the experts of each token, which router replay needs")
        return generation

    def _cut_at_stop(self, generation: Generation, stops: Sequence[str]) -> tuple[Generation, str]:
        """Keep the tokens up to the one that completes a stop string, and the text before that string."""
        ids = generation.token_ids
        decode = self.format.reader.decode

        def has_stop(length: int) -> bool:
            text = decode(ids[:length])
            return any(stop in text for stop in stops)

        end = bisect_left(range(len(ids)), True, key=has_stop)
        text = decode(ids[:end])
        first = min(text.index(stop) for stop in stops if stop in text)
        routes = generation.routes
        if routes is not None:
            routes = routes[: len(routes) - (len(ids) - end)]
        return Generation(ids[:end], generation.logprobs[:end], routes, generation.masks[:end]), text[:first]

    def distribution(self, request: Options, session: Session) -> Distribution:
        """Return what the call's tokens are drawn from. Warn, once for each key, that a request cannot change that."""
        distribution = self._in_training if session.for_training else self._in_validation
        for key in list(self._unwarned_keys):
            asked = getattr(request, key)
            used = getattr(distribution, key)
            if asked is None or asked == used:
                continue
            if key == "top_k" and asked <= 0 and used is None:  # Both mean that there is no limit.
                continue
            self._unwarned_keys.remove(key)
            ours = key if session.for_training else f"val_{key}"
            log.warning("A request asks for %s=%s. Sampling keeps to policy.generation.%s=%s.", key, asked, ours, used)
        return distribution


@contextmanager
def _noting_overflow(session: Session) -> Iterator[None]:
    try:
        yield
    except ContextOverflowError:
        session.was_refused = True
        raise
