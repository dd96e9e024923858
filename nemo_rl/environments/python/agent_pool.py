"""The user's agent, played many at a time in each of a few processes."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack
from pathlib import Path
from typing import Any

from nemo_rl.concurrency import cancel
from nemo_rl.config.schema import EnvConfig
from nemo_rl.environments.python.agent_process import AgentProcess, CrowdedError, Seat
from nemo_rl.environments.python.extras import Supplier, require_supplied, supplying
from nemo_rl.environments.python.in_process import InProcess, with_variables
from nemo_rl.environments.python.process_pool import MAX_STANDING, memory_limit, processes_that_fit
from nemo_rl.environments.python.programs import find_programs
from nemo_rl.environments.python.user_process import Loaded, LoadError, Spawner, start_spawner, user_env
from nemo_rl.errors import InputError, RolloutError
from nemo_rl.placement.nodes import count_cores
from nemo_rl.processes.children import Children
from nemo_rl.types import Json

log = logging.getLogger(__name__)

_SCRIPT = Path(__file__).with_name("agent_spawner.py")
_USUAL_CROWD = 256
_THINNING = 8
_SWEEP_EVERY_S = 0.5
_SWEEP_SHARE = 0.02  # of the driver's time, at most
# Left alone, openai-agents posts a trace of every rollout to its makers. A variable that the user has set wins.
_NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


class AgentPool:
    """Seats each agent in the emptiest process. It starts one for each core, and more only if those have no room."""

    def __init__(self, spawner: Spawner, first: Loaded, config: EnvConfig, suppliers: Mapping[str, Supplier]) -> None:
        self._spawner = spawner
        self._config = config
        self._extras = first.about["extras"]
        self._suppliers = suppliers
        self._standing = min(count_cores(), MAX_STANDING)
        self._memory = memory_limit()
        self._bytes_each = first.private_bytes
        self._queue = asyncio.Lock()  # First come, first seated: one that needs an empty process would else starve.
        self._changed = asyncio.Event()
        self._has_warned = False
        loading: asyncio.Future[Loaded] = asyncio.Future()
        loading.set_result(first)
        self._processes = [AgentProcess(loading, config.rollout_timeout_s, self._changed.set)]
        self._may_have_programs = asyncio.Event()
        self._sweeping = asyncio.create_task(self._keep_sweeping())

    async def play(self, base_url: str, new_key: Callable[[], AbstractContextManager[str]], row: Json) -> Any:
        """Return what the agent does, or raise `RolloutError`.

        If a neighbour may have spoilt it, it is played again, with a new key and fewer neighbours. Once it is alone,
        a failure is its own.
        """
        max_crowd = max(_USUAL_CROWD, math.ceil(self._config.max_concurrency / self._limit()))
        while True:
            try:
                with new_key() as api_key, supplying(self._extras, self._suppliers) as extras:
                    process, seat = await self._take_seat(max_crowd)
                    answer = await process.play(seat, (base_url, api_key, row, extras))
                    if "error" in answer:
                        raise RolloutError(answer["error"])
                    return answer["result"]
            except CrowdedError as error:
                self._warn_of_crowding(error)
                max_crowd = max(1, error.crowd // _THINNING)
            except LoadError as error:
                raise RolloutError(f"the agent cannot be loaded again: {error}") from None
            finally:
                self._may_have_programs.set()

    async def close(self) -> None:
        await cancel([self._sweeping, *(process.serving for process in self._processes)])

    async def _keep_sweeping(self) -> None:
        """End the programs that agents leave behind, by ending their processes once the neighbours have finished."""
        has_warned = False
        while True:
            await self._may_have_programs.wait()
            self._may_have_programs.clear()
            start = time.thread_time()
            if self._sweep() and not has_warned:
                has_warned = True
                log.warning(
                    "agent: a program has outlived its rollout, so the agent's process is replaced. "
                    "A program that rollouts share should be started when the agent's file is imported."
                )
            await asyncio.sleep(max(_SWEEP_EVERY_S, (time.thread_time() - start) / _SWEEP_SHARE))

    def _sweep(self) -> bool:
        running = {each.loaded.handle.pid: (each, each.loaded) for each in self._processes if each.loaded}
        from_import = [pid for _, loaded in running.values() for pid in loaded.about["programs"]]
        programs = find_programs(self._spawner.child.reaper, running, from_import)
        if any(programs.values()):
            self._may_have_programs.set()
        retired = [process.retire_if_left_behind(programs[pid]) for pid, (process, _) in running.items()]
        return any(retired)

    async def _take_seat(self, max_crowd: int) -> tuple[AgentProcess, Seat]:
        async with self._queue:
            while not (process := self._find_room(max_crowd)):
                self._changed.clear()
                await self._changed.wait()
            return process, process.take_seat(max_crowd)

    def _find_room(self, max_crowd: int) -> AgentProcess | None:
        self._processes = [process for process in self._processes if process.alive]
        with_room = [process for process in self._processes if process.has_room(max_crowd)]
        emptiest = min(with_room, key=lambda process: len(process.seats), default=None)
        wants_another = emptiest is None or (emptiest.seats and len(self._processes) < self._standing)
        if not wants_another or len(self._processes) >= self._limit():
            return emptiest
        self._bytes_each = max([self._bytes_each, *(process.private_bytes for process in self._processes[:4])])
        loading = asyncio.create_task(self._spawner.spawn())
        self._processes.append(AgentProcess(loading, self._config.rollout_timeout_s, self._changed.set))
        return self._processes[-1]

    def _limit(self) -> int:
        return self._config.max_processes or processes_that_fit(self._bytes_each, self._memory)

    def _warn_of_crowding(self, error: CrowdedError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "agent: a process %s while it ran %d rollouts. They start again, further apart, at no cost in retries. "
                "Put a call that blocks in `await asyncio.to_thread(...)`.",
                error,
                error.crowd,
            )


class AgentInProcess:
    """Plays the agents in the driver, one after another."""

    def __init__(self, reference: str, suppliers: Mapping[str, Supplier]) -> None:
        from nemo_rl.environments.python.agent_function import AgentFunction  # It imports openai.

        self._agent = InProcess([reference], AgentFunction)
        self._suppliers = suppliers
        require_supplied(self._agent.about["needs"], suppliers, "the agent")

    async def play(self, base_url: str, new_key: Callable[[], AbstractContextManager[str]], row: Json) -> Any:
        with new_key() as api_key, supplying(self._agent.about["extras"], self._suppliers) as extras:
            answer = await self._agent.call((base_url, api_key, row, extras))
            if "error" in answer:
                raise RolloutError(answer["error"])
            return answer["result"]


async def start_agent_pool(
    config: EnvConfig, gateway_host: str, children: Children, stack: AsyncExitStack, suppliers: Mapping[str, Supplier]
) -> AgentPool | AgentInProcess:
    """Return once one process has loaded `env.agent`. Closing `stack` ends them all."""
    assert config.agent
    env = {**_NO_TRACING, **user_env(config.max_processes), **_past_proxies(gateway_host)}
    try:
        if config.in_process:
            stack.enter_context(
                with_variables({name: env[name] for name in (*_NO_TRACING, *_past_proxies(gateway_host))})
            )
            return AgentInProcess(config.agent, suppliers)
        spawner = await start_spawner("agent", [config.agent], env, children, stack, _SCRIPT)
        first = await spawner.spawn()
    except LoadError as error:
        raise InputError(children.redact(f"env.agent: cannot load {config.agent}: {error}")) from None
    pool = AgentPool(spawner, first, config, suppliers)
    stack.push_async_callback(pool.close)
    require_supplied(first.about["needs"], suppliers, "the agent")
    return pool


def _past_proxies(host: str) -> dict[str, str]:
    """Return the variables that keep an agent's own clients from sending the gateway's calls to a proxy."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if listed == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{listed},{host}" if listed else host)
