"""The parameters that a user's function gets only if it names them, whatever its form.

Each has two halves. In the driver, a `Supplier` is open for as long as one call lasts, and describes the value as JSON.
Where the function runs, `build_extras` makes the value from that.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from nemo_rl.errors import InputError
from nemo_rl.judge.client import judge_client

type Supplier = Callable[[], AbstractContextManager[Any]]  # It may raise `RolloutError` on leaving, to fail the call.

# By the parameter's name. Each is given its supplier's description, and whether the function is async.
_BUILDERS: Mapping[str, Callable[[Any, bool], Any]] = {"judge": judge_client}


def extras_named_by(signature: inspect.Signature) -> list[str]:
    return [name for name in _BUILDERS if name in signature.parameters]


def extras_needed_by(signature: inspect.Signature) -> list[str]:
    """Name the extra parameters that have no default."""
    return [name for name in extras_named_by(signature) if signature.parameters[name].default is signature.empty]


def require_supplied(needed: Sequence[str], suppliers: Mapping[str, Supplier], function: str) -> None:
    if "judge" in needed and "judge" not in suppliers:
        raise InputError(f"judge.model_name: {function} has a `judge` parameter, and the run has no judge")


@contextmanager
def supplying(names: Sequence[str], suppliers: Mapping[str, Supplier]) -> Iterator[dict[str, Any]]:
    """Describe the extra parameters of one call. One that the run does not supply keeps its default."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(suppliers[name]()) for name in names if name in suppliers}


def build_extras(described: Mapping[str, Any], is_async: bool) -> dict[str, Any]:
    return {name: _BUILDERS[name](description, is_async) for name, description in described.items()}
