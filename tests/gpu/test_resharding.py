"""Saving, resuming and gathering on CUDA: on one rank, and under other layouts over NCCL."""

import pytest

from tests.rig.local_ranks import layout
from tests.rig.resharding import check_relay
from tests.rig.targets import Target

OFFLOAD = {"policy.optimizer_cpu_offload": True}
RELAYS = {
    "fsdp-to-tensor": ("bfloat16", "qwen2", [("torch", layout(2)), ("megatron", layout(4, tp=2) | OFFLOAD)]),
    "experts-to-one": ("float32", "nemotron_h", [("megatron", layout(4, pp=2, ep=2)), ("torch", layout(1))]),
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", RELAYS)
async def test_a_checkpoint_passes_through_other_layouts_unchanged(name, tmp_path):
    precision, case, legs = RELAYS[name]
    await check_relay(Target("torch", "torch", "cuda", precision), case, legs, tmp_path)
