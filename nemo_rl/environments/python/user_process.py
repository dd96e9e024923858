"""The driver's end of a process that runs a user's function. `spawner.py` is the other end, and has the protocol."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from nemo_rl.placement.nodes import count_cores
from nemo_rl.processes.children import Child, Children, scratch_folder
from nemo_rl.types import Json

_LOAD_TIMEOUT_S = 600
_CANCEL_TIMEOUT_S = 1  # A process that takes longer to cancel a call is blocked.


class LoadError(Exception):
    """The user's function cannot be imported, or has the wrong parameters."""


class ProcessDiedError(Exception):
    """A process died during a call that had it to itself."""


class SharedProcessLostError(Exception):
    """A process died or was blocked while it ran several calls, so nobody knows which of them is to blame."""


@dataclass(frozen=True)
class Loaded:
    """A new process that has imported the function."""

    handle: psutil.Process
    reaper: psutil.Process  # All that the process starts stays below this one.
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    seconds: float  # that the import took
    files: Mapping[str, int]  # the user's modules, and when each was last changed
    about: Any  # what the loaded function says of itself

    @property
    def private_bytes(self) -> int:
        """The memory that another such process would take again."""
        with suppress(psutil.Error):
            memory = self.handle.memory_info()
            return memory.rss - getattr(memory, "shared", 0)
        return 0


@dataclass(frozen=True)
class Spawner:
    """Makes processes by forking one that has imported none of the user's code."""

    child: Child
    address: Path

    async def spawn(self) -> Loaded:
        """Starts a process, and waits until it has imported the function."""
        started = time.monotonic()
        try:
            reader, writer = await asyncio.open_unix_connection(self.address, limit=2**26)
            pid = int(await reader.readline())
        except (OSError, ValueError) as error:
            raise self.child.failure(f"cannot start a process: {error}") from None
        try:
            handle = psutil.Process(pid)
        except psutil.NoSuchProcess:
            handle = None  # Its last line says why it has ended so soon.
        try:
            line = await asyncio.wait_for(reader.readline(), _LOAD_TIMEOUT_S)
            report = json.loads(line) if line else {}
        except TimeoutError:
            report = {"error": f"it was not imported within {_LOAD_TIMEOUT_S} s"}
        if handle and "files" in report:
            seconds = time.monotonic() - started
            return Loaded(handle, self.child.reaper, reader, writer, seconds, report["files"], report["about"])
        writer.close()
        if handle:
            kill_tree(handle)
        raise LoadError(report.get("error", "its process died while it was imported"))


async def start_spawner(
    name: str,
    references: Sequence[str],
    env: Mapping[str, str],
    children: Children,
    stack: AsyncExitStack,
    script: Path,
) -> Spawner:
    """Starts the spawner of the functions at `references`. Closing `stack` ends it, with all it has spawned."""
    scratch = scratch_folder()
    address = scratch / "spawner"
    command: list[str | Path] = [sys.executable, "-P", script, *references, address]
    child = await children.start(name, command, env, scratch=scratch, echo=True)
    stack.push_async_callback(child.stop)
    problem = await child.message(_LOAD_TIMEOUT_S, f"did not start within {_LOAD_TIMEOUT_S} s")
    if problem:
        raise LoadError(problem)
    return Spawner(child, address)


