"""What every `Policy` must do: make the update that a plain calculation makes."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel

from nemo_rl.algorithm.packing import Sample, pack
from nemo_rl.drift import without_drifted
from nemo_rl.errors import InputError
from nemo_rl.policy import head
from nemo_rl.types import PolicySpec
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.configs import make_config
from tests.rig.families import make_case
from tests.rig.models import EXPERTS, make_model
from tests.rig.trainer import ADAM, Trainer, check_step

TWO_UPDATES = {"policy.train_global_batch_size": 4}
SEQUENCE = {"loss_fn.token_level_loss": False}
CORRECTED = {"loss_fn.use_importance_sampling_correction": True}
BOUNDS = {"loss_fn.truncated_importance_sampling_ratio": 1.1, "loss_fn.truncated_importance_sampling_ratio_min": 0.9}
KL = {**TWO_UPDATES, "loss_fn.reference_policy_kl_penalty": 0.5}
OPTIONS = {
    "sequence level": SEQUENCE,
    "constant denominator": {"loss_fn.constant_denominator": True, "policy.generation.max_new_tokens": 64},
    "two updates": TWO_UPDATES,
    "asymmetric clip": {**TWO_UPDATES, "loss_fn.ratio_clip_min": 0.02, "loss_fn.ratio_clip_max": 0.1},
    "dual clip": {**TWO_UPDATES, "loss_fn.ratio_clip_c": 1.05},
    "gspo": {**TWO_UPDATES, **SEQUENCE, **CORRECTED, "loss_fn.sequence_level_importance_ratios": True},
    "cispo": {**TWO_UPDATES, "loss_fn.use_cispo": True},
    "reinforce": {**TWO_UPDATES, "loss_fn.disable_ppo_ratio": True},
    "k1": {**KL, "loss_fn.reference_policy_kl_type": "k1"},
    "k2": {**KL, "loss_fn.reference_policy_kl_type": "k2"},
    "k3": KL,
    "clamped kl": {**KL, "loss_fn.kl_input_clamp_value": 0.4, "loss_fn.kl_output_clamp_value": 0.03},
    "on-policy kl": {**KL, "loss_fn.use_on_policy_kl_approximation": True},
    "correction": CORRECTED,
    **{
        k: {**CORRECTED, **BOUNDS, "loss_fn.truncated_importance_sampling_type": k}
        for k in ("tis", "icepop", "seq-mask-tis")
    },
    "temperature": {"policy.generation.temperature": 0.6},
    "top-k and top-p": {"policy.generation.top_k": 50, "policy.generation.top_p": 0.7},
    "clipped gradient": {"policy.max_grad_norm": 0.5},
    "momentum and decay": {
        **TWO_UPDATES,
        "policy.optimizer.kwargs.momentum": 0.9,
        "policy.optimizer.kwargs.weight_decay": 0.1,
    },
}


@pytest.mark.parametrize("tokens", [1, 64, 10_000])
async def test_one_sgd_step_equals_the_oracle_however_the_batch_is_cut(target, tiny_model, tmp_path, tokens):
    await check_step(target, tiny_model, tmp_path, {}, tokens)


async def test_one_sgd_step_in_bfloat16_is_near_the_oracle(target, tiny_model, tmp_path):
    if target.device == "cuda":
        pytest.skip("on a GPU, the tests run in both precisions")
    await check_step(replace(target, precision="bfloat16"), tiny_model, tmp_path, {})


async def test_the_head_gives_the_same_in_chunks(target, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, target.device, 2000)
    await check_step(target, tiny_model, tmp_path, {}, tokens=10_000)


@pytest.mark.parametrize("case", ["llama", "llama_untied_with_biases"])
async def test_a_head_that_keeps_its_logits_gives_the_same(target, case, tmp_path, monkeypatch):
    if target.policy != "megatron":
        pytest.skip("only Megatron's keeps them")
    monkeypatch.setitem(head.CHUNK_LOGITS, target.device, 1000)
    monkeypatch.setattr(head, "checkpoint", None)
    monkeypatch.setattr("tests.rig.trainer.PolicySpec", partial(PolicySpec, kept_targets=1000))
    await check_step(target, make_case(case, tmp_path / "start"), tmp_path, {})


async def test_compiled_layers_give_the_same(target, tiny_model, tmp_path):
    if target.device == "cpu" or target.exact:
        pytest.skip("compiling is the default only on a GPU, in bfloat16")
    await check_step(target, tiny_model, tmp_path, {"policy.compile": True})


async def test_activation_checkpointing_gives_the_same(target, tiny_model, tmp_path):
    key = "megatron_cfg.activation_checkpointing" if target.policy == "megatron" else "activation_checkpointing"
    await check_step(target, tiny_model, tmp_path, {f"policy.{key}": True})


@pytest.mark.parametrize("name", OPTIONS)
async def test_each_loss_option_has_the_oracles_gradient(target, tiny_model, tmp_path, name):
    if not target.exact:
        pytest.skip("rounding moves tokens across the options' thresholds")
    await check_step(target, tiny_model, tmp_path, OPTIONS[name], tokens=24)


def test_each_loss_option_changes_the_oracles_update(tiny_model):
    """Otherwise the test above would pass with the option ignored."""
    start, results = oracle.load(tiny_model), {}
    episodes = for_oracle(make_groups(start))
    for name, settings in {"plain": {}, **OPTIONS}.items():
        model, config = oracle.load(tiny_model), make_config({"policy.max_grad_norm": None}, settings)
        sgd = torch.optim.SGD(model.parameters(), 0.3, config.policy.optimizer.kwargs.momentum)
        oracle.train(model, episodes, config, sgd, start)
        results[name] = model
    for first, second in itertools.combinations(results, 2):
        assert oracle.relative_error(start, results[first], results[second]) > 1e-3, (first, second)


async def test_logprobs_do_not_depend_on_neighbours(target, tiny_model, tmp_path):
    model, trainer = oracle.load(tiny_model), await Trainer.start(target, tiny_model, tmp_path)
    *others, mine = [Sample(episode.segments, 1.0, 1.0) for episode in make_groups(model)[1].episodes]
    strangers = [Sample(episode.segments, 1.0, 1.0) for episode in make_groups(model, seed=1)[0].episodes]
    wanted = oracle.logprobs(model, mine.segments[0].token_ids, mine.segments[0].sampled).detach().numpy()
    for neighbours in ([], others, strangers):
        [batch] = pack([*neighbours, replace(mine, advantage=7.0)], trainer.packing(10_000))
        [logprobs] = await trainer.policy.logprobs([batch])
        assert logprobs[batch.advantages == 7] == pytest.approx(wanted, abs=target.logprob_tolerance / 5)


def peak_tensor_bytes(device, function, *args):
    """Above what was held before the call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (e.nbytes() for e in events if e.name() == "[memory]" and e.device_type().name == device.upper())
    return max(itertools.accumulate(changes))


