"""The driver's end of a process in which many agents run at once. `agent_spawner.py` is the other end."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from nemo_rl.concurrency import first
from nemo_rl.environments.python.programs import kill_programs
from nemo_rl.environments.python.user_process import Loaded, kill_tree
from nemo_rl.errors import RolloutError
from nemo_rl.types import Json

_PING_EVERY_S = 0.25
_LONGEST_BLOCK_S = 30
_CANCEL_TIMEOUT_S = 2


class CrowdedError(Exception):
    """A process died or was blocked while it ran several agents, so nobody knows which of them is to blame."""

    def __init__(self, what: str, crowd: int) -> None:
        super().__init__(what)
        self.crowd = crowd


@dataclass(eq=False)
class Seat:
    """One agent's place in a process."""

    number: int
    max_crowd: int  # the most agents that the process may hold while this one is in it
    crowd: int = 1  # the most that it has held
    blocked_s: float = 0.0  # how long the process has been blocked while this one ran
    sent: bool = False
    answer: asyncio.Future[Json | None] = field(default_factory=asyncio.Future)  # None if the process is gone


class AgentProcess:
    """Runs agents in one process, and tells an agent's own failure from one that a neighbour may have caused."""

    def __init__(self, loading: asyncio.Future[Loaded], timeout_s: float, on_change: Callable[[], None]) -> None:
        """It takes agents while it is still `loading`. `on_change` is called whenever it may have made room."""
        self.seats: dict[int, Seat] = {}
        self.alive = True
        self._loading = loading
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._seats_taken = 0
        self._programs: dict[psutil.Process, int] = {}  # how many seats had been taken when each was first seen
        self._retired = False
        self._awaits_pong = False
        self._silent_s = 0.0
        self._how_lost = "died"
        self._ending = asyncio.Event()
        self.serving = asyncio.create_task(self._serve())

    @property
    def loaded(self) -> Loaded | None:
        """The process, from when it has loaded the agent until it ends."""
        if not (self.alive and self._loading.done()) or self._loading.exception():
            return None
        return self._loading.result()

    @property
    def private_bytes(self) -> int:
        """The memory that another such process would take again."""
        return self.loaded.private_bytes if self.loaded else 0

    def retire_if_left_behind(self, programs: set[psutil.Process]) -> bool:
        """Take note of its programs. Retire, and say so, if one has outlived every agent that may have started it."""
        oldest_seat = min(self.seats, default=self._seats_taken)
        is_left_behind = any(self._programs[each] <= oldest_seat for each in programs & self._programs.keys())
        self._programs = {each: self._programs.get(each, self._seats_taken) for each in programs}
        if is_left_behind:
            self._retired = True
            if not self.seats:
                self._ending.set()
        return is_left_behind

    def has_room(self, max_crowd: int) -> bool:
        if self._retired:
            return False
        return len(self.seats) < min([max_crowd, *(seat.max_crowd for seat in self.seats.values())])

    def take_seat(self, max_crowd: int) -> Seat:
        seat = Seat(self._seats_taken, max_crowd)
        self._seats_taken += 1
        self.seats[seat.number] = seat
        for each in self.seats.values():
            each.crowd = max(each.crowd, len(self.seats))
        return seat

    async def play(self, seat: Seat, arguments: Sequence[Any]) -> Json:
        """Return the agent's answer and free its seat. Raises `RolloutError`, `CrowdedError` or `LoadError`."""
        try:
            await asyncio.shield(self._loading)
            seat.sent = True
            self._send({"id": seat.number, "arguments": [seat.number, *arguments]})
            await asyncio.wait([seat.answer], timeout=self._timeout_s)
            if not seat.answer.done():
                raise await self._give_up(seat)
            answer = seat.answer.result()
            if answer is not None:
                return answer
            if seat.crowd > 1:
                raise CrowdedError(self._how_lost, seat.crowd)
            raise RolloutError("the agent's process died")
        finally:
            self._leave(seat)

    async def _give_up(self, seat: Seat) -> Exception:
        """Cancel an agent whose time is up, and return the error that says where it was."""
        self._cancel(seat)
        await asyncio.wait([seat.answer], timeout=_CANCEL_TIMEOUT_S)
        if seat.crowd > 1 and seat.blocked_s > self._timeout_s / 10:
            return CrowdedError("was blocked", seat.crowd)
        late = f"the agent did not return within env.rollout_timeout_s={self._timeout_s:g}"
        answer = seat.answer.result() if seat.answer.done() else None
        if answer is None:
            return RolloutError(f"{late}. It blocks its process, or ignores being cancelled")
        where, found, _ = answer.get("error", "").partition(" raised CancelledError")
        return RolloutError(f"{late}. It was waiting at {where}" if found else late)

    def _cancel(self, seat: Seat) -> None:
        """Also retires the process, since only its end stops the agent's threads and tasks. Others finish first."""
        self._retired = True
        self._send({"id": seat.number, "cancel": True})

    def _leave(self, seat: Seat) -> None:
        del self.seats[seat.number]
        if seat.sent and not seat.answer.done():
            self._cancel(seat)
        if self._retired and not self.seats:
            self._ending.set()
        self._on_change()

    async def _serve(self) -> None:
        try:
            with suppress(Exception):  # Each of its agents gets this error.
                await self._loading
            if not self._loading.exception():
                await self._serve_loaded(self._loading.result())
        finally:
            self.alive = False
            self._retired = True
            for seat in self.seats.values():
                if not seat.answer.done():
                    seat.answer.set_result(None)
            self._on_change()

    async def _serve_loaded(self, loaded: Loaded) -> None:
        try:
            with suppress(psutil.NoSuchProcess):
                await first(self._listen(loaded.reader), self._watch(loaded), self._ending.wait())
        finally:
            self._retired = True
            loaded.writer.close()
            kill_tree(loaded.handle)
            kill_programs(loaded.reaper, loaded.handle.pid)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError, ValueError):  # A process may die in the middle of a line.
            async for line in reader:
                message = json.loads(line)
                self._silent_s = 0.0
                if "pong" in message:
                    self._awaits_pong = False
                elif "waiting" not in message and message["id"] in self.seats:
                    self.seats[message["id"]].answer.set_result(message)

    async def _watch(self, loaded: Loaded) -> None:
        """Return once the process has ended, or has held up several agents for too long."""
        patience_s = min(_LONGEST_BLOCK_S, self._timeout_s / 4)
        while loaded.handle.is_running():  # A fork of the agent's may keep the connection open.
            if not self._awaits_pong:
                self._awaits_pong = True
                self._send({"id": None, "ping": True})
            seconds = await _pause(loaded.handle)
            if self._awaits_pong:
                self._silent_s += seconds
                for seat in self.seats.values():
                    seat.blocked_s += seconds
            if len(self.seats) > 1 and self._silent_s > patience_s:
                self._how_lost = f"was blocked for {patience_s:g} s"
                return

    def _send(self, message: Json) -> None:
        writer = self._loading.result().writer
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")


async def _pause(process: psutil.Process) -> float:
    """Wait for the next ping, and return how much of that time the process has had.

    Time in which it waited for a core does not count. Otherwise a busy machine would look like blocked agents, and
    playing them again in more processes would make it busier.
    """
    before = process.cpu_times().user
    await asyncio.sleep(_PING_EVERY_S)
    if process.status() != psutil.STATUS_RUNNING:
        return _PING_EVERY_S
    return min(process.cpu_times().user - before, _PING_EVERY_S)
