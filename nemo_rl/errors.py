"""The failures that have a meaning of their own, and how another program's error is quoted."""

import re

# A terminal's colours and links; and colours once more, as JSON and `repr` spell them, however often escaped.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\\{,8}(?:x1b|u001b)\[[\d;]*m")


class InputError(Exception):
    """A config or a data file is wrong. The command exits 2."""


class ComponentError(Exception):
    """A part of a run failed. The command exits 1."""

    def __init__(self, component: str, message: str) -> None:
        super().__init__(component, message)
        self.component = component
        self.message = message

    def __str__(self) -> str:
        return f"{self.component}: {self.message}"


class RolloutError(Exception):
    """One rollout failed. It is tried again, and never becomes a reward."""

    reply: str | None = None  # the text that could not be scored


class NoRewardError(RolloutError):
    """No reward function applies to a rollout's row. It has failed, and another attempt would not help."""


class ContextOverflowError(Exception):
    """A prompt leaves no room for a reply."""


def abridged(error: str, limit: int = 500) -> str:
    """Remove an error's colour codes, and the middle of a long one, since a traceback's cause may be at either end."""
    text = _TERMINAL_CODE.sub("", error)
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"
