"""`nemo_rl.train` with rows and a callback, and a second stage from a checkpoint."""

import json
import shutil

import pytest
import torch

import nemo_rl
from nemo_rl.checkpoint.store import saved_steps
from nemo_rl.errors import InputError
from tests.rig import megatron_cpu, oracle
from tests.rig.launch import Experiment
from tests.rig.models import make_model

KL = {"loss_fn.reference_policy_kl_penalty": 0.1}
LORA = {"policy.lora_cfg.enabled": True, "policy.optimizer.kwargs.lr": 1e-2}
NEW_ROWS = [{"prompt": f"Another row {n}"} for n in range(8)]


def test_a_callback_sees_each_step_and_stops_a_run_on_rows_in_memory_which_then_resumes(tmp_path, tiny_model, caplog):
    run = Experiment(tmp_path, tiny_model, {"data.train.data_path": None, "grpo.val_at_start": True})
    rows = [{"prompt": f"Row {n}"} for n in range(6)]
    seen = []

    def train(callback):
        return nemo_rl.train("grpo", run.overrides(), data=rows, validation_data=rows[:2], callback=callback)

    def stop_at_1(metrics):
        seen.append(metrics)
        return metrics["step"] == 1 or "anything but True"

    def fail_at_2(metrics):
        raise KeyError(metrics["step"])

    result = train(stop_at_1)
    assert seen == result.metrics and [line["step"] for line in seen] == [0, 1]
    assert result.checkpoint == run.saves / "step_1"
    with pytest.raises(KeyError, match="2"):
        train(fail_at_2)
    assert saved_steps(run.saves) == [1, 2]
    assert "differ" not in caplog.text
    assert len({group[0]["row"] for step in (1, 2) for group in run.groups(step)}) == 4


def weights(checkpoint):
    return oracle.flat(oracle.load(checkpoint / "model"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "adapter"), [("torch", {}), slow("torch", LORA), slow("megatron", {}), slow("megatron", LORA)]
)
async def test_a_stage_starts_from_a_checkpoint_which_stays_its_reference(
    tmp_path, tiny_model, monkeypatch, backend, adapter
):
    if backend == "megatron":
        megatron_cpu.install(monkeypatch.setattr)
    common = {**KL, **adapter, "policy.backend": backend, "grpo.max_num_steps": 2, "env.max_concurrency": 1}
    first = await Experiment(tmp_path / "first", tiny_model, common).run()
    origin = first.saves / "step_2"
    settings = {**common, "checkpointing.resume_from": origin, "checkpointing.save_period": 1}
    settings["policy.scheduler.lr_warmup_iters"] = 1  # So step 1 has a rate of 0, and step 2 the first real one.
    second = await Experiment(tmp_path / "second", tiny_model, settings, NEW_ROWS).run()
    await second.run({"grpo.max_num_steps": 3})

    assert [line["step"] for line in second.metrics] == [1, 2, 3]
    assert torch.equal(weights(second.saves / "step_1"), weights(origin))
    assert json.loads((second.saves / "step_3/optimizer/optimizer.json").read_text())["updates"] == 2 + 3
    assert first.metrics[1]["train/kl_penalty"] > 1e-5
    assert [line["train/kl_penalty"] for line in second.metrics[:2]] == pytest.approx([0, 0], abs=1e-9)
    # Step 3 came after a resume. Its KL is that of the weights of step 2 from the origin's, on its own rollouts.
    wanted = kl_between(second.saves / "step_2", origin, second.episodes(3))
    assert second.metrics[2]["train/kl_penalty"] == pytest.approx(wanted, rel=1e-2)


def kl_between(checkpoint, reference, episodes):
    """The mean k3 estimate over the sampled tokens, from transformers' own forward pass."""
    models = [oracle.load(folder / "model") for folder in (reference, checkpoint)]
    log_ratios = []
    for [segment] in (episode["segments"] for episode in episodes):
        ids = torch.tensor(segment["token_ids"])
        theirs, ours = (model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for model in models)
        log_ratios.append((theirs - ours)[torch.tensor(segment["sampled"][1:]).bool()])
    log_ratio = torch.cat(log_ratios).detach()
    return float((log_ratio.exp() - 1 - log_ratio).mean())


@pytest.mark.slow
async def test_a_stage_without_a_gradient_moves_by_the_momentum_of_the_one_before(tmp_path, tiny_model):
    settings = {"grpo.max_num_steps": 2, "checkpointing.save_period": 1, "policy.optimizer.name": "torch.optim.SGD"}
    settings |= {"policy.optimizer.kwargs.momentum": 0.5, "policy.optimizer.kwargs.weight_decay": 0}
    first = await Experiment(tmp_path / "first", tiny_model, settings).run()
    before, origin = (first.saves / f"step_{step}" for step in (1, 2))
    settings |= {"checkpointing.resume_from": origin, "policy.max_grad_norm": 1e-12}
    second = await Experiment(tmp_path / "second", tiny_model, settings, NEW_ROWS).run()
    moved = weights(second.saves / "step_1") - weights(origin)
    assert moved.abs().max() > 1e-5
    assert torch.allclose(moved, 0.5 * (weights(origin) - weights(before)), atol=2e-7)


@pytest.mark.slow
async def test_a_stage_that_would_not_be_what_it_says_is_refused(tmp_path, tiny_model):
    first = await Experiment(tmp_path / "first", tiny_model, {"checkpointing.save_period": 1}).run()
    origin = first.saves / "step_3"
    second = Experiment(tmp_path / "second", tiny_model, {"checkpointing.resume_from": origin}, NEW_ROWS)

    async def refuse(changes, message):
        with pytest.raises(InputError, match=message):
            await second.run(changes)

    await refuse({"checkpointing.resume_from": first.saves}, "holds several checkpoints; name one, such as .*step_3")
    await refuse({"checkpointing.resume_from": origin / "model"}, "name the step_N/ itself")
    await refuse({"checkpointing.resume_from": tmp_path / "none"}, "resume_from: .* is not a checkpoint")
    await refuse({"checkpointing.checkpoint_dir": first.saves}, "give the new run a folder of its own")
    await refuse(LORA, "policy.lora_cfg: .* was trained with another one")
    await refuse({"policy.optimizer.name": "torch.optim.SGD"}, "policy.optimizer.name: ")
    await refuse({"policy.model_name": make_model(tmp_path / "other", seed=1)}, "was trained from another model")

    await second.run({"grpo.max_num_steps": 1})
    await refuse({"checkpointing.resume_from": first.saves / "step_2"}, "a run that did not start from")
    await refuse({**KL, "checkpointing.resume_from": None}, "must still name the checkpoint")
    shutil.rmtree(first.saves)
    await second.run({"grpo.max_num_steps": 2})
    assert saved_steps(second.saves) == [1, 2]
    await refuse(KL, "must still name the checkpoint")
