"""A judge is loaded and served by the policy's code, whose messages name the policy's keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_rl.config.schema import JudgeConfig
from nemo_rl.errors import InputError

_SHARED_KEY = re.compile(rf"\bpolicy\.(?:generation\.)?(?=(?:{'|'.join(JudgeConfig.model_fields)})\b)")


def in_judge_keys(message: str) -> str:
    return _SHARED_KEY.sub("judge.", message)


@contextmanager
def naming_judge_keys() -> Iterator[None]:
    """Make an `InputError` from the block name the judge's keys."""
    try:
        yield
    except InputError as error:
        message = in_judge_keys(str(error))
        raise InputError(message if message.startswith("judge.") else f"judge.model_name: {message}") from None
