"""From rewards in parts to the change of the weights, with each estimator, against the oracle."""

import random
from dataclasses import replace

import pytest
import torch

from nemo_rl.algorithm.advantages import with_step_advantages
from nemo_rl.algorithm.kl_in_reward import KlInReward
from nemo_rl.errors import InputError
from nemo_rl.training import Updates
from nemo_rl.types import Episode, Group
from tests.rig import oracle
from tests.rig.batches import make_groups
from tests.rig.configs import make_config
from tests.rig.runs import FAILED, episode
from tests.rig.trainer import Trainer

GDPO = {"grpo.adv_estimator.name": "gdpo"}
REINFORCE = {"grpo.adv_estimator.name": "reinforce_plus_plus"}
WEIGHTS = {"right": 2.0, "short": 0.5, "tidy": 1.0}


def scored(unscored, parts):
    weights = {name: WEIGHTS[name] for name in parts}
    reward = sum(weights[name] * parts[name] for name in parts)
    return replace(
        unscored, advantage=None, reward=reward, rewards={**parts, "logged": reward**2}, part_weights=weights
    )


def scored_groups(model, parts):
    pairs = zip(make_groups(model), parts, strict=True)
    return [replace(group, episodes=tuple(map(scored, group.episodes, own))) for group, own in pairs]


def segments_of(groups):
    return [[vars(segment) for segment in each.segments] for group in groups for each in group.episodes]


def random_parts(seed, sizes):
    """`tidy` applies to only some episodes."""
    draw = random.Random(seed)

    def parts():
        tidy = {"tidy": draw.random()} if draw.random() < 0.6 else {}
        return {"right": float(draw.random() < 0.5), "short": draw.uniform(-30, 0), **tidy}

    return [[parts() for _ in range(size)] for size in sizes]


def wanted_advantages(config, parts, costs):
    """For each episode, a list by token. `costs` has what each token loses."""
    grpo = config.grpo
    flat_costs = [each for group in costs for each in group]
    if grpo.adv_estimator.name == "gdpo":
        listed = grpo.adv_estimator.reward_weights
        weights = dict(zip(sorted(WEIGHTS), listed, strict=True)) if listed else WEIGHTS
        values = oracle.gdpo_advantages(parts, weights, grpo.use_leave_one_out_baseline, grpo.normalize_rewards)
        return [[value] * len(own) for value, own in zip(values, flat_costs, strict=True)]
    rewards = [[sum(WEIGHTS[name] * x for name, x in own.items()) for own in group] for group in parts]
    groups = [list(zip(*pair, strict=True)) for pair in zip(rewards, costs, strict=True)]
    return oracle.reinforce_advantages(groups, grpo.adv_estimator.minus_baseline)


@pytest.mark.parametrize("settings", [GDPO, REINFORCE], ids=["gdpo", "reinforce_plus_plus"])
async def test_the_update_is_the_oracles(target, tiny_model, tmp_path, settings):
    start = oracle.load(tiny_model)
    parts = random_parts(0, [4, 4])
    groups = scored_groups(start, parts)
    trainer = await Trainer.start(target, tiny_model, tmp_path, settings)
    await trainer.step(with_step_advantages(groups, trainer.config.grpo), lr=0.3)

    costs = [[[0] * each.num_sampled for each in group.episodes] for group in groups]
    episodes = list(zip(segments_of(groups), wanted_advantages(trainer.config, parts, costs), strict=True))
    wanted = oracle.load(tiny_model)
    kwargs = trainer.config.policy.optimizer.kwargs
    sgd = torch.optim.SGD(wanted.parameters(), 0.3, kwargs.momentum, weight_decay=kwargs.weight_decay)
    oracle.train(wanted, episodes, trainer.config, sgd)
    assert oracle.relative_error(start, await trainer.model(), wanted) < target.update_tolerance


@pytest.mark.slow
@pytest.mark.parametrize("update_size", [8, 4])
async def test_the_update_with_the_kl_in_the_reward_is_the_oracles(target, tiny_model, tmp_path, update_size):
    """A first step moves the policy away from the reference model."""
    kl = {
        "loss_fn.use_kl_in_reward": True,
        "loss_fn.reference_policy_kl_penalty": 30,
        "loss_fn.reference_policy_kl_type": "k1",
    }
    plain_sgd = {"policy.optimizer.kwargs.momentum": 0, "policy.optimizer.kwargs.weight_decay": 0}
    settings = REINFORCE | kl | plain_sgd | {"policy.train_global_batch_size": update_size}
    reference = oracle.load(tiny_model)
    parts = random_parts(0, [4, 4])
    groups = scored_groups(reference, parts)
    trainer = await Trainer.start(target, tiny_model, tmp_path, settings)
    config = trainer.config
    groups = with_step_advantages(groups, config.grpo)

    async def step():
        kl_in_reward = KlInReward.of(config.grpo, config.loss_fn)
        await Updates(trainer.policy, trainer.packing(64), config.policy, config.loss_fn, kl_in_reward).finish(
            groups, 0.3
        )

    await step()
    start, wanted = await trainer.model(), await trainer.model()
    await step()

    @torch.no_grad()
    def costs_of(segment):
        now, then = (oracle.logprobs(model, segment.token_ids, segment.sampled) for model in (start, reference))
        return (30 * (now - then)).tolist()

    costs = [[[cost for s in each.segments for cost in costs_of(s)] for each in group.episodes] for group in groups]
    assert max(map(abs, costs[1][3])) > 1
    episodes = list(zip(segments_of(groups), wanted_advantages(config, parts, costs), strict=True))
    oracle.train(wanted, episodes, config, torch.optim.SGD(wanted.parameters(), 0.3), reference)
    assert oracle.relative_error(start, await trainer.model(), wanted) < target.update_tolerance


