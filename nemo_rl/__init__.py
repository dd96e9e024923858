"""A GRPO trainer. The names below, the config keys and the command line are all of its public surface."""

from typing import TYPE_CHECKING, Any

from nemo_rl.errors import ComponentError, InputError

if TYPE_CHECKING:
    from nemo_rl.api import Result, train

__all__ = ["ComponentError", "InputError", "Result", "train"]


def __getattr__(name: str) -> Any:
    """Late, so that `--help` imports nothing heavy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nemo_rl import api

    return getattr(api, name)
