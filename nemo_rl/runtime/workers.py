"""A worker is a plain class. This runs one in the current process; `actors` runs the same in Ray."""

import inspect
import pkgutil
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nemo_rl.concurrency import Thread, together
from nemo_rl.errors import ComponentError, InputError


class Host:
    """Its worker's blocking methods run in order on one thread, and its coroutines on the event loop."""

    def __init__(self) -> None:
        self._thread = Thread()

    async def create(self, path: str, spec: Any) -> None:
        self._worker = await self._thread.run(lambda: pkgutil.resolve_name(path)(spec))

    async def call(self, method: str, *args: Any) -> Any:
        if method == "create":
            return await self.create(*args)
        function = getattr(self._worker, method)
        return await (function(*args) if inspect.iscoroutinefunction(function) else self._thread.run(function, *args))

    def close(self) -> None:
        self._thread.close()


@dataclass(frozen=True, eq=False)
class Worker:
    name: str
    invoke: Callable[..., Awaitable[Any]]

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await self.invoke(method, *args)
        except (InputError, ComponentError):
            raise
        except Exception as error:
            raise ComponentError(self.name, f"{type(error).__name__} in {method}: {error}") from error


async def call_all(workers: Iterable[Worker], method: str, *args: Any) -> list[Any]:
    return await together(*(worker.call(method, *args) for worker in workers))
