"""Groups that are trained while the rest of their step generates give the update of the whole step."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.algorithm.advantages import with_advantages
from nemo_rl.algorithm.packing import Packing
from nemo_rl.grpo import grpo
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.rollout.scheduler import Scheduler
from nemo_rl.training import Trainer as StepTrainer
from nemo_rl.training import Updates, _count_for_full_rounds
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.configs import make_config
from tests.rig.families import make_case
from tests.rig.local_ranks import ManyRanks, layout
from tests.rig.targets import Target
from tests.rig.trainer import Trainer

LR = 0.1
KL = {"loss_fn.reference_policy_kl_penalty": 0.5}


def three_groups(model):
    first, second = make_groups(model)
    return [first, replace(second, episodes=second.episodes[:2]), replace(second, id=2, episodes=second.episodes[2:])]


async def check_early(trainer, path, early, tolerance):
    """Two steps, so that the second meets what the first has left in the gradient, and a reference that differs."""
    start, wanted = oracle.load(path), oracle.load(path)
    groups = three_groups(start)
    sgd = torch.optim.SGD(wanted.parameters(), LR)
    for _ in range(2):
        updates = Updates(trainer.policy, trainer.packing(130), trainer.config.policy, trainer.config.loss_fn)
        for index in early:
            await updates.accumulate([groups[index]])
        metrics = await updates.finish(groups, LR)
        [(loss, norm)] = oracle.train(wanted, for_oracle(groups), trainer.config, sgd, start)
        assert metrics["loss"] == pytest.approx(loss, abs=tolerance)
        assert metrics["grad_norm"] == pytest.approx(norm, rel=tolerance)
        assert metrics["probs_ratio"] == pytest.approx(1)
        assert 0 < metrics["early_tokens"] < metrics["computed_tokens"]
    assert oracle.relative_error(start, await trainer.model(), wanted) < tolerance


@pytest.mark.parametrize(
    ("early", "settings"),
    [
        ([2, 0], {"policy.max_grad_norm": 0.5}),
        ([1, 2, 0], KL),
        pytest.param([1], {"loss_fn.token_level_loss": False}, marks=pytest.mark.slow),
        pytest.param([0], {"loss_fn.constant_denominator": True}, marks=pytest.mark.slow),
    ],
    ids=["clipped", "nothing late", "sequence level", "constant denominator"],
)
async def test_the_update_is_the_oracles(target, tiny_model, tmp_path, early, settings):
    trainer = await Trainer.start(target, tiny_model, tmp_path, {"policy.generation.max_new_tokens": 64, **settings})
    await check_early(trainer, tiny_model, early, 3 * target.update_tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "case", "settings", "early"),
    [
        ("torch", "llama", layout(2), [2, 0]),
        ("megatron", "llama", layout(4, pp=2), [1, 2, 0]),
        ("megatron", "qwen3_moe", layout(4, tp=2, sp=True, ep=2), [2, 0]),
    ],
)
async def test_so_it_is_on_several_ranks(backend, case, settings, early, tmp_path):
    path = make_case(case, tmp_path / "start")
    async with ManyRanks.started(Target(backend, "torch", "cpu", "float32"), path, tmp_path, settings) as trainer:
        await check_early(trainer, path, early, 2e-4)


async def test_the_loop_trains_finished_groups_while_a_straggler_runs(tiny_model, tmp_path):
    settings = {"grpo.num_prompts_per_step": 3, "grpo.max_num_steps": 1, "policy.optimizer.kwargs.lr": LR}
    rank = await Trainer.start(Target("torch", "torch", "cpu", "float32"), tiny_model, tmp_path, settings)
    config, start, wanted = rank.config, oracle.load(tiny_model), oracle.load(tiny_model)
    played = [
        replace(group, episodes=tuple(replace(each, reward=each.advantage, advantage=None) for each in group.episodes))
        for group in three_groups(start)
    ]
    trainer = StepTrainer(
        rank.policy, rank.packing(64), config.policy, config.loss_fn, planned_steps=1, max_logprob_error=None
    )
    trainer.starts_early = True
    results = []

    async def play(group, *_):
        while group == 0 and not trainer.stopwatch.seconds:  # The first ends only once the others have been trained.
            await asyncio.sleep(0.01)
        return played[group].episodes

    async def nothing(*_):
        pass

    weights = SimpleNamespace(training=nullcontext, publish=nothing)
    steps = SimpleNamespace(resumed_step=0, begin=nothing, validate_log_and_save=nothing)
    steps.trained = lambda batch, result: results.append(result)
    async with asyncio.timeout(60), Scheduler(PromptSampler(3, 1, None), play, config.grpo, 0) as scheduler:
        await grpo(config.grpo, scheduler, trainer, weights, steps)

    groups = [with_advantages(group, config.grpo) for group in played]
    oracle.train(wanted, for_oracle(groups), config, torch.optim.SGD(wanted.parameters(), LR))
    assert oracle.relative_error(start, await rank.model(), wanted) < 1e-4
    assert 0 < results[0].metrics["early_tokens"] < results[0].metrics["computed_tokens"]


@pytest.mark.parametrize(
    ("sizes", "ranks", "count"),
    [
        ([30, 30, 30], 1, 0),
        ([30, 30, 30, 30], 1, 3),
        ([30] * 8, 1, 6),
        ([50, 50], 1, 2),
        ([30] * 6, 2, 0),
        ([30] * 12, 2, 6),
        ([250], 2, 1),
        ([250, 30], 4, 0),
        ([0, 0], 1, 0),
    ],
)
def test_groups_that_would_begin_a_further_micro_batch_wait(sizes, ranks, count):
    assert _count_for_full_rounds(sizes, Packing(100, ranks)) == count


@pytest.mark.parametrize(
    "settings",
    [
        {"grpo.train_while_generating": False},
        {"grpo.adv_estimator.name": "reinforce_plus_plus"},
        {"grpo.seq_logprob_error_threshold": 2},
        {"policy.train_global_batch_size": 16},
        {"policy.backend": "megatron", "policy.megatron_cfg.moe_router_bias_update_rate": 0.01},
    ],
    ids=str,
)
def test_what_needs_the_whole_step_waits_for_it(settings):
    step = {"grpo.num_prompts_per_step": 4, "grpo.num_generations_per_prompt": 8}
    assert make_config(step, {"policy.train_global_batch_size": 32}).can_train_early
    assert not make_config(step, settings).can_train_early
