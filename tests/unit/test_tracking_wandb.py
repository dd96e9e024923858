"""The real W&B library in offline mode, with its files read back."""

import asyncio
import json
import os
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest

from nemo_rl.tracking.wandb_sink import WandbSink
from tests.rig.runs import episode, record_run

SECRETS = {"config": "config-secret-1", "command line": "argv-secret-2", "environment": "environ-secret-3"}
SETTINGS = {
    "logger.wandb_enabled": True,
    "logger.wandb.project": "tests",
    "data.shuffle": False,
    "policy.generation.gateway.token": SECRETS["config"],
}


def play(row):
    leak = f"{SECRETS['config']} {SECRETS['environment']}"
    return episode(0.5), episode(0.0, f"row {row}?", "é", leak, "no"), episode(1.0, f"row {row}?", "x" * 9000)


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Steps 1 and 2, and then a resume from step 1 to step 3."""
    root, services = tmp_path_factory.mktemp("wandb"), []

    def watch(step):
        print(SECRETS["command line"])
        return {"half": step / 2}

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
            patch.delenv(name)
        patch.setenv("WANDB_ERROR_REPORTING", "")  # so that it is put back afterwards
        patch.delenv("WANDB_ERROR_REPORTING")
        patch.setenv("HOME", str(root / "home"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("JUDGE_API_KEY", SECRETS["environment"])
        patch.setattr(sys, "argv", ["nemo-rl", "train", f"env.key={SECRETS['command line']}"])
        close = WandbSink.close

        def spying_close(sink, has_failed):
            services.extend(
                (child, child.cmdline()) for child in psutil.Process().children() if "wandb" in child.name()
            )
            close(sink, has_failed)

        patch.setattr(WandbSink, "close", spying_close)
        asyncio.run(record_run(root / "run", 2, SETTINGS, play=play, extra=watch))
        asyncio.run(record_run(root / "run", 3, SETTINGS, play=play, extra=watch, resumed=1))
    logs = sorted((root / "run").glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return SimpleNamespace(root=root, logs=logs, services=services)


def records(path, kind):
    """A `.wandb` file is a LevelDB log: blocks of 32 KiB, in which a record may be cut into chunks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, length, chunk = struct.unpack_from("<IHB", data, at)
        held, at = held + data[at + 7 : at + 7 + length], at + 7 + length
        if chunk in (1, 4):  # whole, or last
            record, held = Record.FromString(held), b""
            if record.HasField(kind):
                yield getattr(record, kind)


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resume_continues_the_same_run(offline):
    starts = [next(records(path, "run")) for path in offline.logs]
    assert [(run.run_id, run.project) for run in starts] == [((offline.root / "run/wandb_id").read_text(), "tests")] * 2
    history = [[values(row.item) for row in records(path, "history")] for path in offline.logs]
    assert [[(row["step"], row["half"]) for row in rows] for rows in history] == [
        [(1, 0.5), (2, 1)],
        [(2, 1), (3, 1.5)],
    ]
    assert ("*", "step") in [(each.glob_name, each.step_metric) for each in records(offline.logs[1], "metric")]


def test_the_sample_table_has_each_groups_best_and_worst_as_text(offline):
    first, second = (values(row.item) for row in records(offline.logs[0], "history"))
    assert "train/samples.path" not in second
    table = json.loads((offline.logs[0].parent / "files" / first["train/samples.path"]).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["prompt"], row["reward"]) for row in rows] == [(f"row {n}?", x) for n in (0, 1) for x in (1, 0)]
    assert [row["response"] for row in rows[:2]] == ["x" * 4000 + "\n[…]\n" + "x" * 4000, "é*** ***no"]


@pytest.mark.parametrize("source", SECRETS)
def test_no_secret_reaches_any_file(offline, source):
    config = values(next(records(offline.logs[0], "run")).config.update)
    assert config["policy"]["generation"]["gateway"]["token"] == "***"
    paths = [path for path in offline.root.rglob("*") if path.is_file()]
    assert set(offline.logs) < set(paths)
    assert [path for path in paths if SECRETS[source].encode() in path.read_bytes()] == []


def test_its_process_reports_no_errors_home_and_ends_with_the_run(offline):
    assert len(offline.services) == 2
    for process, command in offline.services:
        assert "--no-observability" in command
        assert not process.is_running()
