"""The engine of `nemo-rl check`, which plays a row without the model's weights."""

import random
from typing import Any

import numpy as np

from nemo_rl.models.vocabulary import GrammarMatcher, Vocabulary
from nemo_rl.types import Generation, GenerationRequest, ModelInfo

REPLY = "The answer is 42."
_ENDINGS = ('"', "'", "}", "]", ",", "</think>", "<|end|>", "<channel|>", "</parameter>", "</arg_value>")


class FixedReplyEngine:
    """Gives every request the same reply. A request with a grammar gets a short one that follows the grammar."""

    def __init__(self, tokenizer: Any, model: ModelInfo) -> None:
        self.was_constrained = False  # Some reply was not `REPLY`.
        self.was_asked = False
        self._reply = tokenizer.encode(REPLY, add_special_tokens=False)
        if tokenizer.eos_token_id is not None:
            self._reply.append(tokenizer.eos_token_id)
        self._vocabulary = Vocabulary(tokenizer, model.vocab_size, model.stop_token_ids)
        self._stop_ids = model.stop_token_ids
        self._endings = [ids for text in _ENDINGS if (ids := tokenizer.encode(text, add_special_tokens=False))]
        self._endings += [[token] for token in model.stop_token_ids]

    async def generate(self, request: GenerationRequest) -> Generation:
        self.was_asked = True
        if request.grammar:
            self.was_constrained = True
            return self._follow(self._vocabulary.matcher(request.grammar), request.max_tokens)
        token_ids = self._reply[: request.max_tokens]
        return Generation(token_ids, [0.0] * len(token_ids))

    def _follow(self, matcher: GrammarMatcher, max_tokens: int) -> Generation:
        """Choose among the allowed tokens, and wherever it can be done, start to close what is open."""
        from nemo_rl.algorithm.masks import compress_mask  # It imports torch.

        choose = random.Random(0).choice
        reply = Generation([], [])
        planned: list[int] = []
        for _ in range(max_tokens):
            bits = matcher.allowed()
            is_allowed = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")
            if not planned or not is_allowed[planned[0]]:
                endings = [ids for ids in self._endings if is_allowed[ids[0]]]
                planned = choose(endings) if endings else [choose(np.flatnonzero(is_allowed).tolist())]
            token, *planned = planned
            matcher.advance(token)
            reply.token_ids.append(token)
            reply.logprobs.append(0.0)
            reply.masks.append(compress_mask(bits))
            if token in self._stop_ids:
                break
        return reply
