"""Hidden states become logprobs, a chunk at a time, so that a micro-batch's logits need never exist at once."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_rl.algorithm.masks import MaskTable
from nemo_rl.algorithm.sampling import sampling_logits
from nemo_rl.config.schema import GenerationConfig
from nemo_rl.policy.kernels import for_any_length, has_kernels
from nemo_rl.types import PolicySpec

CHUNK_LOGITS = {"cuda": 2**27, "cpu": 2**25}
_KEPT_CHUNK = 4  # times as many, which takes fewer calls


class Head:
    def __init__(self, spec: PolicySpec, kept_targets: int = 0) -> None:
        """With more than `kept_targets`, the logits are not kept for the backward pass, but computed again."""
        self._kept_targets = kept_targets
        self._vocab_size = spec.model.vocab_size
        self._pick = _picker(spec)

    def pick(self, logits: Tensor, targets: Tensor, masks: MaskTable | None) -> Tensor:
        """Return the logprobs of `targets` [N] under the distributions that were sampled from, given logits [N, V]."""
        return self._pick(masks.apply(logits) if masks else logits, targets)

    def __call__(
        self, hidden: Tensor, targets: Tensor, masks: MaskTable | None, project: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return the logprobs of `targets` [N], where `project` turns rows of `hidden` [N, H] into logits."""

        def chunk(states: Tensor, tokens: Tensor, allowed: MaskTable | None) -> Tensor:
            logits = project(states)
            if logits.shape[1] > self._vocab_size:  # Tensor parallelism has padded the vocabulary.
                logits = logits[:, : self._vocab_size]
            return self.pick(logits, tokens, allowed)

        keeps = len(targets) <= self._kept_targets and not masks
        size = CHUNK_LOGITS[hidden.device.type] * (_KEPT_CHUNK if keeps else 1)
        count = math.ceil(len(targets) * self._vocab_size / size)
        if count <= 1:
            return chunk(hidden, targets, masks)
        places = torch.arange(len(targets), device=targets.device).chunk(count)
        parts = zip(hidden.chunk(count), targets.chunk(count), [masks and masks[each] for each in places], strict=True)
        run = chunk if keeps else partial(checkpoint, chunk, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([run(*part) for part in parts])


def _picker(spec: PolicySpec) -> Callable[[Tensor, Tensor], Tensor]:
    sampling = spec.config.policy.generation
    if has_kernels(spec) and sampling.temperature and sampling.top_k is None and sampling.top_p == 1:
        from nemo_rl.kernels.pick import pick

        return partial(pick, temperature=sampling.temperature)
    return partial(for_any_length(_pick) if spec.compiled else _pick, sampling=sampling)


def _pick(logits: Tensor, targets: Tensor, sampling: GenerationConfig) -> Tensor:
    logits = sampling_logits(logits, sampling, keep=targets)
    if not torch.compiler.is_compiling():
        return logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    # A comparison fuses with its neighbours in both directions, where a gather's gradient is a scatter that does not.
    chosen = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return torch.where(chosen, logits, 0.0).sum(1) - logits.logsumexp(1)
