"""Who goes first on a GPU that both sides could keep busy."""

import asyncio

import pytest

from nemo_rl.config.schema import GrpoConfig
from nemo_rl.placement.places import Place
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.rollout.scheduler import Scheduler
from nemo_rl.types import Episode, GenerationRequest, Group
from nemo_rl.workers.handles import EngineHandle
from nemo_rl.workers.precedence import Precedence
from nemo_rl.workers.replicas import Replicas
from tests.unit.test_plan import APART, plan


def engines(calls):
    """A request takes as many tenths of a second as it may have tokens."""

    async def invoke(method, *arguments):
        calls.append(method)
        await asyncio.sleep(sum(request.max_tokens for request in arguments) / 10)

    return Replicas([EngineHandle(f"engine {index}", Place(0, ()), invoke) for index in range(2)])


@pytest.mark.parametrize(("reward_s", "trained_early"), [(0, []), (0.6, [(0, 0)])], ids=["decoding", "slow reward"])
async def test_finished_groups_are_trained_only_while_no_request_runs(reward_s, trained_early):
    replicas, seen = engines([]), []

    async def play(group, row):
        await replicas.generate(GenerationRequest([1], 1 + 3 * group, 0, group=group))
        await asyncio.sleep(group * reward_s)
        return Episode("ok", reward=0.0), Episode("ok", reward=1.0)

    async def meanwhile(groups):
        seen.extend((group.id, replicas.load.requests) for group in groups)

    lull = Precedence(replicas, in_flight_updates=False).lull
    async with Scheduler(
        PromptSampler(2, 1, None), play, GrpoConfig(num_prompts_per_step=2), 0, lull=lull
    ) as scheduler:
        scheduler.admit(0)
        assert len((await scheduler.take(meanwhile)).kept) == 2
    assert seen == trained_early


@pytest.mark.parametrize(("in_flight", "turns", "paused"), [(True, 1, 2), (True, 2, 0), (False, 1, 0)])
async def test_engines_pause_for_an_update_unless_agents_play_or_requests_must_end(in_flight, turns, paused):
    calls = []
    group = Group(0, 0, 0, (Episode("ok", turns=1), Episode("ok", turns=turns)))
    await Precedence(engines(calls), in_flight).make_way([group])
    assert calls == ["pause"] * paused


def test_the_sides_contend_only_where_both_stay_on_a_gpu_that_decoding_keeps_busy():
    assert plan({}).contended
    assert not plan({}, parameters=1.4e8).contended
    assert not plan(APART | {"policy.generation.colocated.resources.gpus_per_node": 1}, gpus=2).contended
    for settings in ({"cluster.gpu_memory_gib": 36}, {"policy.generation.backend": "torch"}):
        assert not plan(settings).contended