async def test_peak_memory_follows_the_micro_batch_and_not_their_number(target, tiny_model, tmp_path):
    trainer = await Trainer.start(target, tiny_model, tmp_path, ADAM)
    samples = [Sample(episode.segments, 1.0, 1.0) for episode in make_groups(oracle.load(tiny_model))[1].episodes]
    [small], [large] = (pack(samples * copies, trainer.packing(10_000)) for copies in (4, 8))
    update = trainer.worker.update
    update([small], 1e-3)
    few, many, wide = (
        peak_tensor_bytes(target.device, update, batches, 1e-3) for batches in ([small] * 2, [small] * 20, [large] * 2)
    )
    logged = 18 * 9 * 512  # Each further micro-batch keeps nine sums, and CUDA's smallest block has 512 bytes.
    assert many == pytest.approx(few, abs=0.02 * few + logged * (target.device == "cuda"))
    assert wide > 1.3 * few


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
async def test_adam_equals_the_oracle_across_a_resume(target, tiny_model, tmp_path, precision):
    if target.device == "cuda" and target.precision != precision:
        pytest.skip("this test sets its own precision")
    target = replace(target, precision=precision)
    start, wanted = oracle.load(tiny_model), oracle.load(tiny_model)
    batches = [make_groups(start, seed=seed) for seed in range(3)]
    settings = {**ADAM, "policy.optimizer.kwargs.eps": 1e-4}
    unbroken = await Trainer.start(target, tiny_model, tmp_path, settings)
    await unbroken.step(batches[0], 1e-3)
    resumed = await Trainer.start(target, tiny_model, tmp_path, settings, checkpoint=await unbroken.save())
    adam = torch.optim.AdamW(wanted.parameters(), 1e-3, eps=1e-4, weight_decay=0.1)
    for index, groups in enumerate(batches):
        oracle.train(wanted, for_oracle(groups), unbroken.config, adam)
        for trainer in (unbroken, resumed) if index else ():
            await trainer.step(groups, 1e-3)
    assert oracle.relative_error(start, await unbroken.model(), wanted) < (1e-3 if target.exact else 0.15)
    assert oracle.relative_error(start, await resumed.model(), await unbroken.model()) < (
        1e-4 if target.exact else 0.05
    )


