"""How long the engines have had no requests, or only the last few."""

import time

_TAIL = 0.1  # of the most requests that have run at once since there were none


class EngineLoad:
    def __init__(self) -> None:
        self.requests = 0
        self._most = 0
        self._since = time.perf_counter()
        self._idle_seconds = 0.0
        self._tail_seconds = 0.0

    @property
    def idle_seconds(self) -> float:
        self.add(0)
        return self._idle_seconds

    @property
    def tail_seconds(self) -> float:
        self.add(0)
        return self._tail_seconds

    def add(self, requests: int) -> None:
        """Note that so many requests have started, or ended if that is negative."""
        now = time.perf_counter()
        if not self.requests:
            self._idle_seconds += now - self._since
        elif self.requests <= _TAIL * self._most:
            self._tail_seconds += now - self._since
        self._since = now
        self.requests += requests
        self._most = max(self._most, self.requests) if self.requests else 0
