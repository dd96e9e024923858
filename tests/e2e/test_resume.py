"""Runs that are killed, signalled or refused, and what the same command then does."""

import os
import random
import shutil
import signal
import sys
import tarfile
import time
from collections import Counter
from pathlib import Path

import filelock
import pytest
import torch

from nemo_rl.checkpoint.store import saved_steps
from nemo_rl.errors import InputError
from nemo_rl.shipped import ROOT
from tests.e2e.test_training import ASYNC
from tests.rig import megatron_cpu, oracle
from tests.rig.launch import Experiment, read_lines
from tests.rig.models import make_model

STATEFUL = {
    "grpo.max_num_steps": 14,
    "grpo.max_num_epochs": 9,
    "grpo.use_dynamic_sampling": True,
    "loss_fn.reference_policy_kl_penalty": 0.1,
    "policy.train_global_batch_size": 4,
    "policy.scheduler.lr_warmup_iters": 5,
    "policy.scheduler.lr_decay_style": "cosine",
    "checkpointing.save_period": 2,
    "checkpointing.keep_top_k": 1,
}
ROWS = [{"prompt": f"Row {n}", "do": "constant" if n == 3 else None} for n in range(7)]


def untimed(run):
    return [
        {name: value for name, value in line.items() if name.startswith(("step", "train/")) and name != "train/tflops"}
        for line in run.metrics
    ]


@pytest.mark.parametrize("backend", ["torch", pytest.param("megatron", marks=pytest.mark.slow)])
def test_a_sync_run_that_is_killed_at_any_moment_ends_as_an_unbroken_one(tmp_path, tiny_model, backend):
    settings = {**STATEFUL, "policy.backend": backend}
    whole, broken = (Experiment(tmp_path / name, tiny_model, settings, ROWS) for name in ("whole", "broken"))
    with whole.start() as driver:
        assert driver.wait() == 0
    moments = [
        lambda: saved_steps(broken.saves) and any(broken.saves.glob(".unfinished/*/model")),  # in a save, in warm-up
        lambda: len(broken.metrics) >= 9 and not time.sleep(random.uniform(0, 0.05)),
    ]
    for moment in moments:
        with broken.start() as driver:
            driver.until(moment, pause=0.002)
            driver.process.kill()
        assert saved_steps(broken.saves)
    with broken.start() as driver:
        assert driver.wait() == 0 and "at step 0" not in driver.output
    assert untimed(broken) == untimed(whole) and broken.episodes() == whole.episodes()
    assert torch.equal(*(oracle.flat(oracle.load(run.saves / "step_14/model")) for run in (whole, broken)))


@pytest.mark.slow
def test_an_async_run_that_is_stopped_and_killed_trains_each_row_once_an_epoch(tmp_path, tiny_model):
    rows = [{"prompt": f"Row {n}", "sleep": 0.5 if n % 5 == 0 else 0.05} for n in range(24)]
    settings = {**ASYNC, "grpo.max_num_epochs": 2, "grpo.max_num_steps": 99, "checkpointing.save_period": 4}
    run = Experiment(tmp_path, tiny_model, settings, rows)
    with run.start() as driver:
        driver.until(lambda: len(run.metrics) >= 2)
        driver.process.send_signal(signal.SIGUSR1)
        assert driver.wait() == 128 + signal.SIGUSR1
    assert saved_steps(run.saves)[-1] == len(run.metrics)
    with run.start() as driver:
        driver.until(lambda: len(run.metrics) >= 13)  # Its last checkpoint is at the edge of the epoch.
    with run.start() as driver:
        assert driver.wait() == 0
    assert [line["step"] for line in run.metrics] == list(range(1, 25))
    used = Counter((group[0]["group"] // 24, group[0]["row"]) for group in run.groups())
    assert used == {(epoch, row): 1 for epoch in range(2) for row in range(24)}


async def test_a_deadline_saves_and_ends_the_run(tmp_path, tiny_model):
    run = Experiment(tmp_path, tiny_model, {"grpo.max_num_steps": 9999, "grpo.max_num_epochs": 999})
    await run.run({"checkpointing.checkpoint_must_save_by": "'00:00:00:10'", "checkpointing.save_period": 9999})
    assert saved_steps(run.saves) == [len(run.metrics)]


async def test_another_runs_checkpoint_and_a_folder_in_use_are_refused_by_name(tmp_path, tiny_model):
    run = await Experiment(tmp_path, tiny_model).run()
    before = run.metrics
    (other := tmp_path / "other.jsonl").write_text('{"prompt": "Another"}')
    changes = {"policy.model_name": make_model(tmp_path / "model", seed=1), "data.train.data_path": other}
    for key, value in {**changes, "grpo.seed": 1, "policy.optimizer.name": "torch.optim.SGD"}.items():
        with pytest.raises(InputError, match=f"{key}: .* was trained with another"):
            await run.run({key: value, "grpo.max_num_steps": 4})
    with filelock.FileLock(run.saves / ".lock"), pytest.raises(InputError, match="another run is using"):
        await run.run({"logger.log_dir": tmp_path / "elsewhere"})
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert (await run.run({"policy.model_name": moved})).metrics == before  # finished, so nothing is done
    assert not [path for path in run.saves.rglob("*") if path.suffix in (".pt", ".bin", ".pkl", ".py")]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_disk_that_really_fills_loses_no_earlier_checkpoint(tmp_path, tiny_model):
    run = Experiment(tmp_path, tiny_model, {"checkpointing.save_period": 1, "checkpointing.keep_top_k": 1})
    run.saves.mkdir()
    script = 'mount -t tmpfs -o size=1400k none saves; "$@"; code=$?; cp -r saves kept; exit $code'
    prefix = ["unshare", "-m", "sh", "-c", script, "-", sys.executable]
    launcher = f"import os, sys; os.execvp('unshare', {prefix} + sys.argv[1:])"
    with run.start(command=["-c", launcher, ROOT / "examples/run_grpo.py"]) as driver:
        assert driver.wait() == 1 and "No space left" in driver.output and "checkpoint: cannot write" in driver.output
    assert saved_steps(tmp_path / "kept") == [1] and oracle.load(tmp_path / "kept/step_1/model")


@pytest.mark.parametrize("backend", ["torch", "megatron"])
async def test_a_checkpoint_and_run_folder_of_format_1_resume(tmp_path, monkeypatch, backend):
    """The archive holds two steps of a run, and what its next two gave when it was made. Never make it again."""
    if backend == "megatron":
        megatron_cpu.install(monkeypatch.setattr)
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    rows = read_lines(tmp_path / "data.jsonl")
    settings = {**STATEFUL, "grpo.max_num_steps": 4, "policy.scheduler.lr_warmup_iters": 3, "policy.backend": backend}
    run = await Experiment(tmp_path, tmp_path / "start", settings, rows).run()
    for got, wanted in zip(run.metrics, read_lines(tmp_path / "unbroken.jsonl"), strict=True):
        for name in ("step", "train/reward", "train/lr", "train/loss", "train/kl_penalty", "train/grad_norm"):
            assert got[name] == pytest.approx(wanted[name], rel=1e-2, abs=1e-6)
