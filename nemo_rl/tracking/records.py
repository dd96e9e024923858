"""An episode as one line of `rollouts/` or `validation/`."""

from typing import Any

from nemo_rl.config.secrets import MASK, Redactor, is_secret
from nemo_rl.types import Episode, Group, Json, Segment


def rollout_record(group: Group, episode: Episode, redact: Redactor) -> Json:
    return {
        "row": group.row,
        "group": group.id,
        "dataset": writable(group.dataset, redact),
        "status": episode.status,
        "reward": episode.reward,
        "env_reward": episode.env_reward,
        "rewards": writable(dict(episode.rewards), redact),
        "advantage": episode.advantage,
        "policy_version": group.version,
        "agent": episode.agent,
        "error": writable(episode.error, redact),
        "left_out": episode.left_out,
        "text": writable(episode.text, redact),
        "info": writable(episode.info, redact),
        "turn_advantages": [vars(turn) for turn in episode.turn_advantages],
        "segments": [_segment_record(segment) for segment in episode.segments],
    }


def writable(value: Any, redact: Redactor) -> Any:
    """Masks the secrets in a JSON value, and escapes lone surrogates, which orjson refuses."""
    match value:
        case str():
            return redact(value).encode(errors="backslashreplace").decode()
        case list():
            return [writable(each, redact) for each in value]
        case dict():
            return {writable(name, redact): _entry(name, each, redact) for name, each in value.items()}
    return value


def _entry(name: str, value: Any, redact: Redactor) -> Any:
    return MASK if isinstance(value, str | list | dict) and is_secret(name) else writable(value, redact)


def _segment_record(segment: Segment) -> Json:
    """Leaves out the routes, which would be many times the size of the rest."""
    return {"token_ids": segment.token_ids, "sampled": segment.sampled, "logprobs": segment.logprobs}
