"""Optimizer offload and activation checkpointing change where numbers are kept, and nothing else."""

from dataclasses import replace

import pytest
import torch

from nemo_rl.algorithm.packing import Sample, pack
from nemo_rl.policy import host_optimizer
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.families import make_case
from tests.rig.local_ranks import ManyRanks, layout
from tests.rig.trainer import ADAM, Trainer, check_step

OFFLOAD = {"policy.optimizer_cpu_offload": True}
RECOMPUTE = {"policy.activation_checkpointing": True}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that most tensors take several, and the last is short."""
    monkeypatch.setattr(host_optimizer, "PIECE_ELEMENTS", 1500)


async def test_offloaded_sgd_with_momentum_equals_the_oracle(target, tiny_model, tmp_path):
    if not target.exact:
        pytest.skip("rounding moves tokens across the clip's thresholds")
    sgd = {"policy.optimizer.kwargs.momentum": 0.9, "policy.optimizer.kwargs.weight_decay": 0.1}
    await check_step(target, tiny_model, tmp_path, OFFLOAD | sgd | {"policy.train_global_batch_size": 4})


@pytest.mark.parametrize("precision", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
async def test_offloaded_adam_equals_the_oracle_and_trades_checkpoints_with_the_plain_one(
    target, tiny_model, tmp_path, precision
):
    if target.device == "cuda" and target.precision != precision:
        pytest.skip("this test sets its own precision")
    target = replace(target, precision=precision)
    start, wanted = oracle.load(tiny_model), oracle.load(tiny_model)
    adam = torch.optim.AdamW(wanted.parameters(), 1e-3, eps=1e-4, weight_decay=0.1)
    settings = ADAM | {"policy.optimizer.kwargs.eps": 1e-4}
    plain = await Trainer.start(target, tiny_model, tmp_path, settings)
    saved = None
    for offload, seeds in ((True, [0, 1]), (False, [2]), (True, [3])):
        trainer = await Trainer.start(target, tiny_model, tmp_path, settings | (OFFLOAD if offload else {}), saved)
        for groups in (make_groups(start, seed=seed) for seed in seeds):
            oracle.train(wanted, for_oracle(groups), trainer.config, adam)
            await plain.step(groups, 1e-3)
            await trainer.step(groups, 1e-3)
            trainer.worker.offload()
            trainer.worker.onload()
        saved = await trainer.save()
    trained = oracle.load(saved / "model")
    assert oracle.relative_error(start, trained, wanted) < (1e-3 if target.exact else 0.15)
    assert oracle.relative_error(start, trained, await plain.model()) < (1e-4 if target.exact else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "nemotron_h", "sliding_window"])
async def test_recomputing_gives_the_oracles_step(target, tmp_path, case):
    if case != "llama" and not target.exact:
        pytest.skip("these are compared exactly")
    compiled = {"policy.compile": target.device == "cuda" and not target.exact}
    await check_step(target, make_case(case, tmp_path / "start"), tmp_path, RECOMPUTE | compiled)


async def test_recomputing_keeps_less_for_the_backward_pass(target, tiny_model, tmp_path):
    samples = [Sample(episode.segments, 1.0, 1.0) for episode in make_groups(oracle.load(tiny_model))[1].episodes]
    first_saved = []
    for settings in ({}, RECOMPUTE):
        trainer = await Trainer.start(target, tiny_model, tmp_path, settings)
        events = []

        def keep(tensor, events=events):
            events.append(1)
            return tensor

        def use(tensor, events=events):
            events.append(0)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, use):
            trainer.worker.update(pack(samples, trainer.packing(10_000)), 1e-3)
        first_saved.append(events.index(0))
    assert first_saved[1] < first_saved[0] * 0.6


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_two_ranks_that_offload_and_recompute_step_and_resume_as_those_that_do_not(target, tmp_path):
    if not target.exact or target.device == "cuda":
        pytest.skip("this test sets its own precision, and is slow to start on a GPU")
    target = replace(target, precision="bfloat16")  # Megatron then has master weights, which its ranks divide.
    path = make_case("qwen3_moe", tmp_path / "start")
    start = oracle.load(path)
    settings = ADAM | (layout(2, ep=2) if target.policy == "megatron" else layout(2))

    async def train(settings, seeds, saved=None):
        async with ManyRanks.started(target, path, tmp_path, settings, saved) as trainer:
            for seed in seeds:
                await trainer.step(make_groups(start, seed=seed), 1e-3)
            return await trainer.save()

    saving = settings | OFFLOAD | RECOMPUTE
    got = await train(saving, [2], await train(saving, [0, 1]))
    wanted = await train(settings, [0, 1, 2])
    assert oracle.relative_error(start, oracle.load(got / "model"), oracle.load(wanted / "model")) < 0.01
