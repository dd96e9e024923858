"""Verifiers that compare rollouts, such as `genrm_compare`. They answer none until a whole cohort has arrived."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from nemo_rl.concurrency import first, together
from nemo_rl.errors import InputError, RolloutError
from nemo_rl.types import Json, Outcome, Rollout, derive_seed

SIZE_KEY = "num_rollouts_per_prompt"  # in the config of such a resources server

type Play = Callable[[Rollout, Json], Awaitable[Outcome]]  # takes the columns to add to the row


def cohort_sizes(gym_config: Json) -> dict[str, int]:
    """Returns the size of the cohort that each agent's verifier waits for, for the agents whose verifier waits."""
    sizes = {}
    for name, section in gym_config.items():
        verifier = _settings(section, "responses_api_agents").get("resources_server")
        if isinstance(verifier, dict):
            size = _settings(gym_config.get(verifier.get("name", "")), "resources_servers").get(SIZE_KEY)
            if isinstance(size, int) and size > 1:
                sizes[name] = size
    return sizes


def _settings(section: object, kind: str) -> Json:
    """Returns the settings in a top-level section of Gym's config, if that is a server of this kind."""
    servers = section.get(kind) if isinstance(section, dict) else None
    return next(iter(servers.values())) if servers else {}


@dataclass
class _Cohort:
    # Without a number, Gym goes by the prompt's text, and would mix steps, validation and the leavings of a failure.
    number: int = field(default_factory=lambda: derive_seed(uuid.uuid4().hex))
    members: int = 0
    scored: int = 0
    whole: asyncio.Event = field(default_factory=asyncio.Event)  # All of its members are scored.
    broken: asyncio.Event = field(default_factory=asyncio.Event)

    def join(self) -> Json:
        """Returns the columns by which Gym knows the next member."""
        self.members += 1
        return {"_ng_task_index": self.number, "_ng_rollout_index": self.members - 1}

    async def fail_once_broken(self) -> Outcome:
        await self.broken.wait()
        raise RolloutError("another rollout has failed, which the verifier was to compare with this one")


class Cohorts:
    """Plays one agent's rollouts so that its verifier always gets whole cohorts."""

    def __init__(self, agent: str, size: int, max_concurrency: int, play: Play) -> None:
        self._agent = agent
        self._size = size
        self._max_concurrency = max_concurrency
        self._play = play
        self._filling: dict[tuple[bool, int], _Cohort] = {}  # by phase and group

    async def play(self, rollout: Rollout) -> Outcome:
        if rollout.group_size % self._size == 0:
            if self._max_concurrency < self._size:
                raise InputError(
                    f"env.max_concurrency: is {self._max_concurrency}, but {self._agent}'s verifier waits for "
                    f"{self._size} rollouts at once"
                )
            return await self._play_with_its_group(rollout)
        if rollout.for_training:
            raise InputError(
                f"grpo.num_generations_per_prompt: is {rollout.group_size}, but {self._agent}'s verifier compares "
                f"{self._size} rollouts at a time. Make it a multiple of that, or set the verifier's {SIZE_KEY} "
                "under env.nemo_gym.overrides"
            )
        return await self._play_with_extras(rollout)

    async def _play_with_its_group(self, rollout: Rollout) -> Outcome:
        """Joins the group's cohort. If one member fails, all do, so that they are tried again together."""
        key = (rollout.for_training, rollout.group)
        cohort = self._filling.setdefault(key, _Cohort())
        columns = cohort.join()
        if cohort.members == self._size:
            del self._filling[key]
        try:
            outcome: Outcome = await first(self._play(rollout, columns), cohort.fail_once_broken())
            cohort.scored += 1
            if cohort.scored == self._size:
                cohort.whole.set()
            # A judge's failure falls on one member, but the verifier has scored them all without its answer.
            await first(cohort.whole.wait(), cohort.fail_once_broken())
        except BaseException:
            cohort.broken.set()
            if self._filling.get(key) is cohort:
                del self._filling[key]
            raise
        return outcome

    async def _play_with_extras(self, rollout: Rollout) -> Outcome:
        """Fills a cohort with further samples of the same prompt, which serve only to be compared with."""
        cohort = _Cohort()
        extras = [replace(rollout, seed=derive_seed(rollout.seed, "extra", n)) for n in range(1, self._size)]
        outcomes = await together(*(self._play(member, cohort.join()) for member in (rollout, *extras)))
        return outcomes[0]
