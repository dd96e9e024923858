"""A small engine for CPUs: continuous batching, a KV cache, and one prefill for each group."""

import asyncio
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nemo_rl.algorithm.masks import MaskTable, compress_mask
from nemo_rl.algorithm.sampling import sampling_logits
from nemo_rl.concurrency import Thread, in_thread
from nemo_rl.engines.decoders import ATTENTION, BatchedDecoder, Decoder, PlainDecoder
from nemo_rl.engines.route_recorder import RouteRecorder
from nemo_rl.models.families import family_of
from nemo_rl.models.loading import load_model, stored_names
from nemo_rl.models.names import StoredNames, tensors_of
from nemo_rl.models.vocabulary import GrammarError, GrammarMatcher, vocabulary_of
from nemo_rl.types import Distribution, EngineSpec, Generation, GenerationRequest, Routes, TokenMask
from nemo_rl.weights.buckets import Manifest
from nemo_rl.weights.transport import Link, Receiver


@dataclass(eq=False)
class _Sequence:
    request: GenerationRequest
    result: asyncio.Future[Generation]
    random: random.Random  # its own, so that a sample does not depend on its neighbours
    matcher: GrammarMatcher | None
    reply: Generation = field(default_factory=lambda: Generation([], []))
    routes: list[Routes] = field(default_factory=list)  # in pieces, if the request wants them

    def add_routes(self, routes: Routes | None) -> None:
        """Take the routes of a pass that ended at its latest token. Tokens that are computed again keep their first."""
        if routes is not None and self.request.routes_from is not None:
            self.routes.append(routes[-1:] if self.reply.token_ids else routes[self.request.routes_from :])

    def next_mask(self) -> TokenMask | None:
        return compress_mask(self.matcher.allowed()) if self.matcher else None

    def add_token(self, token: int, logprob: float, mask: TokenMask | None) -> None:
        self.reply.token_ids.append(token)
        self.reply.logprobs.append(logprob)
        if self.matcher and mask:
            self.reply.masks.append(mask)
            self.matcher.advance(token)

    @property
    def grammar_error(self) -> str:
        return self.matcher.error if self.matcher else ""

    def finished_reply(self) -> Generation:
        return replace(self.reply, routes=np.concatenate(self.routes)) if self.routes else self.reply


class _RunningBatch:
    """The sequences that are being decoded, with their keys and values."""

    def __init__(self, model: Any, spec: EngineSpec, recorder: RouteRecorder | None) -> None:
        self._spec = spec
        self._recorder = recorder
        self._in_training = Distribution.of_training(spec.config.policy.generation)
        self._stop_ids = spec.model.stop_token_ids
        self._decoder: Decoder = BatchedDecoder(model) if _decodes_in_batches(spec) else PlainDecoder(model)
        self._prefill = lru_cache(maxsize=16)(self._compute_prompt)
        self.sequences: list[_Sequence] = []  # in the order of the decoder's rows

    def forget_prompts(self) -> None:
        self._prefill.cache_clear()

    @torch.no_grad()
    def step(self, new: list[_Sequence]) -> list[_Sequence]:
        """Take in the `new` sequences, sample one token for every sequence, and return those that have ended."""
        if self._recorder:
            self._recorder.clear()  # A step that failed may have left some.
        logits = []
        if self.sequences:
            logits.append(self._decode())
        for sequence in new:
            if not sequence.result.cancelled():
                first, state, routes = self._prefill(tuple(sequence.request.prompt_ids + sequence.reply.token_ids))
                sequence.add_routes(routes)
                self._decoder.append(state)
                self.sequences.append(sequence)
                logits.append(first[None])
        if logits:
            self._sample(torch.cat(logits))
        ended = [row for row, sequence in enumerate(self.sequences) if self._has_ended(sequence)]
        return [self._remove(row) for row in reversed(ended)]

    def _compute_prompt(self, token_ids: tuple[int, ...]) -> tuple[Tensor, Any, Routes | None]:
        logits, state = self._decoder.prefill(token_ids)
        return logits, state, self._recorder.take() if self._recorder else None

    def _decode(self) -> Tensor:
        logits = self._decoder.decode([each.reply.token_ids[-1] for each in self.sequences])
        if self._recorder:
            for sequence, routes in zip(self.sequences, self._recorder.take(), strict=True):
                sequence.add_routes(routes[None])
        return logits

    def _sample(self, logits: Tensor) -> None:
        masks = [sequence.next_mask() for sequence in self.sequences]
        if table := MaskTable.of(masks, logits.device):
            logits = table.apply(logits)
        by_distribution = defaultdict(list)
        for row, sequence in enumerate(self.sequences):
            by_distribution[sequence.request.distribution or self._in_training].append(row)
        for distribution, rows in by_distribution.items():
            sequences = [self.sequences[row] for row in rows]
            tokens, logprobs = _draw(logits[rows], distribution, [each.random.random() for each in sequences])
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
                self.sequences[row].add_token(token, logprob, masks[row])

    def _has_ended(self, sequence: _Sequence) -> bool:
        tokens = sequence.reply.token_ids
        request = sequence.request
        if sequence.result.cancelled() or sequence.grammar_error:
            return True
        if len(tokens) >= request.max_tokens or tokens[-1] in self._stop_ids:
            return True
        return request.stop is not None and vocabulary_of(self._spec).completes_stop(request.stop, tokens)

    def _remove(self, row: int) -> _Sequence:
        self._decoder.remove(row)
        removed = self.sequences[row]
        self.sequences[row] = self.sequences[-1]
        self.sequences.pop()
        return removed


