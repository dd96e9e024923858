"""A verifier that waits for whole cohorts always gets them."""

import asyncio
from collections import defaultdict

import pytest

from nemo_rl.environments.gym.cohorts import Cohorts, cohort_sizes
from nemo_rl.errors import InputError, RolloutError
from nemo_rl.types import Outcome, Prompt, Rollout


class Verifier:
    """Answers once three rollouts with one task index have come. A negative seed fails before it gets there."""

    def __init__(self):
        self.arrived = defaultdict(dict)
        self._barriers = defaultdict(lambda: asyncio.Barrier(3))

    async def play(self, rollout, columns):
        if rollout.seed < 0:
            raise RolloutError("the tool is broken")
        self.arrived[columns["_ng_task_index"]][columns["_ng_rollout_index"]] = rollout
        await self._barriers[columns["_ng_task_index"]].wait()
        return Outcome([], reward=rollout.seed)


def group_of(seeds, group=0, for_training=True):
    return [Rollout(Prompt(0, {}, {}), group, seed, for_training, len(seeds)) for seed in seeds]


async def play_all(cohorts, rollouts):
    return await asyncio.wait_for(asyncio.gather(*map(cohorts.play, rollouts), return_exceptions=True), 10)


async def test_a_member_that_fails_after_the_verdict_takes_the_others_with_it():
    verifier = Verifier()

    async def play(rollout, columns):
        outcome = await verifier.play(rollout, columns)
        if rollout.seed == 2:
            await asyncio.sleep(0.01)
            raise RolloutError("a call to the judge failed")
        return outcome

    outcomes = await play_all(Cohorts("agent", 3, 100, play), group_of(range(3)))
    assert all(isinstance(outcome, RolloutError) for outcome in outcomes)


async def test_groups_and_phases_never_share_a_cohort():
    verifier = Verifier()
    groups = [group_of(range(6)), group_of(range(6), group=1), group_of(range(6), for_training=False)]
    interleaved = [rollout for samples in zip(*groups, strict=True) for rollout in samples]
    outcomes = await play_all(Cohorts("agent", 3, 100, verifier.play), interleaved)
    assert [outcome.reward for outcome in outcomes] == [rollout.seed for rollout in interleaved]
    assert len(verifier.arrived) == 6
    for members in verifier.arrived.values():
        assert members.keys() == {0, 1, 2}
        assert len({(rollout.group, rollout.for_training) for rollout in members.values()}) == 1


async def test_a_failure_releases_the_others_and_their_next_attempt_starts_afresh():
    cohorts = Cohorts("agent", 3, 100, Verifier().play)
    errors = await play_all(cohorts, group_of([1, -1, 2]))
    assert all(isinstance(error, RolloutError) for error in errors)
    assert ["broken" in str(error) for error in errors] == [False, True, False]
    assert [outcome.reward for outcome in await play_all(cohorts, group_of([4, 5, 6]))] == [4, 5, 6]


async def test_too_few_rollouts_in_flight_are_refused():
    with pytest.raises(InputError, match=r"env\.max_concurrency: is 2"):
        await Cohorts("agent", 3, 2, Verifier().play).play(group_of(range(3))[0])


def test_only_a_verifier_that_waits_has_a_cohort():
    config = {"dry_run": False, "bare": {"responses_api_agents": {"own": {}}}}
    for name, size in {"waits": 16, "single": 1, "plain": None}.items():
        config[name] = {"resources_servers": {"any": {"num_rollouts_per_prompt": size}}}
        config[f"{name}_agent"] = {"responses_api_agents": {"simple_agent": {"resources_server": {"name": name}}}}
    assert cohort_sizes(config) == {"waits_agent": 16}
