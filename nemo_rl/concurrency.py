"""Work beside other work: blocking calls on threads, and coroutines that fail as one."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any


class Thread:
    """Runs calls in order. Unlike an executor's, it never holds up the end of the process."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def run[T](self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, function, args))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function, args = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)
            del call, future, function, args


async def in_thread[T](function: Callable[..., T], *args: Any) -> T:
    thread = Thread()
    try:
        return await thread.run(function, *args)
    finally:
        thread.close()


async def together(*work: Awaitable[Any]) -> list[Any]:
    """Like `gather`, but the first failure cancels the rest, and waits for them, before it is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel(tasks)
        raise


async def to_the_end(*work: Awaitable[Any]) -> None:
    """Raises the first failure only once all have ended: cancelling one side of a collective would strand another."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def first(*work: Awaitable[Any]) -> Any:
    """The result of whichever ends first; in a tie, of the one named first. The rest are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def unless[T](stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T | None:
    """The result of `work`; or None, if `stop` is set first."""

    async def stopped() -> None:
        await stop.wait()

    if stop.is_set():
        work.close()
        return None
    return await first(work, stopped())


async def cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
