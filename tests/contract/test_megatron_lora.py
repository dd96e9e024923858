"""Adapters on Megatron: their gradient, and what is exported under each layout."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from nemo_rl.errors import InputError
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.families import make_case
from tests.rig.layouts import LR, assert_sent_what_is_saved, stored
from tests.rig.local_ranks import ManyRanks, layout
from tests.rig.targets import Target
from tests.rig.trainer import ADAM, Trainer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
FLOAT32 = Target("megatron", "torch", "cpu", "float32")
LORA = {"policy.lora_cfg.enabled": True, "loss_fn.reference_policy_kl_penalty": 0.1}
EVERY_LAYER = LORA | {"policy.lora_cfg.target_modules": ["*"]}


@pytest.mark.parametrize(
    ("case", "targets", "settings"),
    [
        ("nemotron_h_latent", [], layout(4, tp=2, cp=2, ep=2, recompute=True)),
        ("llama_untied_with_biases", ["q_proj", "v_proj", "up_proj"], layout(2, tp=2)),
        ("phi3", [], layout(4, tp=2, sp=True, pp=2)),
        ("deepseek_v3", [], layout(2, tp=2)),
        ("qwen3", ["layers.1.*.o_proj"], layout(4, pp=2, recompute=True)),  # The first stage trains nothing.
    ],
)
async def test_two_steps_are_pefts_and_the_torch_back_end_goes_on(case, targets, settings, tmp_path):
    path = make_case(case, tmp_path / "start")
    base = oracle.load(path)
    lora = LORA | ADAM | {"policy.lora_cfg.target_modules": targets, "policy.optimizer.kwargs.eps": 1e-3}
    batches = [make_groups(base, seed=seed) for seed in range(3)]
    async with ManyRanks.started(FLOAT32, path, tmp_path, lora | settings) as trainer:
        wanted = PeftModel.from_pretrained(oracle.load(path), await trainer.save() / "adapter", is_trainable=True)
        for groups in batches[:2]:  # The first factor has no gradient in the first.
            await trainer.step(groups, 1e-2, tokens=130)
        saved = await trainer.save()
        assert_sent_what_is_saved(await trainer.engine_weights(), saved / "model", FLOAT32)
    resumed = await Trainer.start(Target("torch", "torch", "cpu", "float32"), path, tmp_path, lora, saved)
    assert oracle.relative_error(base, oracle.load(saved / "model"), await resumed.model()) < 1e-4
    await resumed.step(batches[2], 1e-2)

    trained = [each for each in wanted.double().eval().parameters() if each.requires_grad]
    adam = torch.optim.AdamW(trained, 1e-2, eps=1e-3, weight_decay=0.1)
    for groups in batches:
        oracle.train(wanted, for_oracle(groups), trainer.config, adam, base)
    assert oracle.relative_error(base, await resumed.model(), wanted.merge_and_unload()) < 1e-3


def weight_gradients(path, weights, groups, config, folder):
    """Of the oracle's loss at `weights`, under the stored names."""
    model = oracle.load(path)
    model.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    model = oracle.load(folder)
    oracle.train(model, for_oracle(groups), config, torch.optim.SGD(model.parameters(), 1.0), oracle.load(path))
    model.save_pretrained(folder)
    return {name: weights[name].double() - each for name, each in stored(folder).items()}


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("nemotron_h", layout(4, tp=2, cp=2, ep=2)),
        ("nemotron_h", layout(4, pp=2, ep=2, recompute=True)),
        ("qwen3_moe", layout(4, tp=2, ep=2, etp=2)),
        ("qwen3_moe", layout(2, tp=2, etp=2)),
    ],
)
async def test_fused_layers_and_routed_experts_follow_the_chain_rule(case, settings, tmp_path):
    path = make_case(case, tmp_path / "start")
    batches = [make_groups(oracle.load(path), seed=seed) for seed in range(2)]
    async with ManyRanks.started(FLOAT32, path, tmp_path, EVERY_LAYER | layout(1)) as alone:
        await alone.step(batches[0], LR)
        first = await alone.save()
    async with ManyRanks.started(FLOAT32, path, tmp_path, EVERY_LAYER | settings, first) as trainer:
        metrics = await trainer.step(batches[1], LR, tokens=130)
        second = await trainer.save()
        assert_sent_what_is_saved(await trainer.engine_weights(), second / "model", FLOAT32)

    gradients = weight_gradients(path, stored(first / "model"), batches[1], trainer.config, tmp_path / "oracle")
    before, after, merged = stored(first / "adapter"), stored(second / "adapter"), stored(second / "model")
    fused_with = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
    of_a, of_b, owners = {}, {}, {}
    for name, weight in stored(tmp_path / "start").items():
        layer = "base_model.model." + name.removesuffix(".weight")
        layer = layer if ".experts." in name else layer.replace("backbone.", "model.")
        a, b = f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"
        if a not in before:
            assert torch.equal(merged[name], weight) and not name.endswith("proj.weight")
            continue
        assert torch.allclose(merged[name], weight + 4 * after[b] @ after[a], atol=1e-6), name
        last = layer.rpartition(".")[2]
        owners[a] = a.replace(last, fused_with.get(last, last))
        of_a[owners[a]] = of_a.get(owners[a], 0) + 4 * before[b].double().T @ gradients[name]
        of_b[b] = 4 * gradients[name] @ before[a].double().T
    for name, gradient in ({a: of_a[owner] for a, owner in owners.items()} | of_b).items():
        assert (before[name] - LR * gradient - after[name]).norm() < 1e-3 * LR * gradient.norm() + 1e-6, name
    norm = torch.cat([each.flatten() for each in (*of_a.values(), *of_b.values())]).norm()
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    with pytest.raises(InputError, match=r"the checkpoint has .* no such adapter"):
        await Trainer.start(Target("torch", "torch", "cpu", "float32"), path, tmp_path, EVERY_LAYER, second)


