"""The distribution that is sampled from. The torch engine and the trainer both use this; vLLM does the same."""

import torch
from torch import Tensor

from nemo_rl.config.schema import GenerationConfig
from nemo_rl.types import Distribution


def sampling_logits(logits: Tensor, config: GenerationConfig | Distribution, keep: Tensor | None = None) -> Tensor:
    """Apply temperature, then top-k, then top-p, to logits [N, V].

    The tokens in `keep` [N] always survive. They were sampled, but rounding or newer weights can push one just
    past the cut, where its logprob would be minus infinity.
    """
    logits = logits.float()
    if config.temperature == 0:  # Greedy decoding reports the model's own logprobs, as vLLM does.
        return logits
    if config.temperature != 1:
        logits = logits / config.temperature
    if config.top_k is None and config.top_p == 1:
        return logits
    best = logits.detach().topk(min(config.top_k or logits.shape[1], logits.shape[1])).values
    if config.top_p < 1:
        probs = best.softmax(1)
        best = best.masked_fill(probs.cumsum(1) - probs >= config.top_p, torch.inf)
    dropped = logits < best.amin(1, keepdim=True)
    if keep is not None:
        dropped = dropped.scatter(1, keep[:, None], False)
    return logits.masked_fill(dropped, -torch.inf)
