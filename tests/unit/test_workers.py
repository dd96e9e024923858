"""The order in which workers start, and the types of the calls to them."""

import asyncio
from types import SimpleNamespace

import pytest
from mypy import api as mypy

from nemo_rl.errors import ComponentError
from nemo_rl.placement.nodes import Node
from nemo_rl.shipped import ROOT
from nemo_rl.workers.group import start_workers
from tests.unit.test_plan import plan

TAKING_TURNS = {"cluster.gpu_memory_gib": 36}


async def start(settings, calls, failing=None):
    """Every call takes a moment, and is recorded as it begins and as it ends."""

    async def invoke(method, *_, **__):
        calls.append(method)
        await asyncio.sleep(0.01)
        assert method != failing
        calls.append(f"{method} done")

    def spawn(kind, name, place, threads):
        return kind(name, place, invoke)

    cluster = SimpleNamespace(spawn=spawn, nodes=[Node(16)], in_process=False, share=None)
    await start_workers(cluster, plan(settings), checkpoint=None)


async def test_trainer_and_engines_load_side_by_side():
    calls = []
    await start({}, calls)
    assert calls.index("import_engine") < calls.index("import_rank done")
    assert calls.index("start_engine") < calls.index("start_rank done")


async def test_engines_that_take_turns_import_meanwhile_and_load_once_the_trainer_has_made_room():
    calls = []
    await start(TAKING_TURNS, calls)
    assert calls.index("import_engine") < calls.index("import_rank done")
    assert calls.index("start_engine") > calls.index("offload done")


@pytest.mark.parametrize(("failing", "worker"), [("start_rank", "policy rank 0"), ("import_engine", "engine 0")])
async def test_a_failure_on_either_side_ends_the_start(failing, worker):
    calls = []
    with pytest.raises(ComponentError, match=worker):
        await start(TAKING_TURNS, calls, failing)
    assert "start_engine" not in calls
    assert len(asyncio.all_tasks()) == 1


MISUSE = """
from nemo_rl.workers.handles import EngineHandle, RankHandle

async def misuse(rank: RankHandle, engine: EngineHandle) -> None:
    norm: float = (await rank.update([], lr=0.1)).grad_norm
    await rank.update([], lr="fast")
    await rank.sleep()
    text: str = await engine.generate()
"""


@pytest.mark.slow
def test_mypy_checks_the_name_the_arguments_and_the_result_of_a_call_to_a_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "misuse.py").write_text(MISUSE)
    report, _, _ = mypy.run([str(tmp_path / "misuse.py")])
    errors = [(line.split(":")[1], line.split()[-1]) for line in report.splitlines() if ": error:" in line]
    assert set(errors) == {("6", "[arg-type]"), ("7", "[attr-defined]"), ("8", "[call-arg]"), ("8", "[assignment]")}
