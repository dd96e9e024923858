"""The contracts of `tests/contract/` once more, on CUDA and vLLM."""

import os

import pytest
import torch

from tests.rig.targets import Target

collect_ignore_glob = [] if torch.cuda.device_count() else ["test_*.py"]

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder, on a machine that is offline
TARGETS = {f"{b}-{p}": Target(b, "torch", "cuda", p) for b in ("torch", "megatron") for p in ("float32", "bfloat16")}
TARGETS["megatron-kernels"] = Target("megatron", "torch", "cuda", "bfloat16", compiled=True)


@pytest.fixture(params=TARGETS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture(
    scope="module",
    params=[
        ("megatron", "vllm", {"policy.generation.temperature": 0.5}),
        ("torch", "vllm", {"policy.generation.top_k": 40, "policy.generation.top_p": 0.9, "recompute": True}),
        ("megatron", "vllm", {"policy.generation.colocated.offload": True}),
        ("torch", "vllm", {"policy.lora_cfg.enabled": True, "policy.generation.vllm_cfg.enforce_eager": True}),
        ("torch", "torch", {"policy.generation.num_replicas": 2, "policy.generation.colocated.offload": True}),
    ],
    ids=[
        "megatron-vllm-cool",
        "torch-vllm-filtered",
        "megatron-vllm-offload",
        "lora-vllm-eager",
        "torch-torch-offload",
    ],
)
def pairing(request):
    policy, engine, settings = request.param
    return Target(policy, engine, "cuda", "bfloat16"), {"cluster.gpu_memory_gib": 10, **settings}
