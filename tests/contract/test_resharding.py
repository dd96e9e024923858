"""Each rank saves, loads and sends its own part, and the parts fit whatever the layout."""

import pytest

from tests.rig.local_ranks import layout
from tests.rig.resharding import check_relay
from tests.rig.targets import Target

LORA = {"policy.lora_cfg.enabled": True}
OFFLOAD = {"policy.optimizer_cpu_offload": True}
RELAYS = {
    "tied": (
        "qwen2",
        [("torch", layout(3)), ("megatron", layout(8, tp=2, pp=2)), ("torch", layout(2) | OFFLOAD)],
        {},
    ),
    "hybrid": (
        "nemotron_h",
        [("megatron", layout(4, tp=2, ep=2, etp=2)), ("torch", layout(3)), ("megatron", layout(3) | OFFLOAD)],
        {},
    ),
    "experts": ("mixtral", [("torch", layout(3)), ("megatron", layout(4, cp=2, pp=2, ep=2))], {}),
    "lora": ("phi3", [("torch", layout(3)), ("megatron", layout(4, tp=2))], LORA),
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", RELAYS)
async def test_a_checkpoint_passes_through_other_layouts_unchanged(name, tmp_path):
    case, legs, common = RELAYS[name]
    await check_relay(Target("torch", "torch", "cpu", "float32"), case, legs, tmp_path, common)
