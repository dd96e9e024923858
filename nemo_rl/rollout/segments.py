"""Model calls become training sequences, in which each sampled token stands once, in its own context."""

from collections.abc import Sequence

import numpy as np

from nemo_rl.errors import RolloutError
from nemo_rl.types import Segment, Turn


def to_segments(turns: Sequence[Turn]) -> tuple[Segment, ...]:
    """Turns merge while each prompt extends the last; a rewritten history starts a new segment."""
    runs: list[list[Turn]] = []
    seen: list[int] = []
    for turn in turns:
        if not runs or turn.prompt_ids[: len(seen)] != seen:
            runs.append([])
        runs[-1].append(turn)
        seen = turn.prompt_ids + turn.generation.token_ids
    return tuple(map(_merge, runs))


def _merge(turns: Sequence[Turn]) -> Segment:
    token_ids = np.array(turns[-1].prompt_ids + turns[-1].generation.token_ids, np.int64)
    sampled, logprobs = np.zeros(len(token_ids), bool), np.zeros(len(token_ids), np.float32)
    for turn in turns:
        start, reply = len(turn.prompt_ids), turn.generation
        if len(reply.token_ids) != len(reply.logprobs):
            raise RolloutError(f"a reply has {len(reply.token_ids)} token ids but {len(reply.logprobs)} logprobs")
        sampled[start : start + len(reply.token_ids)] = True
        logprobs[start : start + len(reply.token_ids)] = reply.logprobs
    if not turns[0].prompt_ids:
        raise RolloutError("a reply has no prompt token ids")
    if not np.isfinite(logprobs).all():
        raise RolloutError("a sampled token's logprob is not finite")
    return Segment(token_ids, sampled, logprobs)
