"""Megatron's layouts over NCCL, and our layers on the GPU's kernels."""

import pytest
import torch
from peft import PeftModel

from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.families import make_case
from tests.rig.layouts import LR, check_gradient
from tests.rig.local_ranks import ManyRanks, layout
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


@pytest.mark.timeout(300)
async def test_an_adapters_gradient_is_pefts(tmp_path):
    target = Target("megatron", "torch", "cuda", "bfloat16")
    settings = layout(2, tp=2, sp=True) | COMPILED | {"policy.lora_cfg.enabled": True}
    path = make_case("qwen3", tmp_path / "start")
    base = oracle.load(path)
    groups = make_groups(base, seed=1)

    def adapted(checkpoint):
        return PeftModel.from_pretrained(oracle.load(path), checkpoint / "adapter", is_trainable=True).double().eval()

    async with ManyRanks.started(target, path, tmp_path, settings) as trainer:
        await trainer.step(make_groups(base), LR)  # The first factor has no gradient in the first.
        first = await trainer.save()
        await trainer.step(groups, LR, tokens=130)
        trained = adapted(await trainer.save())
    start, wanted = adapted(first), adapted(first)
    oracle.train(wanted, for_oracle(groups), trainer.config, torch.optim.SGD(wanted.parameters(), LR), base)
    assert oracle.relative_error(start, trained, wanted) < 0.15
