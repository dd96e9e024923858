"""The failures that have a meaning of their own."""


class InputError(Exception):
    """A config or a data file is wrong. The command exits 2."""


class ComponentError(Exception):
    """A part of a run failed. The command exits 1."""

    def __init__(self, component: str, message: str) -> None:
        super().__init__(component, message)
        self.component, self.message = component, message

    def __str__(self) -> str:
        return f"{self.component}: {self.message}"


class RolloutError(Exception):
    """One rollout failed. It is tried again, and never becomes a reward."""


class ContextOverflowError(Exception):
    """A prompt leaves no room for a reply."""
