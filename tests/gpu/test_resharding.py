"""Saving, resuming and gathering on CUDA: on one rank, and under other layouts over NCCL."""

import uuid

import pytest

from tests.rig.local_ranks import layout
from tests.rig.resharding import check_relay, check_sync
from tests.rig.targets import Target

OFFLOAD = {"policy.optimizer_cpu_offload": True}
RELAYS = {
    "fsdp-to-tensor": ("bfloat16", "qwen2", [("torch", layout(2)), ("megatron", layout(4, tp=2) | OFFLOAD)]),
    "experts-to-one": ("float32", "nemotron_h", [("megatron", layout(4, pp=2, ep=2)), ("torch", layout(1))]),
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", RELAYS)
async def test_a_checkpoint_passes_through_other_layouts_unchanged(name, tmp_path):
    precision, case, legs = RELAYS[name]
    await check_relay(Target("torch", "torch", "cuda", precision), case, legs, tmp_path)


@pytest.mark.timeout(400)
async def test_vllm_loads_one_bucket_while_the_ranks_gather_the_next(tmp_path, monkeypatch):
    from nemo_rl.engines.vllm_engine import VllmEngine

    variables = {
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "NCCL_HOSTID": uuid.uuid4().hex,
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engines = []

    async def start_engine(spec):
        engines.append(await VllmEngine.start(spec))
        return engines[0]

    target = Target("megatron", "vllm", "cuda", "bfloat16")
    settings = layout(2, tp=2, ep=2) | {"policy.generation.vllm_cfg.enforce_eager": True}
    changes = {"num_experts_per_tok": 4, "initializer_range": 0.05, "head_dim": 32, "hidden_size": 128}
    try:
        await check_sync(target, start_engine, "qwen3_moe", settings, tmp_path, **changes)
    finally:
        for engine in engines:
            engine._watchdog.cancel()  # It would end this process with vLLM's core.
            engine._llm.shutdown()
