"""An episode as one line of `rollouts/` or `validation/`."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import orjson

from nemo_rl.config.secrets import MASK, Redactor, is_secret
from nemo_rl.errors import abridged
from nemo_rl.types import Episode, Group, Json, Segment

_INFO_CHARACTERS = 16_000
_INFO_DEPTH = 12
_LEAST_SHARE = 400  # Of very many items, the first few are worth more than a scrap of each.
_LONGEST_NAME = 200
_CUT = "[... left out ...]"


def rollout_record(group: Group, episode: Episode, redact: Redactor) -> Json:
    return {
        "row": group.row,
        "group": group.id,
        "dataset": writable(group.dataset, redact),
        "status": episode.status,
        "reward": episode.reward,
        "env_reward": episode.env_reward,
        "rewards": {writable(name, redact): value for name, value in episode.rewards.items()},
        "advantage": episode.advantage,
        "policy_version": group.version,
        "agent": episode.agent,
        "error": episode.error and writable(episode.error, redact),
        "left_out": episode.left_out,
        "text": episode.text and writable(episode.text, redact),
        "info": _fitted(episode.info, _INFO_CHARACTERS, redact),
        "turn_advantages": [vars(turn) for turn in episode.turn_advantages],
        "segments": [_segment_record(segment) for segment in episode.segments],
    }


def writable(text: str, redact: Redactor) -> str:
    """Masks the secrets in a text, and escapes lone surrogates, which orjson refuses."""
    return escape_surrogates(redact(text))


def escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _fitted(value: Any, room: int, redact: Redactor, depth: int = 0) -> Any:
    """Makes a JSON value writable, and cuts it to about `room` characters. Secrets are masked before they are cut."""
    match value:
        case str():
            text = writable(value, redact)
            return text if len(text) <= room else abridged(text, room)
        case int() if value.bit_length() > 63:
            return _fitted(str(Decimal(value)), room, redact)
        case list() | dict() if depth == _INFO_DEPTH:
            return _CUT
        case list():
            return _fitted_items(value, room, redact, depth + 1)
        case dict():
            names = [_fitted(name, _LONGEST_NAME, redact) for name in islice(value, room)]
            masked = [MASK if _holds_secret(*entry) else entry[1] for entry in value.items()]
            return dict(zip(names, _fitted_items(masked, room, redact, depth + 1), strict=False))
    return value


def _fitted_items(items: Sequence[Any], room: int, redact: Redactor, depth: int) -> list[Any]:
    """Shares the room among the items. What a short one leaves over goes to those after it."""
    fitted: list[Any] = []
    for item in items:
        if room <= 0:
            return [*fitted, _CUT]
        share = max(room // (len(items) - len(fitted)), min(room, _LEAST_SHARE))
        fitted.append(_fitted(item, share, redact, depth))
        room -= len(orjson.dumps(fitted[-1])) + 1
    return fitted


def _holds_secret(name: str, value: Any) -> bool:
    return isinstance(value, str | list | dict) and is_secret(name)


def _segment_record(segment: Segment) -> Json:
    """Leaves out the routes, which would be many times the size of the rest."""
    return {"token_ids": segment.token_ids, "sampled": segment.sampled, "logprobs": segment.logprobs}