@pytest.mark.parametrize(
    "settings",
    [
        GDPO,
        GDPO | {"grpo.use_leave_one_out_baseline": True},
        GDPO | {"grpo.normalize_rewards": False, "grpo.adv_estimator.reward_weights": [1, 0, -3]},
        GDPO | {"grpo.advantage_clip_high": 0.5},
        REINFORCE | {"grpo.use_leave_one_out_baseline": True, "grpo.advantage_clip_high": 0.5},
        REINFORCE | {"grpo.adv_estimator.minus_baseline": False},
    ],
)
def test_the_advantages_are_the_oracles_whatever_has_failed(settings):
    config = make_config(settings)
    for seed in range(5):
        parts = random_parts(seed, [2, 5, 3])
        episodes = [[scored(episode(0, "Q", "A" * (n + 1)), own) for n, own in enumerate(group)] for group in parts]
        groups = [Group(n, n, 0, (FAILED, *own)) for n, own in enumerate(episodes)]
        got = with_step_advantages(groups, config.grpo)
        costs = [[[0] * each.num_sampled for each in group] for group in episodes]
        wanted = [min(own[0], config.grpo.advantage_clip_high or 99) for own in wanted_advantages(config, parts, costs)]
        assert [each.advantage for group in got for each in group.episodes[1:]] == pytest.approx(wanted, abs=1e-9)
        assert all(group.episodes[0].advantage is None for group in got)


def advantages_of(settings, *groups):
    groups = [Group(n, n, 0, tuple(episodes)) for n, episodes in enumerate(groups)]
    return [
        [each.advantage for each in group.episodes]
        for group in with_step_advantages(groups, make_config(settings).grpo)
    ]


@pytest.mark.parametrize("settings", [GDPO, REINFORCE, REINFORCE | {"grpo.adv_estimator.minus_baseline": False}])
def test_a_step_that_teaches_nothing_has_advantages_of_exactly_0(settings):
    equal = [scored(episode(0, "Q", "A" * n), {"right": 0.1, "short": 0.7}) for n in (1, 2, 4)]
    assert advantages_of(settings, equal) == [[0, 0, 0]]
    assert advantages_of(settings, [FAILED]) == [[None]] and advantages_of(settings) == []


def test_gdpo_does_not_blow_up_the_residue_of_parts_that_cancel():
    opposed = [scored(episode(0), {"right": x / 2, "tidy": 1 - x}) for x in (0.1, 0.7, 0.3)]
    assert advantages_of(GDPO | {"grpo.normalize_rewards": False}, opposed) == [[0, 0, 0]]


def test_gdpo_takes_a_reward_without_parts_as_one_and_leaves_an_idle_group_idle():
    spread, idle = advantages_of(GDPO, [episode(x) for x in (0.1, 0.7, 0.3)], [episode(0.3), episode(0.3)])
    wanted = oracle.gdpo_advantages([[{"x": x} for x in (0.1, 0.7, 0.3)], [{"x": 0.3}] * 2], {})
    assert spread == pytest.approx(wanted[:3]) and idle == [0, 0]


def test_reinforce_plus_plus_standardises_over_the_tokens_that_are_trained():
    cut = episode(3, "Q", "A" * 50, status="truncated")
    [got] = advantages_of(
        REINFORCE | {"grpo.overlong_filtering": True}, [episode(0, "Q", "A"), episode(1, "Q", "AAAA"), cut]
    )
    assert got == [pytest.approx(-2), pytest.approx(0.5), None]


def test_listed_weights_must_match_the_parts():
    episodes = [scored(Episode("ok"), {"right": x, "tidy": x}) for x in (0, 1)]
    with pytest.raises(InputError, match="has 3 weights, but this step's rewards have 2 parts: right, tidy"):
        advantages_of(GDPO | {"grpo.adv_estimator.reward_weights": [1, 1, 1]}, episodes)
