"""Gives each row's own answer to the reward function. A row that it does not reward can never be learnt."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass, field

from nemo_rl.config.schema import EnvConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.environments.python.reward_pool import RewardPool
from nemo_rl.errors import RolloutError
from nemo_rl.maths.gold import answer_cell, gold_of
from nemo_rl.types import Prompt

_TIME_LIMIT_S = 60
_MOST_ROWS = 100_000
_MOST_ROWS_FOR_USERS_FUNCTION = 500  # Each call may cost money.
_ROWS_AT_ONCE = 8


@dataclass
class GoldCount:
    """How many rows were tried, and those whose own answer earned less than 1."""

    tried: int = 0
    unrewarded: list[Prompt] = field(default_factory=list)


def is_shipped(reward: str) -> bool:
    """Whether a reward function is one of ours, all of which need an answer in every row."""
    return reward.startswith("nemo_rl.rewards:")


def function_for_golds(env: EnvConfig) -> str | None:
    """Pick the function that should reward a row's own answer. In a list, only one of ours is known to."""
    return env.reward if isinstance(env.reward, str) else next(filter(is_shipped, env.reward), None)


async def count_unrewarded_golds(prompts: Prompts, rewards: RewardPool, shipped: bool) -> GoldCount:
    """Try the rows in a random order, until a limit is reached. A user's function gets only those with an answer."""
    limit = _MOST_ROWS if shipped else _MOST_ROWS_FOR_USERS_FUNCTION
    indices = iter(random.Random(0).sample(range(len(prompts)), min(limit, len(prompts))))
    count = GoldCount()

    async def try_rows() -> None:
        for index in indices:
            prompt = prompts[index]
            if shipped or answer_cell(prompt.data) is not None:
                if not await _rewards_gold(rewards, prompt):
                    count.unrewarded.append(prompt)
                count.tried += 1

    with suppress(TimeoutError):
        async with asyncio.timeout(_TIME_LIMIT_S):
            await asyncio.gather(*(try_rows() for _ in range(_ROWS_AT_ONCE)))
    return count


async def _rewards_gold(rewards: RewardPool, prompt: Prompt) -> bool:
    """Whether the row's answer earns at least 1 in any of the usual forms, since a function may want just one."""
    cell = answer_cell(prompt.data)
    if cell is None:
        return False
    gold = gold_of(prompt.data)
    for reply in dict.fromkeys([f"\\boxed{{{gold}}}", f"Answer: {gold}", gold, cell]):
        with suppress(RolloutError):
            if await rewards.score(reply, prompt) >= 1:
                return True
    return False
