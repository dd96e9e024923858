"""vLLM's real front end and core, started in a Ray actor as a run starts them. Only the GPU's worker is simulated."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import psutil
import pytest

from nemo_rl.errors import ComponentError
from nemo_rl.models.files import ModelFiles
from nemo_rl.placement.places import Place
from nemo_rl.shipped import ROOT
from nemo_rl.types import EngineSpec, GenerationRequest
from nemo_rl.workers.cluster import reserve_cluster
from nemo_rl.workers.handles import EngineHandle
from tests.rig.configs import make_children, make_config
from tests.unit.test_vllm_bursts import CONTEXT, STOPS, model, wanted  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]


class Replica:
    def __init__(self, handle, spec, mark):
        self.handle = handle
        self.spec = spec
        self._mark = mark

    def spawned(self):
        """The ids of the living processes that `multiprocessing` has started for this replica."""
        return {
            each.pid
            for each in psutil.process_iter(["environ", "cmdline"])
            if (each.info["environ"] or {}).get("VLLM_CACHE_ROOT") == self._mark
            and any("spawn_main" in word or "EngineCore" in word for word in each.info["cmdline"])
        }

    async def settles_at(self, count):
        deadline = time.monotonic() + 60
        while len(self.spawned()) != count and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return len(self.spawned()) == count

    async def samples_rightly(self):
        replies = await asyncio.gather(*(self.handle.generate(GenerationRequest([7], 40, seed)) for seed in range(8)))
        return [(each.token_ids, each.logprobs) for each in replies] == [wanted([7], 40, seed)[:2] for seed in range(8)]


@pytest.fixture
async def imported(request, model, tmp_path, monkeypatch):  # noqa: F811
    """A replica with an empty cache that has imported vLLM, with the variables that the test gives as a parameter."""
    plugin = tmp_path / "no_gpu-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: no_gpu\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nno_gpu = no_gpu:name\n")
    (tmp_path / "no_gpu.py").write_text("def name():\n    return 'tests.rig.vllm_platform.Platform'\n")
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), "SPT_NOENV": "1", **getattr(request, "param", {})}
    variables["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    for name, value in {**variables, "PYTHONPATH": f"{ROOT}:{tmp_path}"}.items():
        monkeypatch.setenv(name, value)
    generation = {"backend": "vllm", "num_replicas": 2, "vllm_cfg": {"enforce_eager": True}}  # on Ray, no bursts
    config = make_config(
        {"policy.model_name": model, "policy.max_total_sequence_length": CONTEXT, "policy.generation": generation},
        {"logger.log_dir": str(tmp_path), "cluster.pass_env": list(variables)},
    )
    info = replace(ModelFiles(config.policy).info, stop_token_ids=tuple(STOPS))
    async with AsyncExitStack() as cleanup:
        cluster = await reserve_cluster(config.cluster, config.policy, make_children(config), cleanup)
        handle = cluster.spawn(EngineHandle, "engine 0", Place(0), 1)
        replica = Replica(handle, EngineSpec(config, info, "cuda", "bfloat16", 8, 2**16, 0.1), str(tmp_path))
        await handle.import_engine("vllm")
        yield replica
    assert await replica.settles_at(0)


async def test_the_process_that_imported_meanwhile_inspects_the_model_and_becomes_the_core(imported, tmp_path):
    [early] = imported.spawned()
    await imported.handle.start_engine(imported.spec)
    assert imported.spawned() == {early}
    assert len(list((tmp_path / "modelinfos").glob("*.json"))) == 1
    assert await imported.samples_rightly()
    psutil.Process(early).kill()
    with pytest.raises(ComponentError, match="its process died"):
        await asyncio.wait_for(imported.handle.watch(), 60)


@pytest.mark.parametrize("imported", [{"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}], indirect=True)
async def test_a_core_that_needs_a_late_start_gets_one(imported):
    [early] = imported.spawned()
    await imported.handle.start_engine(imported.spec)
    assert await imported.settles_at(1) and early not in imported.spawned()
    assert await imported.samples_rightly()


@pytest.mark.parametrize("imported", [{"WORKER_FAILS": "1"}], indirect=True)
async def test_a_core_that_cannot_start_is_reported_with_its_log(imported, tmp_path):
    with pytest.raises(ComponentError, match=r"(?s)Engine core initialization failed.*engine_0\.log"):
        await imported.handle.start_engine(imported.spec)
    assert "no such GPU" in (tmp_path / "processes/engine_0.log").read_text()