async def test_bfloat16_keeps_float32_master_weights_through_a_checkpoint(target, tiny_model, tmp_path):
    if target.device == "cuda" and target.exact:
        pytest.skip("this test sets its own precision")
    settings = {"policy.precision": "bfloat16", "policy.max_grad_norm": 1e-3}
    trainer = await Trainer.start(target, tiny_model, tmp_path, settings)
    start = await trainer.model()
    assert torch.equal(oracle.flat(start), oracle.flat(oracle.load(tiny_model)))
    await trainer.step(make_groups(start), lr=1.0)
    moved = await trainer.model()
    # Spread over all the weights, that is far below bfloat16's resolution.
    assert float((oracle.flat(moved) - oracle.flat(start)).norm()) == pytest.approx(1e-3, rel=0.02)
    resumed = await Trainer.start(target, tiny_model, tmp_path, settings, checkpoint=await trainer.save())
    assert torch.equal(oracle.flat(await resumed.model()), oracle.flat(moved))


async def test_a_gradient_that_is_not_finite_is_never_applied(target, tiny_model, tmp_path):
    trainer = await Trainer.start(target, tiny_model, tmp_path, ADAM)
    start = await trainer.model()
    good = make_groups(start)
    bad = [replace(good[1], episodes=(replace(good[1].episodes[2], advantage=math.inf),))]
    metrics = await trainer.step(bad, 1e-3)
    assert metrics["num_updates"] == 0 and not math.isfinite(metrics["grad_norm"])
    assert torch.equal(oracle.flat(await trainer.model()), oracle.flat(start))
    assert math.isfinite((await trainer.step(good, 1e-3))["grad_norm"])


async def test_junk_in_untrained_slots_changes_nothing(target, tiny_model, tmp_path):
    start, results = oracle.load(tiny_model), []
    for junk in (0.0, math.nan, -math.inf):
        groups, trainer = make_groups(start), await Trainer.start(target, tiny_model, tmp_path, CORRECTED)
        for segment in (segment for group in groups for episode in group.episodes for segment in episode.segments):
            segment.logprobs[~segment.sampled] = junk
        await trainer.step(groups, 0.3)
        results.append(await trainer.model())
    assert all(oracle.relative_error(start, result, results[0]) < target.update_tolerance for result in results[1:])


async def test_a_step_of_zero_advantages_makes_no_update_but_still_checks_logprobs(target, tiny_model, tmp_path):
    trainer = await Trainer.start(target, tiny_model, tmp_path, ADAM)
    start = await trainer.model()
    groups = [replace(g, episodes=tuple(replace(e, advantage=0.0) for e in g.episodes)) for g in make_groups(start, 0)]
    metrics = await trainer.step(groups, 0.1)
    assert metrics["num_updates"] == 0
    assert 1 <= metrics["token_mult_prob_error"] < 1 + target.logprob_tolerance
    assert torch.equal(oracle.flat(await trainer.model()), oracle.flat(start))


