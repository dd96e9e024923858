"""The parameters that a user's function gets only if it names them, whatever its form.

Each has two halves. In the driver, a `Supplier` is open for as long as one call lasts, and describes the value as JSON.
Where the function runs, `build_extras` makes the value from that.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

type Supplier = Callable[[], AbstractContextManager[Any]]  # It may raise `RolloutError` on leaving, to fail the call.

# By the parameter's name. Each is given its supplier's description, and whether the function is async.
_BUILDERS: Mapping[str, Callable[[Any, bool], Any]] = {}


def extras_named_by(signature: inspect.Signature) -> list[str]:
    return [name for name in _BUILDERS if name in signature.parameters]


@contextmanager
def supplying(names: Sequence[str], suppliers: Mapping[str, Supplier]) -> Iterator[dict[str, Any]]:
    """Describe the extra parameters of one call. One that the run does not supply keeps its default."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(suppliers[name]()) for name in names if name in suppliers}


def build_extras(described: Mapping[str, Any], is_async: bool) -> dict[str, Any]:
    return {name: _BUILDERS[name](description, is_async) for name, description in described.items()}
