"""The life of a command that starts things: success, an error and a signal all unwind the same exit stack."""

import asyncio
import logging
import resource
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.processes.children import Children
from nemo_rl.protocols import Environment

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 30
_DESCRIPTORS_PER_ROLLOUT = 3  # A rollout holds a connection to Gym, and Gym holds one to the gateway.
_OTHER_DESCRIPTORS = 128
_A_WEEK_S = 7 * 24 * 3600.0


class Job(ABC):
    """A command that starts environments, workers or other children, and leaves none of them behind."""

    def __init__(self, config: Config, redact: Redactor) -> None:
        self.config = _within_descriptor_limit(_untimed(config) if config.env.in_process else config)
        self.redact = redact
        self.children = Children(config.logger.log_dir, config.cluster.pass_env, redact)
        self.stack = AsyncExitStack()
        self._environments: dict[str, Environment] = {}
        self._work: asyncio.Task[None] | None = None
        self._stop: asyncio.Event | None = None
        self._first_signal: int | None = None

    @abstractmethod
    async def work(self) -> None:
        """Do the command's work, and put whatever must be closed afterwards on `self.stack`."""

    async def execute(self) -> int:
        """Run `work` and close what it started. Return the exit code, unless `work` raises."""
        async with self.stack:
            self._work = asyncio.create_task(self.work())
            if threading.current_thread() is threading.main_thread():
                for number in _stop_signals():
                    asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            with suppress(asyncio.CancelledError):
                await self._work
        return 128 + self._first_signal if self._first_signal else 0

    def interrupt(self) -> None:
        """Do to the running job what Ctrl-C does. Any thread may call this."""
        if self._work:
            self._work.get_loop().call_soon_threadsafe(self._on_signal, signal.SIGINT)

    def save_on_signals(self, stop: asyncio.Event) -> None:
        """From now on, have a signal set `stop`. Only a Ctrl-C after that cancels the work."""
        self._stop = stop

    def add_environment(self, name: str, environment: Environment) -> None:
        """Close the environment when the job ends, whether or not it has started by then."""
        self._environments[name] = environment
        self.stack.push_async_callback(_shutdown_environments, self._environments)

    def add_component(self, name: str) -> AsyncExitStack:
        """Return an exit stack for one component. If it fails or hangs in closing, the job warns and goes on."""
        stack = AsyncExitStack()
        self.stack.push_async_callback(_close, name, stack.aclose)
        return stack

    def _on_signal(self, number: int) -> None:
        """Stop the work. Nothing else is ever cancelled, so no signal cuts the exit stack short."""
        self._first_signal = self._first_signal or number
        is_impatient = number == signal.SIGINT and self._stop is not None and self._stop.is_set()
        if self._stop and not is_impatient:
            log.warning("%s: saving, and then stopping. Ctrl-C now stops at once.", signal.Signals(number).name)
            self._stop.set()
        elif self._work and not self._work.cancelling():
            self._work.cancel()


def _stop_signals() -> list[signal.Signals]:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup`, a closed terminal must not stop the job.
        numbers.append(signal.SIGHUP)
    return numbers


async def _shutdown_environments(environments: dict[str, Environment]) -> None:
    """Close each environment once, however often this is called and whatever the others do. Nothing else closes one."""
    closing = [_close(f"environment {name}", environment.close) for name, environment in environments.items()]
    environments.clear()
    await asyncio.gather(*closing)


async def _close(name: str, close: Callable[[], Awaitable[None]]) -> None:
    try:
        await asyncio.wait_for(close(), _CLOSE_TIMEOUT_S)
    except Exception as error:
        log.warning("%s did not close cleanly: %r", name, error)


def _untimed(config: Config) -> Config:
    """Lift the limits that would run out while the driver stands at a breakpoint."""
    keys = ("judge.timeout_s", "cluster.worker_timeout_s")
    return config.changed(dict.fromkeys(keys, _A_WEEK_S))


def _within_descriptor_limit(config: Config) -> Config:
    """Raise the limit on open files to what the rollouts need. If it cannot go so high, lower their number."""
    wanted = _DESCRIPTORS_PER_ROLLOUT * config.env.max_concurrency + _OTHER_DESCRIPTORS
    limit = _raise_descriptor_limit(wanted)
    if limit == resource.RLIM_INFINITY or limit >= wanted:
        return config
    rollouts = max((limit - _OTHER_DESCRIPTORS) // _DESCRIPTORS_PER_ROLLOUT, 1)
    log.warning("With a limit of %d open files, at most %d rollouts run at once. See `ulimit -n`.", limit, rollouts)
    return config.changed({"env.max_concurrency": rollouts})


def _raise_descriptor_limit(wanted: int) -> int:
    """Raise the soft limit on open files toward `wanted`, and return what it is then."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
