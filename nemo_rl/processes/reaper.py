"""Runs a command, and ends everything that it started once it exits or our standard input closes.

The driver holds the other end of that pipe, so nothing outlives it, even if it is killed.
Usage: reaper.py SCRATCH_FOLDER_OR_EMPTY COMMAND...
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_KILL_AFTER_S = 3.0
_GIVE_UP_AFTER_S = 12.0


def main(scratch: str, *command: str) -> int:
    if sys.platform == "linux":  # Orphans become our children, wherever they have hidden.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    over = threading.Event()
    code = 1  # unless the command ends by itself
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def reap() -> None:
        nonlocal code
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == child.pid:
                    code = os.waitstatus_to_exitcode(status)
                    over.set()

    def watch_driver() -> None:
        os.read(0, 1)
        over.set()

    reaping = threading.Thread(target=reap, daemon=True)
    reaping.start()
    threading.Thread(target=watch_driver, daemon=True).start()
    over.wait()
    _end_descendants(child.pid, reaping)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    return code if code >= 0 else 128 - code  # A negative code is a signal, which a shell reports this way.


def _end_descendants(group: int, reaping: threading.Thread) -> None:
    """Asks each descendant once to end, and kills those that are still there after a while.

    `reaping` ends when the kernel says that none is left. psutil misses those whose parent exits while it looks.
    """
    started = time.monotonic()
    asked: set[psutil.Process] = set()
    while reaping.is_alive() and time.monotonic() < started + _GIVE_UP_AFTER_S:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if time.monotonic() > started + _KILL_AFTER_S:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        reaping.join(0.05)
    if sys.platform != "linux":  # There orphans are not our descendants, but most are still in the group.
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