class TorchEngine:
    def __init__(self, spec: EngineSpec, model: Any, names: StoredNames) -> None:
        self._spec = spec
        self._model = model
        self._names = names
        self._waiting: deque[_Sequence] = deque()
        self._recorder = RouteRecorder(model) if spec.config.policy.router_replay.enabled else None
        self._running = _RunningBatch(model, spec, self._recorder)
        self._turn = asyncio.Lock()  # held for one step, or for a whole weight update
        self._updating = False
        self._thread = Thread()
        self._stepping: asyncio.Task[None] | None = None
        self._receiver: Receiver | None = None
        self._parts: dict[str, Tensor] = {}  # of tensors whose other parts come in a later bucket

    @classmethod
    async def start(cls, spec: EngineSpec) -> Self:
        model = await in_thread(_load, spec)
        return cls(spec, model, await in_thread(stored_names, spec.model, spec.config.policy))

    async def generate(self, request: GenerationRequest) -> Generation:
        matcher = await self._thread.run(self._start_grammar, request.grammar) if request.grammar else None
        sequence = _Sequence(request, asyncio.get_running_loop().create_future(), random.Random(request.seed), matcher)
        self._waiting.append(sequence)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        reply = await sequence.result
        if sequence.grammar_error:
            raise GrammarError(sequence.grammar_error)
        return reply

    async def connect(self, links: list[Link]) -> None:
        self._receiver = await self._thread.run(Receiver, links[0], torch.device(self._spec.device))

    async def pause(self) -> None:
        if not self._updating:
            self._updating = await self._turn.acquire()

    async def begin_update(self) -> None:
        self._parts = {}
        await self.pause()

    async def load_bucket(self, manifest: Manifest) -> None:
        assert self._receiver
        await self._thread.run(self._receiver.receive, manifest, self._load_tensors)

    async def finish_update(self, version: int) -> None:
        self._running.forget_prompts()
        if self._spec.config.grpo.async_grpo.recompute_kv_cache_after_weight_updates:
            self._waiting.extendleft(self._running.sequences)
            self._running = _RunningBatch(self._model, self._spec, self._recorder)
        self._updating = False
        self._turn.release()

    async def sleep(self) -> None:
        self._running.forget_prompts()
        await self._thread.run(self._model.to, "cpu")
        torch.cuda.empty_cache()

    async def wake(self, weights_only: bool) -> None:
        await self._thread.run(self._model.to, self._spec.device)

    def _start_grammar(self, grammar: str) -> GrammarMatcher:
        return vocabulary_of(self._spec).matcher(grammar)

    def _load_tensors(self, tensors: list[tuple[str, Tensor]]) -> None:
        arrived = self._parts | dict(tensors)
        own = tensors_of(self._model)
        for name, tensor in self._names.from_stored(arrived):
            own[name].copy_(tensor)
        self._parts = {name: arrived[name].clone() for name in self._names.incomplete(arrived)}

    async def _step_until_idle(self) -> None:
        while self._waiting or self._running.sequences:
            async with self._turn:
                await self._step()

    async def _step(self) -> None:
        room = self._spec.max_sequences - len(self._running.sequences)
        new = [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]
        involved = self._running.sequences + new
        try:
            ended = await self._thread.run(self._running.step, new)
        except Exception as error:
            self._running = _RunningBatch(self._model, self._spec, self._recorder)
            for sequence in involved:
                if not sequence.result.done():
                    sequence.result.set_exception(error)
            return
        for sequence in ended:
            if not sequence.result.done():
                sequence.result.set_result(sequence.finished_reply())


def _draw(logits: Tensor, distribution: Distribution, uniforms: list[float]) -> tuple[list[int], list[float]]:
    """Return a token and its logprob for each row of logits [N, V], given a number from [0, 1) for each."""
    logprobs = sampling_logits(logits, distribution).log_softmax(1)
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    if distribution.temperature == 0:
        tokens = logits.argmax(1, keepdim=True)
    else:
        draws = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, draws, right=True)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _load(spec: EngineSpec) -> Any:
    attention = ATTENTION if _decodes_in_batches(spec) else None
    model = load_model(spec.model, spec.config.policy, getattr(torch, spec.precision), attention)
    return model.requires_grad_(False).to(spec.device)


def _decodes_in_batches(spec: EngineSpec) -> bool:
    return not (spec.model.plain_reason or family_of(spec.model.family).own_cache)
