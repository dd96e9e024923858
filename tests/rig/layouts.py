"""The checks of Megatron's layouts against the oracle, for gloo and for NCCL."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemo_rl.types import Episode, Group, Segment
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.families import make_case
from tests.rig.local_ranks import ManyRanks

LR = 0.1
ODD_VOCABULARY = 273  # which tensor parallelism has to pad


def stored(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def assert_same_change(start, got, wanted, tolerance):
    """Tensor by tensor, so that a wrong gradient of a small one does not vanish among the large ones."""
    whole = (oracle.flat(wanted) - oracle.flat(start)).norm()
    for (name, before), after, right in zip(
        start.named_parameters(), got.parameters(), wanted.parameters(), strict=True
    ):
        rounding = 1e-7 * before.norm()  # of the float32 weights
        assert (after - right).norm() <= tolerance * ((right - before).norm() + 1e-3 * whole) + rounding, name
    assert oracle.relative_error(start, got, wanted) < tolerance


def long_prompt():
    """The first three quarters of its tokens predict nothing."""
    ids = np.arange(3, 103)
    episodes = [
        Episode("ok", (Segment(np.append(ids, reply), np.arange(104) >= 100, np.zeros(104, np.float32)),), advantage=a)
        for reply, a in (([7, 8, 9, 2], 1.0), ([9, 5, 4, 2], -0.5))
    ]
    return [Group(0, 0, 0, tuple(episodes))]


async def check_gradient(target, case, settings, folder, groups=None, **changes):
    path = make_case(case, folder / "start", vocab_size=ODD_VOCABULARY, **changes)
    start, wanted = oracle.load(path), oracle.load(path)
    groups = groups or make_groups(start)
    async with ManyRanks.started(target, path, folder, settings) as trainer:
        metrics = await trainer.step(groups, LR, tokens=130)
        saved = await trainer.save() / "model"
        sent = await trainer.engine_weights()
    [(loss, norm)] = oracle.train(
        wanted, for_oracle(groups), trainer.config, torch.optim.SGD(wanted.parameters(), LR), start
    )
    tolerance = 1e-4 if target.exact else 0.15
    if target.exact:
        assert_same_change(start, oracle.load(saved), wanted, tolerance)
    assert oracle.relative_error(start, oracle.load(saved), wanted) < tolerance
    assert metrics["grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert metrics["loss"] == pytest.approx(loss, abs=tolerance)
    assert_sent_what_is_saved(sent, saved, target)


def assert_sent_what_is_saved(sent, folder, target):
    saved = stored(folder)
    assert sent.keys() == saved.keys()
    for name, tensor in saved.items():
        is_float32 = name.endswith("correction_bias") or (target.policy == "torch" and tensor.ndim == 1)
        rounded = tensor if is_float32 else tensor.to(getattr(torch, target.precision)).float()
        assert torch.equal(torch.from_numpy(sent[name]), rounded), name


def lone_episode(groups):
    return [replace(groups[1], episodes=groups[1].episodes[2:3])]
