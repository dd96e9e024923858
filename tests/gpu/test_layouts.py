"""Megatron's layouts over NCCL, and our layers on the GPU's kernels."""

import pytest

from tests.rig.layouts import check_gradient
from tests.rig.local_ranks import layout
from tests.rig.targets import Target

COMPILED = {"policy.compile": True}
# In bfloat16 a token may tip to another expert, so there each takes them all.
CASES = {
    "all-at-once": ("float32", "nemotron_h", layout(4, tp=2, sp=True, cp=2, ep=2, recompute=True), {}),
    "compiled": ("bfloat16", "nemotron_h", layout(2, cp=2, ep=2) | COMPILED, {"num_experts_per_tok": 4}),
    "compiled-dense": ("bfloat16", "qwen3", layout(4, tp=2, sp=True, pp=2, recompute=True) | COMPILED, {}),
    "latent-attention": ("bfloat16", "moonlight", layout(2, tp=2), {"num_experts_per_tok": 4}),
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", CASES)
async def test_the_gradient_is_the_oracles(name, tmp_path):
    precision, case, settings, changes = CASES[name]
    await check_gradient(Target("megatron", "torch", "cuda", precision), case, settings, tmp_path, **changes)