def user_env(max_processes: int | None) -> dict[str, str]:
    """Returns the variables for the user's own code, which gets the user's whole environment."""
    # Left alone, numpy and torch would start a thread for every core in each process.
    threads = max(1, count_cores() // max_processes) if max_processes else 1
    return {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONUNBUFFERED": "1"}


class UserProcess:
    """Sends calls to one process.

    A call holds the process until it ends, or until it awaits something. Then `on_free` offers the process to the next
    call. So a plain function runs one call at a time, and an async one many.
    """

    def __init__(self, loaded: Loaded, on_free: Callable[["UserProcess"], None]) -> None:
        self.holder: int | None = None  # the id of the call that holds it
        self.takes_calls = True
        self.alive = True
        self._loaded = loaded
        self._handle = loaded.handle
        self._reader = loaded.reader
        self._writer = loaded.writer
        self._on_free = on_free
        self._children_at_import = self._child_pids()
        self._ids = count()
        self._holder_shares = True
        self._overlaps = 0  # how many calls have begun beside another
        self._pending: dict[int, asyncio.Future[Json | None]] = {}  # An answer of None means that the process is gone.
        self._listening = asyncio.create_task(self._listen())

    @property
    def computing(self) -> bool:
        """Whether the process takes a core, itself or through a program that it runs."""
        with suppress(psutil.Error):
            return self._handle.status() == psutil.STATUS_RUNNING or self._runs_programs()
        return False

    @property
    def private_bytes(self) -> int:
        return self._loaded.private_bytes

    async def call(self, arguments: Sequence[Any], timeout_s: float, alone: bool) -> Json:
        """Returns the call's answer, or raises `TimeoutError`, `ProcessDiedError` or `SharedProcessLostError`."""
        call_id = next(self._ids)
        self.holder = call_id
        self._holder_shares = not alone
        try:
            if alone and self._pending:
                await asyncio.wait(self._pending.values())
                if not self.takes_calls:
                    raise SharedProcessLostError
            return await self._exchange(call_id, arguments, timeout_s)
        finally:
            if call_id == self.holder or call_id in self._pending:
                self._abandon(call_id)

    def disconnect(self) -> None:
        """Fails the calls that are still running, and takes no more."""
        self.alive = False
        self.takes_calls = False
        self.holder = None
        self._writer.close()
        for answer in self._pending.values():
            answer.set_result(None)
        self._pending.clear()

    async def _exchange(self, call_id: int, arguments: Sequence[Any], timeout_s: float) -> Json:
        overlaps_before = self._overlaps
        if self._pending:
            self._overlaps += 1
        answer: asyncio.Future[Json | None] = asyncio.Future()
        self._pending[call_id] = answer
        self._send({"id": call_id, "arguments": arguments})
        await asyncio.wait([answer], timeout=timeout_s)
        shared = self._overlaps != overlaps_before
        if not answer.done():
            if shared and not await self._cancel_in_time(call_id):
                self._kill()
                raise SharedProcessLostError
            raise TimeoutError
        message = answer.result()
        if message is None:
            raise SharedProcessLostError if shared else ProcessDiedError
        return message

    async def _cancel_in_time(self, call_id: int) -> bool:
        """Cancels a late call, and tells whether the event loop was free to do so. If not, any call may be to blame."""
        answer = self._pending[call_id]
        self.takes_calls = False
        self._send({"id": call_id, "cancel": True})
        await asyncio.wait([answer], timeout=_CANCEL_TIMEOUT_S)
        return answer.done() and answer.result() is not None

    def _abandon(self, call_id: int) -> None:
        """Retires the process, since only killing it ends all that the call has started. Other calls finish first."""
        self.takes_calls = False
        self._send({"id": call_id, "cancel": True})
        self._settle(call_id, None)

    async def _listen(self) -> None:
        with suppress(ConnectionError, ValueError):  # A process may die in the middle of a line.
            async for line in self._reader:
                message = json.loads(line)
                if "waiting" not in message:
                    self._settle(message["id"], message)
                elif self._holder_shares and not self._runs_programs():
                    self._release(message["id"])
        self._kill()

    def _settle(self, call_id: int, message: Json | None) -> None:
        if call_id in self._pending:
            self._pending.pop(call_id).set_result(message)
        self._release(call_id)
        if not self.takes_calls and not self._pending:
            self._kill()

    def _release(self, call_id: int) -> None:
        if call_id == self.holder:
            self.holder = None
            self._on_free(self)

    def _kill(self) -> None:
        if self.alive:
            self.disconnect()
            kill_tree(self._handle)

    def _send(self, message: Json) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    def _runs_programs(self) -> bool:
        """Tells whether a call has a child process. Crowded code graders would time out, and score that as wrong."""
        return bool(self._child_pids() - self._children_at_import)

    def _child_pids(self) -> set[str]:
        """Reads Linux's own list, since psutil would look at every process of the machine."""
        pids: set[str] = set()
        with suppress(OSError):
            for thread in Path(f"/proc/{self._handle.pid}/task").iterdir():
                pids.update((thread / "children").read_text().split())
        return pids


def kill_tree(root: psutil.Process) -> None:
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                process.kill()
