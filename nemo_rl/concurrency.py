"""Runs work beside other work: blocking calls on threads, and coroutines that fail as one."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class Thread:
    """A thread that runs calls in order. Unlike an executor's thread, it never holds up the end of the process."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def run[T](self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(function, *args))

    def submit[T](self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Do what `run` does, for a caller that has no event loop."""
        future: Future[T] = Future()
        self._calls.put(partial(_fulfil, future, function, args))
        return future

    def close(self) -> None:
        """End the thread after the calls that it already has."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # Its arguments and result would otherwise live until the next call.


def _fulfil[T](future: Future[T], function: Callable[..., T], args: Sequence[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)


async def in_thread[T](function: Callable[..., T], *args: Any) -> T:
    """Run one blocking call on a thread of its own."""
    thread = Thread()
    try:
        return await thread.run(function, *args)
    finally:
        thread.close()


async def together[T](*work: Awaitable[T]) -> list[T]:
    """Gather the results. The first failure cancels the rest, and is raised once they have ended."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def both[A, B](one: Awaitable[A], other: Awaitable[B]) -> tuple[A, B]:
    """Do what `together` does, for two results of different types."""
    results: list[Any] = await together(one, other)
    return results[0], results[1]


async def to_the_end(*work: Awaitable[object]) -> None:
    """Let all the work end, and only then raise the first failure.

    This is for the sides of a collective operation, where cancelling one would strand the others.
    """
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def first(*work: Awaitable[Any]) -> Any:
    """Return the result of whichever ends first, and cancel the rest. In a tie, the one named first wins."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def unless[T](stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T | None:
    """Return the result of `work`. If `stop` is set before there is one, cancel the work and return None."""

    async def stopped() -> None:
        await stop.wait()

    if stop.is_set():
        work.close()
        return None
    return await first(work, stopped())


async def cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
