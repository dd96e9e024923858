"""`env.agent`: the user's function plays the rollout against the gateway, and returns its reward."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from urllib.parse import urlsplit

from nemo_rl.config.schema import EnvConfig
from nemo_rl.environments.python.agent_pool import AgentInProcess, AgentPool, start_agent_pool
from nemo_rl.environments.python.extras import Supplier
from nemo_rl.environments.scores import with_reward
from nemo_rl.errors import ContextOverflowError, RolloutError
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.sessions import Session
from nemo_rl.processes.children import Children
from nemo_rl.types import Outcome, Rollout

_NO_CALL = "the agent returned without a reply from the model. It must call `client`, or its base_url with its api_key"


class AgentEnvironment:
    """Gives each rollout's agent a key to the gateway, which records the turns."""

    def __init__(
        self,
        config: EnvConfig,
        gateway_url: str,
        chat: asyncio.Future[Chat],
        children: Children,
        suppliers: Mapping[str, Supplier] | None = None,
    ) -> None:
        """`chat` arrives once the engines are up."""
        self._config = config
        self._gateway_url = gateway_url
        self._chat = chat
        self._children = children
        self._suppliers = suppliers or {}
        self._agents: asyncio.Future[AgentPool | AgentInProcess] = asyncio.Future()
        self._stack = AsyncExitStack()

    def __str__(self) -> str:
        return "the agent"

    async def start(self) -> None:
        host = urlsplit(self._gateway_url).hostname
        assert host
        self._agents.set_result(
            await start_agent_pool(self._config, host, self._children, self._stack, self._suppliers)
        )

    async def run(self, rollout: Rollout) -> Outcome:
        sessions: list[Session] = []  # the latest; a play that a neighbour has spoilt is forgotten

        @contextmanager
        def new_key() -> Iterator[str]:
            with self._chat.result().session(rollout, with_key=True) as session:
                assert session.key
                sessions[:] = [session]
                yield session.key

        try:
            returned = await self._agents.result().play(f"{self._gateway_url}/v1", new_key, rollout.prompt.data)
        except RolloutError as error:
            _require_room(sessions[0])
            raise RolloutError(self._children.redact(str(error))) from None
        [session] = sessions
        _require_room(session)
        turns = session.turns()
        if not turns:
            raise RolloutError(f"the agent got no reply from the model: {session.error}" if session.error else _NO_CALL)
        try:
            session.judge_calls.require_success()
            return with_reward(Outcome(turns, 0.0, session.truncated, text=session.text), returned, "the agent")
        except RolloutError as error:
            raise RolloutError(self._children.redact(str(error))) from None

    async def close(self) -> None:
        await self._stack.aclose()


def _require_room(session: Session) -> None:
    """A first call that does not fit leaves the row out, whatever the agent made of the refusal."""
    if session.truncated and not session.turns():
        raise ContextOverflowError("the agent's first call was refused")