async def test_lora_trains_only_the_adapter_against_the_base_and_saves_both_forms(target, tiny_model, tmp_path):
    if target.policy != "torch":
        pytest.skip("the torch back end's own")
    settings = {**KL, "policy.lora_cfg.enabled": True, "policy.optimizer.kwargs.momentum": 0.5}
    base, trainer = oracle.load(tiny_model), await Trainer.start(target, tiny_model, tmp_path, settings)
    wanted = PeftModel.from_pretrained(oracle.load(tiny_model), await trainer.save() / "adapter", is_trainable=True)
    sgd = torch.optim.SGD([each for each in wanted.parameters() if each.requires_grad], 0.02, momentum=0.5)
    for seed in range(2):  # with a resume after each
        groups = make_groups(base, seed=seed)
        oracle.train(wanted.double().eval(), for_oracle(groups), trainer.config, sgd, base)
        await trainer.step(groups, 0.02)
        saved = await trainer.save()
        trainer = await Trainer.start(target, tiny_model, tmp_path, settings, checkpoint=saved)
    merged, tolerance = oracle.load(saved / "model"), 1e-4 if target.exact else 0.2
    assert oracle.relative_error(base, merged, wanted.merge_and_unload()) < tolerance
    from_adapter = PeftModel.from_pretrained(oracle.load(tiny_model), saved / "adapter").merge_and_unload()
    assert oracle.relative_error(base, from_adapter, merged) < tolerance


async def test_config_overrides_change_the_model_that_is_trained_and_saved(target, tiny_model, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rms_norm_eps": 0.01}
    start, wanted = (oracle.load(make_model(tmp_path / "edited", **rope)) for _ in range(2))
    trainer = await Trainer.start(target, tiny_model, tmp_path, {"policy.hf_config_overrides": rope})
    await trainer.step(make_groups(start), 0.3)
    oracle.train(wanted, for_oracle(make_groups(start)), trainer.config, torch.optim.SGD(wanted.parameters(), 0.3))
    trained = await trainer.model()
    assert oracle.relative_error(start, trained, wanted) < target.update_tolerance
    assert trained.config.rms_norm_eps == 0.01
    with pytest.raises(InputError, match=r"hf_config_overrides\.rms_eps"):
        await Trainer.start(target, tiny_model, tmp_path, {"policy.hf_config_overrides": {"rms_eps": 1}})


async def test_frozen_routers_stay_as_they_were_through_a_resume(target, tmp_path):
    if target.policy != "megatron" or not target.exact:
        pytest.skip("Megatron's own")
    path = make_model(tmp_path / "model", "qwen3_moe", **EXPERTS)
    start, settings = oracle.load(path), {**ADAM, "policy.megatron_cfg.freeze_moe_router": True}
    saved = None
    for _ in range(2):
        trainer = await Trainer.start(target, path, tmp_path, settings, checkpoint=saved)
        await trainer.step(make_groups(start), 1e-3)
        saved = await trainer.save()
    for name, parameter in oracle.load(saved / "model").named_parameters():
        assert torch.equal(parameter, start.get_parameter(name)) == name.endswith("mlp.gate.weight")


async def test_episodes_whose_logprobs_have_drifted_leave_the_loss(target, tiny_model, tmp_path):
    trainer = await Trainer.start(target, tiny_model, tmp_path)
    groups = make_groups(oracle.load(tiny_model), noise=0)
    groups[0].episodes[1].segments[1].logprobs[-1] -= 3  # (10 + e**3) / 11 = 2.7
    groups[1].episodes[3].segments[0].logprobs[-1] -= 3  # (59 + e**3) / 60 = 1.3
    kept = await without_drifted(trainer.policy, groups, 2.0, trainer.packing(24))
    assert [e.advantage is None for group in kept for e in group.episodes] == [False, True] + [False] * 6
    assert [e.left_out for group in kept for e in group.episodes] == [None, "drift"] + [None] * 6


async def test_an_adapters_reference_pass_waits_for_the_snapshot_of_a_save(target, tiny_model, tmp_path, monkeypatch):
    trainer = await Trainer.start(target, tiny_model, tmp_path, {"policy.lora_cfg.enabled": True})
    calls = []
    monkeypatch.setattr(trainer.worker._writer, "wait_for_snapshot", lambda: calls.append("wait"))
    monkeypatch.setattr(trainer.worker._backend, "logprobs", lambda *_: calls.append("pass"))
    trainer.worker.logprobs([], reference=True)
    assert calls == ["wait", "pass"]
