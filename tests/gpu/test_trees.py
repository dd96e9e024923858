"""A tree of tokens, on the GPU's attention kernels."""

import pytest

from nemo_rl.policy import attention
from tests.rig.batches import make_agent_group
from tests.rig.trainer import check_step


@pytest.mark.parametrize("copies", [2, 99])
async def test_the_update_is_the_oracles(target, copies, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "MAX_KEY_COPIES", copies)
    await check_step(target, tiny_model, tmp_path, {}, tokens=10_000, make_groups=make_agent_group)
