"""Runs a logger beside training, so that its outage or hang costs only its own records."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from nemo_rl.concurrency import Thread
from nemo_rl.types import Group

log = logging.getLogger(__name__)

MAX_BACKLOG = 1000  # steps
CLOSE_TIMEOUT_S = 30.0


class Sink(Protocol):
    """Each call may block for ever, or raise."""

    def open(self) -> None: ...

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None: ...

    def close(self) -> None: ...


class Background:
    def __init__(self, name: str, sink: Sink) -> None:
        self._name, self._sink, self._thread = name, sink, Thread()
        self._room = threading.Semaphore(MAX_BACKLOG)
        self._opened = self._failing = self._warned_of_backlog = False
        self._thread.run(self._open)

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        if self._room.acquire(blocking=False):
            self._thread.run(self._write, step, dict(metrics), samples)
        elif not self._warned_of_backlog:
            self._warned_of_backlog = True
            log.warning("%s is %d steps behind, and misses steps until it catches up.", self._name, MAX_BACKLOG)

    async def close(self) -> None:
        try:
            await asyncio.wait_for(self._thread.run(self._attempt, "finish", self._sink.close), CLOSE_TIMEOUT_S)
        except TimeoutError:
            log.warning("%s did not finish within %g s. metrics.jsonl has every step.", self._name, CLOSE_TIMEOUT_S)
        finally:
            self._thread.close()

    def _open(self) -> None:
        self._opened = self._attempt("start, and is off for this run", self._sink.open)

    def _write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        if self._opened:
            self._attempt(f"take step {step}", lambda: self._sink.write(step, metrics, samples))
        self._room.release()

    def _attempt(self, what: str, call: Callable[[], None]) -> bool:
        """Warns once for each outage."""
        try:
            call()
        except Exception as error:
            if not self._failing:
                log.warning("%s did not %s: %s", self._name, what, error)
            self._failing = True
        else:
            self._failing = False
        return not self._failing
