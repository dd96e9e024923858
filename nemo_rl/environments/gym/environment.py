"""`env=nemo_gym`: rows go to their agent's `/run`, and token ids, logprobs and a reward come back."""

import asyncio
import json
import logging
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from nemo_rl.config.schema import EnvConfig
from nemo_rl.data.row_format import agent_of
from nemo_rl.environments.gym.client import Gym, open_http
from nemo_rl.environments.gym.cohorts import Cohorts
from nemo_rl.environments.gym.remote.hosted import attach_to_host
from nemo_rl.environments.gym.remote.running import find_running_gym
from nemo_rl.environments.gym.result import read_result
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.environments.gym.supervisor import start_own_gym
from nemo_rl.errors import InputError, RolloutError
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.sessions import ROLLOUT_KEY, Session
from nemo_rl.processes.children import Children
from nemo_rl.types import Json, Outcome, Prompt, Rollout

log = logging.getLogger(__name__)


class GymEnvironment:
    """Plays rollouts on a Gym: our own, one on a host or in a sandbox, or one that is already running."""

    def __init__(
        self,
        config: EnvConfig,
        model: ServedModel,
        chat: asyncio.Future[Chat],
        wanted_agents: Mapping[str | None, str],
        children: Children,
    ) -> None:
        """`chat` arrives once the engines are up. `wanted_agents` says where the data first asks for each agent."""
        self._config = config
        self._model = model
        self._chat = chat
        self._wanted_agents = wanted_agents
        self._children = children
        self._gym: asyncio.Future[Gym] = asyncio.Future()
        self._cohorts: dict[str, Cohorts] = {}  # of the agents whose verifier compares rollouts
        self._stack = AsyncExitStack()
        self._agents_warned_of: set[str | None] = set()

    def __str__(self) -> str:
        if not self._gym.done():
            return "Gym"
        urls = ", ".join(copies[0] for copies in self._gym.result().agents.values())
        return self._children.redact(f"Gym at {urls}")

    async def start(self) -> None:
        gym = await self._connect()
        _require_agents(self._wanted_agents, gym.agents)
        for agent, size in gym.cohort_sizes.items():
            self._cohorts[agent] = Cohorts(agent, size, self._config.max_concurrency, partial(self._play, agent))
        self._gym.set_result(gym)

    async def run(self, rollout: Rollout) -> Outcome:
        agent = agent_of(rollout.prompt.data) or next(iter(self._gym.result().agents))
        if agent in self._cohorts:
            return await self._cohorts[agent].play(rollout)
        return await self._play(agent, rollout, {})

    async def _play(self, agent: str, rollout: Rollout, columns: Json) -> Outcome:
        """Plays the rollout's row, with `columns` added to it."""
        gym = self._gym.result()
        with self._chat.result().session(rollout) as session:
            try:
                answer = await gym.run(agent, _request_body(rollout.prompt, columns, session.id))
                result = _parse(answer, agent)
            except RolloutError as error:
                await asyncio.sleep(0.2)  # If a server has died, let that be seen before the next attempt.
                session.judge_calls.require_success()
                cause = f" The model's own error was {session.error}" if session.error else ""
                raise RolloutError(self._children.redact(f"{error}{cause}")) from None
        session.judge_calls.require_success()
        outcome = replace(read_result(result, agent, session.truncated), text=session.text)
        return self._as_recorded(outcome, session)

    async def close(self) -> None:
        await self._stack.aclose()

    def _as_recorded(self, outcome: Outcome, session: Session) -> Outcome:
        """Gives each turn that Gym reports what only the gateway knows of it: its routes and its masks."""
        if session.was_refused and not outcome.turns:
            # The agent reports only its last call, which a limit refused. The reward is that of the calls before it.
            return replace(outcome, turns=session.turns())
        recorded = [session.recorded(turn) for turn in outcome.turns]
        if not all(recorded) and outcome.agent not in self._agents_warned_of:
            self._agents_warned_of.add(outcome.agent)
            log.warning(
                "%s reports a turn that the gateway did not sample for its rollout. Such a turn escapes "
                "grpo.max_rollout_turns, the rollout's seed and policy.router_replay.enabled. If it was sampled "
                "under tool_choice or response_format, it is trained as if it had been free. An agent must pass "
                "`metadata` on with each call.",
                outcome.agent,
            )
        return replace(outcome, turns=[own or turn for own, turn in zip(recorded, outcome.turns, strict=True)])

    async def _connect(self) -> Gym:
        config = self._config.nemo_gym
        http = await self._stack.enter_async_context(open_http())
        if config.token or config.sandbox.url:
            return await attach_to_host(self._config, self._model, http, self._children, self._stack)
        if config.url:
            return await find_running_gym(config.url, config.startup_timeout_s, http)
        return await start_own_gym(config, self._model, http, self._children, self._stack)


def _require_agents(wanted: Mapping[str | None, str], available: Collection[str]) -> None:
    """Refuses data that asks for an agent that Gym lacks. None stands for the rows that name no agent."""
    names = ", ".join(available) or "none"
    for name, where in wanted.items():
        if name is None and len(available) != 1:
            raise InputError(f"{where}: needs an agent_ref. Gym's agents are: {names}")
        if name is not None and name not in available:
            raise InputError(f"{where}: agent_ref names {name}. Gym's agents are: {names}")


def _request_body(prompt: Prompt, columns: Json, session_id: str) -> bytes:
    """Returns the row for `/run`. Gym passes `metadata` on to the gateway with each call, so that names the session."""
    params = dict(prompt.params)
    params["metadata"] = {**(params.get("metadata") or {}), ROLLOUT_KEY: session_id}
    if variables := params.pop("chat_template_kwargs", None):  # Gym refuses the key, but reads it from `metadata`.
        params["metadata"].setdefault("chat_template_kwargs", json.dumps(variables))
    if params.get("tools"):
        params["tools"] = [_as_responses_tool(tool) for tool in params["tools"]]
    return json.dumps({**prompt.data, **columns, "responses_create_params": params}).encode()


def _as_responses_tool(tool: Json) -> Json:
    """Rewrites a function in the Responses API's form, with every field that Gym demands."""
    if tool.get("type", "function") != "function":
        return tool
    function = tool.get("function", tool)
    required = {"type": "function", "parameters": {}, "strict": False}
    return function | {key: value for key, value in required.items() if key not in function}


def _parse(answer: bytes, agent: str) -> Any:
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(answer)
    try:
        return json.loads(answer)  # slower, but it reads NaN
    except (ValueError, RecursionError):
        raise RolloutError(f"/run ({agent}) did not answer with JSON") from None
