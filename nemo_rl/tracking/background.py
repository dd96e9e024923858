"""Runs a logger beside training, so that its outage or hang costs only its own records."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from nemo_rl.concurrency import Thread
from nemo_rl.types import Group

log = logging.getLogger(__name__)

MAX_BACKLOG = 1000  # steps
CLOSE_TIMEOUT_S = 30.0


class Sink(Protocol):
    """A logger. Making one, and each call of it, may block for ever or raise."""

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None: ...

    def close(self, has_failed: bool) -> None:
        """`has_failed` says whether an error has ended the run."""


class BackgroundSink:
    """Makes a sink and calls it, all on a thread of its own."""

    def __init__(self, name: str, make_sink: Callable[[], Sink]) -> None:
        self._name = name
        self._sink: Sink | None = None  # stays None if it cannot be made
        self._room = threading.Semaphore(MAX_BACKLOG)
        self._is_failing = False
        self._warned_of_backlog = False
        self._thread = Thread()
        self._thread.run(self._open, make_sink)

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        if self._room.acquire(blocking=False):
            self._thread.run(self._write, step, dict(metrics), samples)
        elif not self._warned_of_backlog:
            self._warned_of_backlog = True
            log.warning("%s is %d steps behind, and misses steps until it catches up.", self._name, MAX_BACKLOG)

    async def close(self, has_failed: bool = False) -> None:
        try:
            await asyncio.wait_for(self._thread.run(self._close, has_failed), CLOSE_TIMEOUT_S)
        except TimeoutError:
            log.warning("%s did not finish within %g s. metrics.jsonl has every step.", self._name, CLOSE_TIMEOUT_S)
        finally:
            self._thread.close()

    def _open(self, make_sink: Callable[[], Sink]) -> None:
        with self._warning_on_failure("start, and is off for this run"):
            self._sink = make_sink()

    def _write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        if self._sink:
            with self._warning_on_failure(f"take step {step}"):
                self._sink.write(step, metrics, samples)
        self._room.release()

    def _close(self, has_failed: bool) -> None:
        if self._sink:
            with self._warning_on_failure("finish"):
                self._sink.close(has_failed)

    @contextmanager
    def _warning_on_failure(self, action: str) -> Iterator[None]:
        """Swallows the sink's exception, with one warning for each outage."""
        try:
            yield
        except Exception as error:
            if not self._is_failing:
                log.warning("%s did not %s: %s", self._name, action, error)
            self._is_failing = True
        else:
            self._is_failing = False
