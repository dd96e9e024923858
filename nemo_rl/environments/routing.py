"""The environments of a run as one: each rollout goes to that of its dataset."""

from collections.abc import Mapping

from nemo_rl.protocols import Playable
from nemo_rl.types import Outcome, Rollout


class EnvironmentRouter:
    """Only passes rollouts on. The job starts and closes each environment."""

    def __init__(self, environments: Mapping[str, Playable]) -> None:
        """`environments` are keyed by `EnvConfig.label`."""
        self._environments = environments

    def __str__(self) -> str:
        return " or ".join(dict.fromkeys(str(environment) for environment in self._environments.values()))

    async def run(self, rollout: Rollout) -> Outcome:
        assert rollout.prompt.env
        return await self._environments[rollout.prompt.env.label].run(rollout)
