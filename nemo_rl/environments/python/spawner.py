"""Runs a user's function in a new process for each connection. `reward_spawner.py` and `agent_spawner.py` start it.

This process only forks, and never imports the user's code: sockets, threads and locks that an import makes would be
shared by every fork. Each fork imports the code itself and calls it on its main thread, where alarms work.

A fork first sends its pid, and then `{"files": ..., "about": ...}` once it has loaded the function, or
`{"error": ...}`. After that each line is JSON with a call's `id`. The driver sends `arguments` or `cancel`. The fork
answers with `result` or `error`, and before that with `waiting` if the call has left the event loop free for others. A
`ping` gets a `pong`, once that loop is free.
"""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import io
import json
import linecache
import os
import pickle
import socket
import socketserver
import sys
import sysconfig
import traceback
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_NEMO_RL = str(Path(__file__).parents[2]) + os.sep
_PLUMBING = (str(Path(__file__).parent) + os.sep, "<frozen ", importlib.__file__, inspect.__file__)
_MAX_THREADS = 4096  # for `asyncio.to_thread`, whose default of a few would make the calls queue


@dataclass(frozen=True)
class Source:
    """Where the function is. A file is read once, so that editing it does not change the run halfway."""

    location: str  # a file's path, or a module's name
    name: str
    content: bytes | None  # the file's

    @classmethod
    def read(cls, reference: str) -> Self:
        location, _, name = reference.rpartition(":")
        if not location.endswith((".py", ".pickle")):
            return cls(location, name, None)
        path = Path(location).expanduser().absolute()
        return cls(str(path), name, path.read_bytes())

    def load(self) -> Callable[..., Any]:
        if self.content is None:
            sys.path.append(os.getcwd())
            return getattr(importlib.import_module(self.location), self.name)
        if self.location.endswith(".pickle"):
            return self._unpickle(io.BytesIO(self.content))
        return getattr(self._execute(importlib.util.decode_source(self.content)), self.name)

    def _unpickle(self, file: io.BytesIO) -> Callable[..., Any]:
        """Reads what `pickle_function` wrote for `nemo_rl.train`."""
        import_path, sources = pickle.load(file)
        sys.path[:] = import_path
        for filename, text in sources.items():
            remember_source(filename, text)
        return pickle.load(file)

    def _execute(self, text: str) -> Any:
        """Run the file as a module, once, however many of its functions are loaded."""
        name = "nemo_rl_user_" + hashlib.sha256(ascii((self.location, text)).encode()).hexdigest()[:12]
        if name in sys.modules:
            return sys.modules[name]
        sys.path.insert(0, os.path.dirname(self.location))
        spec = importlib.util.spec_from_file_location(name, self.location)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        remember_source(self.location, text)
        try:
            exec(compile(text, self.location, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        return module


type Loader = Callable[..., Callable[..., Any]]  # takes a `Source` for each reference


def remember_source(filename: str, text: str) -> None:
    """Has tracebacks quote `text`, whether or not the file exists and still holds it."""
    linecache.cache[filename] = (len(text), None, io.StringIO(text).readlines(), filename)


class CallServer:
    """Answers the driver's calls to a function, with one event loop for the life of the process."""

    def __init__(self, function: Callable[..., Any], loop: asyncio.AbstractEventLoop, link: socket.socket) -> None:
        self._function = function
        self._loop = loop
        self._reader, self._writer = loop.run_until_complete(asyncio.open_unix_connection(sock=link, limit=2**31))
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def serve(self) -> None:
        """Runs the loop only between requests, so that a plain function may run a loop of its own."""
        while line := self._loop.run_until_complete(self._reader.readline()):
            request = json.loads(line)
            if "arguments" in request:
                self._begin(request["id"], request["arguments"])
            elif "ping" in request:
                self._send(request["id"], {"pong": True})
            elif request["id"] in self._tasks:
                self._tasks[request["id"]].cancel()

    def _begin(self, call_id: int, arguments: list[Any]) -> None:
        try:
            value = self._function(*arguments)
            if inspect.isawaitable(value):
                self._tasks[call_id] = self._loop.create_task(self._finish(call_id, value))
                self._loop.call_soon(self._say_if_waiting, call_id)  # This runs after the task's first step.
            else:
                self._send(call_id, {"result": as_plain(value)})
        except BaseException as error:  # Code that a model wrote may call `exit`.
            self._send(call_id, {"error": describe(error)})

    async def _finish(self, call_id: int, pending: Awaitable[Any]) -> None:
        try:
            self._send(call_id, {"result": as_plain(await pending)})
        except BaseException as error:  # The answer to a cancellation shows the driver that the loop still runs.
            self._send(call_id, {"error": describe(error)})
        del self._tasks[call_id]

    def _say_if_waiting(self, call_id: int) -> None:
        if call_id in self._tasks:
            self._send(call_id, {"waiting": True})

    def _send(self, call_id: int, message: dict[str, Any]) -> None:
        self._writer.write(as_line({"id": call_id, **message}))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's parameters. A decorator's own count, unless it only passes them on."""
    if inspect.isfunction(function):
        own = inspect.signature(function, follow_wrapped=False)
        kinds = {each.kind for each in own.parameters.values()}
        if inspect.Parameter.VAR_POSITIONAL not in kinds and kinds != {inspect.Parameter.VAR_KEYWORD}:
            return own
    return inspect.signature(function)


def require_signature(function: Callable[..., Any], *names: str, keywords: Sequence[str] = ()) -> None:
    """Raises `TypeError` unless the function can be called with one argument for each of `names`, and `keywords`."""
    signature = signature_of(function)
    try:
        signature.bind(*names, **dict.fromkeys(keywords))
    except TypeError as error:
        call = ", ".join([*names, *(f"{keyword}=..." for keyword in keywords)])
        raise TypeError(f"it is called as ({call}), but its parameters are {signature}: {error}") from None


def is_async(function: Callable[..., Any]) -> bool:
    """Tells whether a function, the one that a partial wraps, or an object's call is `async def`."""
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def as_plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Converts what a function returned to what JSON can hold. The driver decides whether that is a reward."""
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in within:  # It contains itself.
        return "..."
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return {str(name): as_plain(entry, within) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(entry, within) for entry in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, RuntimeError):  # An array may hold several numbers.
            return float(value)
    return as_plain(value.tolist()) if hasattr(value, "tolist") else repr(value)


def describe(error: BaseException) -> str:
    """Describes an exception: first the user's own line that led to it, then its callers and where it was raised."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    what = f"{type(error).__name__}: {error}"
    if isinstance(error, BdbQuit):
        what += "a breakpoint needs env.in_process=true, since this process has no terminal"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_plumbing(frame.filename)]
    if not frames:
        return what
    # A function from an installed package has no line of the user's, so its own line stands in.
    own = [frame for frame in frames if is_users(frame)] or frames[:1]
    *callers, last = own[-4:]
    culprit = f"`{last.line}` raised" if last.line else "raised"
    lines = [f"{place(last)}: {culprit} {what}"]
    lines += [f"  called from {place(frame)}" for frame in reversed(callers)]
    if frames[-1] is not last:
        lines.append(f"  raised at {place(frames[-1])}")
    return "\n".join(lines)


def place(frame: traceback.FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}, in {frame.name}"


def is_plumbing(filename: str) -> bool:
    """Tells whether a frame only loads or calls the user's code."""
    return filename.startswith(_PLUMBING)


def is_users(frame: traceback.FrameSummary) -> bool:
    """Tells whether a frame shows a line that the user wrote. Code that was given to `exec` has no line."""
    return bool(frame.line) and not is_installed(frame.filename) and not frame.filename.startswith(_NEMO_RL)


def is_installed(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) or "site-packages" in filename or "dist-packages" in filename


def imported_files(sources: Sequence[Source]) -> dict[str, int]:
    """Returns when each of the user's imported files was last changed, but for those that were read only once."""
    read_once = {source.location for source in sources}
    files = {}
    for module in list(sys.modules.values()):
        path = inspect.getattr_static(module, "__file__", None)  # Asking a lazy module would import it.
        if isinstance(path, str) and path not in read_once and not (is_installed(path) or is_plumbing(path)):
            with suppress(OSError):
                files[path] = os.stat(path).st_mtime_ns
    return files


def as_line(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def run_fork(sources: Sequence[Source], load: Loader, link: socket.socket) -> None:
    link.sendall(as_line(os.getpid()))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)  # A client that is made at import may bind itself to the loop.
    try:
        function = load(*sources)
    except BaseException as error:  # A script's own argparse would exit.
        link.sendall(as_line({"error": describe(error)}))
        return
    link.sendall(as_line({"files": imported_files(sources), "about": getattr(function, "about", None)}))
    if loop.is_closed():  # The import has run it and closed it.
        loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    CallServer(function, loop, link).serve()


class ForkingServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    """Forks for each connection. The fork loads the function, and serves it until the connection ends."""

    max_children = 2**20  # The driver keeps count.
    request_queue_size = 1024

    def __init__(self, address: str, run: Callable[[socket.socket], None]) -> None:
        super().__init__(address, socketserver.BaseRequestHandler)
        self._run = run

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(ConnectionError):  # The driver has let go of this process.
            self._run(request)


def main(references: Sequence[str], address: str, load: Loader) -> None:
    try:
        sources = [Source.read(reference) for reference in references]
    except OSError as error:
        print("@nemo-rl", json.dumps(str(error)))
        return
    with ForkingServer(address, partial(run_fork, sources, load)) as server:
        print("@nemo-rl null")
        server.serve_forever()
