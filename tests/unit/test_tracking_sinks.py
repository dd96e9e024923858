"""TensorBoard's files, read by TensorBoard; and loggers that fail or hang."""

import asyncio
import math
import threading
import weakref

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from nemo_rl.tracking import background
from nemo_rl.tracking.background import BackgroundSink
from nemo_rl.types import Group
from tests.rig.runs import lines, record_run

TENSORBOARD = {"logger.tensorboard_enabled": True}


def scalars(reader, name):
    return [(event.step, event.value) for event in reader.Reload().Scalars(name)]


async def test_tensorboard_reads_back_every_metric(tmp_path):
    extra = {"train/größe/" + "x" * 200: -0.1, "huge": 1e300}
    await record_run(tmp_path, 2, TENSORBOARD, extra=lambda step: extra)
    reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for record in lines(tmp_path / "metrics.jsonl"):
        step = record.pop("step")
        read = {name: dict(scalars(reader, name))[step] for name in reader.Tags()["scalars"]}
        assert read == pytest.approx({**record, "huge": math.inf})


async def test_tensorboard_shows_each_step_of_a_resumed_run_once(tmp_path):
    await record_run(tmp_path, 130, TENSORBOARD, resumed=126, rows=999, extra=lambda step: {"attempt": 1})
    watching = EventAccumulator(str(tmp_path / "tensorboard"))
    assert len(scalars(watching, "attempt")) == 4
    [first] = (tmp_path / "tensorboard").iterdir()
    first.write_bytes(first.read_bytes()[:-7])
    await record_run(tmp_path, 129, TENSORBOARD, resumed=128, rows=999, extra=lambda step: {"attempt": 2})
    trusting = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    assert scalars(trusting, "attempt") == scalars(watching, "attempt") == [(127, 1), (128, 1), (129, 2)]


async def test_a_logger_that_cannot_start_is_warned_of_once(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    await record_run(tmp_path, 3, TENSORBOARD)
    assert len(lines(tmp_path / "metrics.jsonl")) == 3
    [warning] = caplog.messages
    assert warning.startswith("TensorBoard did not start")


async def test_a_logger_goes_on_after_an_outage(tmp_path, caplog, monkeypatch):
    write = RecordWriter.write

    def flaky(self, event):
        if b"outage" in event:
            raise OSError("disk full")
        write(self, event)

    monkeypatch.setattr(RecordWriter, "write", flaky)
    await record_run(tmp_path, 4, TENSORBOARD, extra=lambda step: {"outage": 1} if step in (2, 3) else {})
    assert scalars(EventAccumulator(str(tmp_path / "tensorboard")), "train/reward") == [(1, 0.5), (4, 0.5)]
    assert caplog.messages == ["TensorBoard did not take step 2: disk full"]


class Stuck:
    def __init__(self):
        self.free, self.steps = threading.Event(), []

    def start(self, *_):
        self.free.wait(10)
        return self

    def write(self, step, metrics, samples):
        self.steps.append(step)

    def close(self, has_failed):
        pass


async def test_a_hung_logger_holds_a_bounded_backlog_and_then_catches_up(monkeypatch, caplog):
    monkeypatch.setattr(background, "MAX_BACKLOG", 3)
    sink = Stuck()
    logger = BackgroundSink("W&B", sink.start)
    held = weakref.WeakSet()
    for step in range(1, 50):
        held.add(sample := Group(step, 0, 0, ()))
        logger.write(step, {}, [sample])
    del sample
    assert len(held) == 3
    assert caplog.messages == ["W&B is 3 steps behind, and misses steps until it catches up."]
    sink.free.set()
    while len(sink.steps) < 3:
        await asyncio.sleep(0.005)
    logger.write(50, {}, [])
    await logger.close()
    assert sink.steps == [1, 2, 3, 50]


async def test_a_hung_logger_holds_up_neither_training_nor_its_end(tmp_path, monkeypatch, caplog):
    stuck = Stuck()
    monkeypatch.setattr(background, "CLOSE_TIMEOUT_S", 0.05)
    monkeypatch.setattr("nemo_rl.tracking.tracker.WandbSink", stuck.start)
    await record_run(tmp_path, 3, {"logger.wandb_enabled": True})
    assert (len(lines(tmp_path / "metrics.jsonl")), stuck.steps) == (3, [])
    assert caplog.messages == ["W&B did not finish within 0.05 s. metrics.jsonl has every step."]
    stuck.free.set()
