"""`env.in_process`: the user's functions run in the driver, where a debugger has the terminal."""

import asyncio
import inspect
import json
import math
import os
import signal
import threading
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from nemo_rl.concurrency import in_thread
from nemo_rl.environments.python.spawner import Loader, Source, as_plain, describe
from nemo_rl.environments.python.user_process import LoadError
from nemo_rl.errors import ComponentError
from nemo_rl.types import Json

_given: dict[str, Callable[..., Any]] = {}  # by reference, the functions that `nemo_rl.train` need not pickle


@dataclass(frozen=True)
class _GivenSource(Source):
    def load(self) -> Callable[..., Any]:
        return _given[f"{self.location}:{self.name}"]


@contextmanager
def lending(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Have these references name the functions themselves, so that what they change is seen by their owner."""
    _given.update(functions)
    try:
        yield
    finally:
        for reference in functions:
            del _given[reference]


@contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables that a process of the user's would have had, and then put the driver's back."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@dataclass
class _Terminal:
    """Lets one call run at a time, in all of a run's environments, so that no two debuggers read the keyboard."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_quit: bool = False


@lru_cache(maxsize=1)
def _terminal_of(loop: asyncio.AbstractEventLoop) -> _Terminal:
    return _Terminal()


class InProcess:
    """Stands in for the processes of `spawner.py`, and answers as they do."""

    def __init__(self, references: Sequence[str], load: Loader) -> None:
        """Import the functions, or raise `LoadError`."""
        self._terminal = _terminal_of(asyncio.get_running_loop())
        try:
            with _as_in_a_script():
                self._function = load(*map(_source, references))
        except BaseException as error:  # A script's own argparse would exit.
            raise LoadError(describe(error)) from None
        self.about: Any = getattr(self._function, "about", None)

    async def call(self, arguments: Sequence[Any], timeout_s: float = math.inf) -> Json:
        """Return the call's answer, however long it takes. The last argument describes its extra parameters."""
        async with self._terminal.turn:
            await asyncio.sleep(0)  # Plain functions that follow each other would keep signals waiting.
            if not self._terminal.has_quit:
                try:
                    with _keeping_ctrl_c():
                        return {"result": _copy(as_plain(await self._run(_copy(arguments))))}
                except (BdbQuit, KeyboardInterrupt):
                    self._terminal.has_quit = True
                except asyncio.CancelledError:
                    raise
                except BaseException as error:  # Code that a model wrote may call `exit`.
                    return {"error": describe(error)}
        raise ComponentError("environment", "your function was stopped from the terminal")

    async def _run(self, arguments: Sequence[Any]) -> Any:
        if arguments[-1]:  # It may wait for the judge, whose calls this thread's loop answers.
            value = await in_thread(self._function, *arguments)
        else:
            with _as_in_a_script():
                value = self._function(*arguments)
        return await value if inspect.isawaitable(value) else value


def _source(reference: str) -> Source:
    location, _, name = reference.rpartition(":")
    return _GivenSource(location, name, None) if reference in _given else Source.read(reference)


def _copy(value: Any) -> Any:
    """Copy a value as sending it to another process would."""
    return json.loads(json.dumps(value))


@contextmanager
def _as_in_a_script() -> Iterator[None]:
    """Let blocking code use `asyncio.run`, and be stopped by Ctrl-C. It stays on this thread, where alarms work."""
    loop = asyncio.get_running_loop()
    with _keeping_ctrl_c(signal.default_int_handler):
        asyncio._set_running_loop(None)
        try:
            yield
        finally:
            asyncio._set_running_loop(loop)


@contextmanager
def _keeping_ctrl_c(meanwhile: Callable[..., Any] | None = None) -> Iterator[None]:
    """Put the driver's handler back afterwards, since pdb's `continue` leaves its own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, meanwhile or handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