async def test_an_adapter_starts_the_same_under_each_layout(tmp_path):
    path = make_case("nemotron_h", tmp_path / "start")
    starts = []
    for settings in (layout(1), layout(4, tp=2, ep=2, etp=2)):
        choice = {"policy.lora_cfg.lora_A_init": "xavier", "policy.lora_cfg.exclude_modules": ["*out_proj*"]}
        async with ManyRanks.started(FLOAT32, path, tmp_path, EVERY_LAYER | choice | settings) as trainer:
            starts.append(stored(await trainer.save() / "adapter"))
    assert starts[0].keys() == starts[1].keys() and not any("out_proj" in name for name in starts[0])
    assert all(torch.equal(each, starts[1][name]) for name, each in starts[0].items())
    first = starts[0]["base_model.model.model.layers.0.mixer.in_proj.lora_A.weight"]
    assert first.std().item() == pytest.approx((2 / (64 + 8)) ** 0.5, rel=0.1)


async def test_a_moved_expert_bias_is_resumed_and_is_not_the_references(tmp_path):
    path = make_case("nemotron_h", tmp_path / "start")
    base = oracle.load(path)
    groups = make_groups(base)
    settings = LORA | layout(1) | {"policy.megatron_cfg.moe_router_bias_update_rate": 0.3}
    async with ManyRanks.started(FLOAT32, path, tmp_path, settings) as trainer:
        await trainer.step(groups, 0.0)
        saved = await trainer.save()
    moved = oracle.load(saved / "model")
    [(loss, _)] = oracle.train(moved, for_oracle(groups), trainer.config, torch.optim.SGD(moved.parameters(), 0), base)
    async with ManyRanks.started(FLOAT32, path, tmp_path, settings, saved) as trainer:
        on_megatron = await trainer.step(groups, 0.0)
    on_torch = await Trainer.start(Target("torch", "torch", "cpu", "float32"), path, tmp_path, LORA, saved)
    for metrics in (on_megatron, await on_torch.step(groups, 0.0)):
        assert metrics["kl_penalty"] > 1e-3 and metrics["loss"] == pytest.approx(loss, abs=1e-5)


async def test_an_adapter_of_the_experts_alone_resumes_on_several_ranks(tmp_path):
    path = make_case("qwen3_moe", tmp_path / "start")
    settings = LORA | ADAM | layout(2, ep=2) | {"policy.lora_cfg.target_modules": ["linear_fc1", "linear_fc2"]}
    groups = make_groups(oracle.load(path))
    async with ManyRanks.started(FLOAT32, path, tmp_path, settings) as trainer:
        await trainer.step(groups, 1e-2, tokens=130)
        saved = await trainer.save()
        await trainer.step(groups, 1e-2, tokens=130)
        unbroken = await trainer.model()
    async with ManyRanks.started(FLOAT32, path, tmp_path, settings, saved) as trainer:
        await trainer.step(groups, 1e-2, tokens=130)
        assert oracle.relative_error(oracle.load(path), await trainer.model(), unbroken) < 1e-5
