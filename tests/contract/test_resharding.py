"""Each rank saves, loads and sends its own part, and the parts fit whatever the layout."""

import os
import re
import subprocess
import sys

import pytest

from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.shipped import ROOT
from tests.rig.launch import RIG
from tests.rig.local_ranks import layout
from tests.rig.resharding import check_relay, check_sync
from tests.rig.targets import Target

LORA = {"policy.lora_cfg.enabled": True}
OFFLOAD = {"policy.optimizer_cpu_offload": True}
RELAYS = {
    "tied": (
        "qwen2",
        [("torch", layout(3)), ("megatron", layout(8, tp=2, pp=2)), ("torch", layout(2) | OFFLOAD)],
        {},
    ),
    "hybrid": (
        "nemotron_h",
        [("megatron", layout(4, tp=2, ep=2, etp=2)), ("torch", layout(3)), ("megatron", layout(3) | OFFLOAD)],
        {},
    ),
    "experts": ("mixtral", [("torch", layout(3)), ("megatron", layout(4, cp=2, pp=2, ep=2))], {}),
    "lora": ("phi3", [("torch", layout(3)), ("megatron", layout(4, tp=2))], LORA),
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", RELAYS)
async def test_a_checkpoint_passes_through_other_layouts_unchanged(name, tmp_path):
    case, legs, common = RELAYS[name]
    await check_relay(Target("torch", "torch", "cpu", "float32"), case, legs, tmp_path, common)


@pytest.mark.slow
async def test_an_engine_loads_one_bucket_while_the_ranks_gather_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    target = Target("megatron", "torch", "cpu", "bfloat16")
    changes = {"num_experts_per_tok": 4, "initializer_range": 0.05}  # In bfloat16 a token may tip to another expert.
    await check_sync(target, TorchEngine.start, "qwen3_moe", layout(2, tp=2, ep=2), tmp_path, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--backend megatron --tensor-ranks 2"], ids=["torch", "megatron"])
def test_no_rank_takes_more_host_memory_than_its_own_shard(tiny_model, tmp_path, options):
    """The model has 270 MiB in float32, so the tool's own allowance would let a rank hold it whole."""
    command = [sys.executable, ROOT / "tools/benchmark/sharded_state.py", tiny_model, "--shape", "small"]
    paths = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, RIG / "cpu_site")))}
    output = subprocess.check_output(
        [*command, "--folder", tmp_path, *options.split()], env=os.environ | paths, text=True
    )
    found = re.findall(r"(.*): .* rise_mib=(-?\d+) own_shard_mib=(\d+)", output)
    assert {what.split(",")[0] for what, *_ in found} == {"load", "sync", "first save", "second save", "resume"}
    assert all(int(rise) < int(own_shard) + 100 for _, rise, own_shard in found), output
