"""Training goes on while a checkpoint is written, and no ending reports one that is not whole."""

import asyncio
import errno
import os
import shutil
import signal
import threading
import time

import pytest
import torch

from nemo_rl.checkpoint import writer
from nemo_rl.checkpoint.store import saved_steps
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import ComponentError
from nemo_rl.policy.torch.backend import TorchBackend
from nemo_rl.run import Run
from tests.e2e.test_endings import fail_at_call
from tests.rig import oracle
from tests.rig.launch import Experiment

EVERY_OTHER = {"checkpointing.save_period": 2, "checkpointing.keep_top_k": "null"}


@pytest.fixture
def disk(monkeypatch):
    """An event. No tensor reaches the disk before it is set."""
    is_ready = threading.Event()
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: is_ready.wait() and pwrite(*arguments))
    yield is_ready
    is_ready.set()


async def started(run, steps):
    """Return the running job, and its task, once it has logged so many steps and has had time to end."""
    config = run.config()
    job = Run(config, Redactor(config))
    task = asyncio.create_task(job.execute())
    while len(run.metrics) < steps and not task.done():
        await asyncio.sleep(0.01)
    await asyncio.wait([task], timeout=0.3)
    assert not task.done() and not saved_steps(run.saves)
    return job, task


def weights(checkpoint):
    return oracle.flat(oracle.load(checkpoint / "model"))


async def test_a_checkpoint_has_its_own_step_although_the_next_was_trained_before_it_was_written(
    tmp_path, tiny_model, disk, monkeypatch
):
    copy = writer._Snapshot.copy
    monkeypatch.setattr(writer._Snapshot, "copy", lambda *arguments: time.sleep(0.005) or copy(*arguments))
    run = Experiment(tmp_path, tiny_model, EVERY_OTHER)
    _, task = await started(run, steps=3)
    disk.set()
    assert await task == 0
    assert saved_steps(run.saves) == [2, 3]
    unbroken = weights(run.saves / "step_3")
    shutil.rmtree(run.saves / "step_3")
    await run.run()
    assert torch.equal(weights(run.saves / "step_3"), unbroken)


@pytest.mark.slow
async def test_an_error_waits_for_the_write(tmp_path, tiny_model, disk, monkeypatch):
    fail_at_call(monkeypatch, TorchBackend, "step", 3)
    run = Experiment(tmp_path, tiny_model, EVERY_OTHER)
    _, task = await started(run, steps=2)
    disk.set()
    with pytest.raises(ComponentError, match="a fault"):
        await task
    assert saved_steps(run.saves) == [2]


@pytest.mark.slow
@pytest.mark.parametrize(("presses", "saved"), [(1, [2, 3]), (2, [])])
async def test_ctrl_c_waits_for_the_write_unless_it_comes_twice(tmp_path, tiny_model, disk, presses, saved):
    run = Experiment(tmp_path, tiny_model, EVERY_OTHER)
    job, task = await started(run, steps=3)
    for _ in range(presses):
        job.interrupt()
    await asyncio.wait([task], timeout=0.3 if presses == 1 else None)
    assert not saved_steps(run.saves)
    disk.set()
    assert await task == 128 + signal.SIGINT
    await asyncio.sleep(0.3)
    assert saved_steps(run.saves) == saved


async def test_a_disk_that_fills_during_a_write_ends_the_run_and_loses_no_earlier_checkpoint(
    tmp_path, tiny_model, monkeypatch
):
    settings = {"checkpointing.save_period": 1, "checkpointing.keep_top_k": 1, "grpo.max_num_steps": 9}
    run = Experiment(tmp_path, tiny_model, settings)
    pwrite = os.pwrite

    def fill_up(descriptor, content, offset):
        if saved_steps(run.saves) and offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, content[:1000], offset)  # A write may be short.

    monkeypatch.setattr(os, "pwrite", fill_up)
    with pytest.raises(ComponentError, match=r"cannot write .*step_2; earlier ones are intact.*No space left"):
        await run.run()
    assert len(run.metrics) <= 3
    assert [path.name for path in run.saves.iterdir() if path.name != ".lock"] == ["step_1"]
    assert weights(run.saves / "step_1").isfinite().all()


@pytest.mark.slow
def test_a_rank_that_is_killed_while_it_writes_loses_no_earlier_checkpoint(tmp_path, tiny_model):
    settings = {"policy.num_workers": 2, "checkpointing.save_period": 1, "checkpointing.keep_top_k": 1}
    run = Experiment(tmp_path, tiny_model, settings | {"grpo.max_num_steps": 9999, "grpo.max_num_epochs": 999})
    with run.start() as driver:
        driver.until(lambda: saved_steps(run.saves))
        rank = driver.logging_to("policy_rank_1.log")

        def stop_it_amid_a_save():
            rank.suspend()
            if paths := [file.path for file in rank.open_files() if ".unfinished" in file.path]:
                return paths
            return rank.resume()

        driver.until(stop_it_amid_a_save, pause=0.002)
        [unfinished] = (run.saves / ".unfinished").iterdir()
        earlier = int(unfinished.name.removeprefix("step_")) - 1
        rank.kill()
        assert driver.wait() == 1 and "policy rank 1" in driver.output
    assert saved_steps(run.saves) == [earlier]
    with run.start({"grpo.max_num_steps": earlier + 1, "policy.num_workers": 1}) as driver:
        assert driver.wait() == 0 and f"at step {earlier}." in driver.output
