"""Finds the programs that an agent has started, though its process is shared and they may have left its tree.

Each inherits a variable that names the process and the call. The reaper adopts orphans, so all stay below it.
Only `subprocess` lets a program be marked with its call. One that is started in any other way, or from a thread of
the agent's own, may serve several calls, as a pool's workers do. It is known by its process, and ends with that.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import psutil

_OWNER = "NEMO_RL_STARTED_BY"  # "PID:" for the process at large, and "PID:CALL:" for one of its calls


@dataclass
class _Call:
    owner: str
    has_programs: bool = False


_current_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def mark_programs() -> None:
    """From now on, mark what this process starts. `subprocess` has no hook for that, and asyncio goes through it."""
    os.environ[_OWNER] = _owner(os.getpid())
    if sys.platform == "linux":  # Elsewhere, the reaper relies on the group that we are in.
        os.setpgid(0, 0)  # A fork shows the variables that its parent began with, so its group has to mark it.
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_marked(self: Any, *args: Any, **options: Any) -> None:
        if call := _current_call.get():
            call.has_programs = True
            env = options.get("env")
            options["env"] = {**(os.environ if env is None else env), _OWNER: call.owner}
        start(self, *args, **options)

    subprocess.Popen.__init__ = start_marked  # type: ignore[method-assign]


@contextmanager
def own_programs(number: int, reaper: psutil.Process) -> Iterator[None]:
    """Kill, on leaving, the programs that were started within the block, or by its tasks and `asyncio.to_thread`."""
    call = _Call(_owner(os.getpid(), number))
    token = _current_call.set(call)
    try:
        yield
    finally:
        _current_call.reset(token)
        if call.has_programs:
            _kill_all(reaper, call.owner)


def kill_programs(reaper: psutil.Process, pid: int) -> None:
    """Kill all the programs of the process `pid`, which may be dead already."""
    _kill_all(reaper, _owner(pid), group=pid)


def find_programs(
    reaper: psutil.Process, pids: Collection[int], spared: Collection[int] = ()
) -> dict[int, set[psutil.Process]]:
    """Return the living programs of each of the processes `pids`, but for `spared` and what those have started."""
    programs: dict[int, set[psutil.Process]] = {pid: set() for pid in pids}
    owners: dict[int, int | None] = {pid: pid for pid in pids} | dict.fromkeys(spared)
    with suppress(psutil.Error):
        for process in reaper.children(recursive=True):  # A parent comes before its children.
            with suppress(psutil.Error, OSError):
                if process.pid in owners or process.status() == psutil.STATUS_ZOMBIE:
                    continue
                parent = process.ppid()
                if parent in owners:
                    owners[process.pid] = owners[parent]
                elif (marked := _marked_with(process)) in programs:
                    owners[process.pid] = marked
                if owner := owners.get(process.pid):
                    programs[owner].add(process)
    return programs


def _marked_with(orphan: psutil.Process) -> int:
    """Return the pid in a process's variable, or else its group."""
    marked = orphan.environ().get(_OWNER, "").partition(":")[0]
    return int(marked) if marked.isdecimal() else os.getpgid(orphan.pid)


def _owner(*numbers: int) -> str:
    return "".join(f"{number}:" for number in numbers)


def _kill_all(reaper: psutil.Process, owner: str, group: int | None = None) -> None:
    killed: set[psutil.Process] = set()
    while found := set(_find(reaper, owner, group)) - killed:  # One may have started another in the meantime.
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


def _find(reaper: psutil.Process, owner: str, group: int | None) -> Iterator[psutil.Process]:
    with suppress(psutil.Error):
        for process in reaper.children(recursive=True):
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == group or process.environ().get(_OWNER, "").startswith(owner):
                    yield process
                    yield from process.children(recursive=True)  # They may have cleared their variables.
