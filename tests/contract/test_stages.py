"""On several ranks, the checkpoint that a stage starts from is its reference, also after a resume."""

import pytest

from tests.rig import oracle
from tests.rig.batches import make_groups
from tests.rig.local_ranks import ManyRanks, layout
from tests.rig.resharding import LR, SETTINGS
from tests.rig.targets import Target


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "megatron"])
async def test_a_sharded_adapter_has_its_origin_as_its_reference(tmp_path, tiny_model, backend):
    target = Target(backend, "torch", "cpu", "float32")
    settings = SETTINGS | layout(2) | {"policy.lora_cfg.enabled": True}
    groups = make_groups(oracle.load(tiny_model))

    async def kl_of_a_step(trainer):
        return (await trainer.step(groups, LR, tokens=130))["kl_penalty"]

    async with ManyRanks.started(target, tiny_model, tmp_path, settings) as trainer:
        await kl_of_a_step(trainer)
        await trainer.write(tmp_path / "origin")
        assert await kl_of_a_step(trainer) > 1e-5

    settings["checkpointing.resume_from"] = str(tmp_path / "origin")
    async with ManyRanks.started(target, tiny_model, tmp_path, settings) as trainer:
        assert await kl_of_a_step(trainer) == pytest.approx(0, abs=1e-9)
        await trainer.write(tmp_path / "own")
        wanted = await kl_of_a_step(trainer)
    async with ManyRanks.started(target, tiny_model, tmp_path, settings, tmp_path / "own") as trainer:
        assert wanted > 1e-5 and await kl_of_a_step(trainer) == pytest.approx(wanted, rel=1e-4)
