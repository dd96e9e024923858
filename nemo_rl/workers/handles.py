"""The driver's side of a worker: each call is a method with the worker's own signature, wherever the worker runs."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, overload

from nemo_rl.errors import ComponentError, InputError
from nemo_rl.placement.places import Place
from nemo_rl.workers.host import EngineWorker, RankWorker, WorkerHost

type Invoke = Callable[..., Awaitable[Any]]  # delivers a method's name and arguments to `WorkerHost.call`

_NEWS_OF_DEATH_S = 3


class WorkerDiedError(ComponentError):
    """The process of a worker has died."""


@overload
def _remote[**P, R](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], *, timed: bool = True
) -> Callable[Concatenate["Handle", P], Coroutine[Any, Any, R]]: ...
@overload
def _remote[**P, R](
    method: Callable[Concatenate[Any, P], R], *, timed: bool = True
) -> Callable[Concatenate["Handle", P], Coroutine[Any, Any, R]]: ...
def _remote(method: Callable[..., Any], *, timed: bool = True) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Make a handle's method that runs `method` in the worker. A `timed` one must end by the handle's timeout."""

    async def call(handle: "Handle", *args: Any, **kwargs: Any) -> Any:
        deadline = asyncio.timeout(handle.timeout_s if timed else None)
        try:
            async with deadline:
                return await handle.invoke(method.__name__, *args, **kwargs)
        except WorkerDiedError:
            handle.alive = False
            raise
        except (InputError, ComponentError):
            raise
        except Exception as error:
            if deadline.expired():
                message = f"{method.__name__} took longer than cluster.worker_timeout_s={handle.timeout_s:g}"
                raise ComponentError(handle.name, message) from None
            raise ComponentError(handle.name, f"{type(error).__name__} in {method.__name__}: {error}") from error

    return call


@dataclass(eq=False)
class Handle:
    """A process that hosts one worker. A call that fails raises an `InputError`, or a `ComponentError` naming it."""

    name: str
    place: Place
    invoke: Invoke
    timeout_s: float | None = None
    alive: bool = True

    watch = _remote(WorkerHost.watch, timed=False)


class RankHandle(Handle):
    import_rank = _remote(WorkerHost.import_rank)
    open_rendezvous = _remote(WorkerHost.open_rendezvous)
    start_rank = _remote(WorkerHost.start_rank)

    logprobs = _remote(RankWorker.logprobs)
    accumulate = _remote(RankWorker.accumulate)
    update = _remote(RankWorker.update)
    applied_updates = _remote(RankWorker.applied_updates)
    begin_save = _remote(RankWorker.begin_save)
    finish_save = _remote(RankWorker.finish_save)
    offload = _remote(RankWorker.offload)
    onload = _remote(RankWorker.onload)
    offer_links = _remote(RankWorker.offer_links)
    accept_links = _remote(RankWorker.accept_links)
    stage_bucket = _remote(RankWorker.stage_bucket)
    send_bucket = _remote(RankWorker.send_bucket)


class EngineHandle(Handle):
    import_engine = _remote(WorkerHost.import_engine)
    start_engine = _remote(WorkerHost.start_engine)

    generate = _remote(EngineWorker.generate, timed=False)  # Its rollout has a deadline.
    connect = _remote(EngineWorker.connect)
    pause = _remote(EngineWorker.pause)
    begin_update = _remote(EngineWorker.begin_update)
    load_bucket = _remote(EngineWorker.load_bucket)
    finish_update = _remote(EngineWorker.finish_update)
    sleep = _remote(EngineWorker.sleep)
    wake = _remote(EngineWorker.wake)


async def find_dead(handles: Iterable[Handle]) -> list[WorkerDiedError]:
    """Wait briefly for news of deaths. A broken collective is often reported before the death that broke it."""
    waits = [asyncio.wait_for(handle.watch(), _NEWS_OF_DEATH_S) for handle in handles]
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    return [outcome for outcome in outcomes if isinstance(outcome, WorkerDiedError)]
