"""The CPU's side of the contracts. `tests/gpu/conftest.py` gives the same fixtures for a GPU."""

import pytest

from tests.rig import megatron_cpu
from tests.rig.targets import Target


@pytest.fixture(params=["torch", "megatron"])
def target(request, monkeypatch):
    if request.param == "megatron":
        megatron_cpu.install(monkeypatch.setattr)
    return Target(request.param, "torch", "cpu", "float32")


@pytest.fixture(
    scope="module",
    params=[
        {"policy.generation.temperature": 0.5},
        {"policy.generation.temperature": 1.5, "policy.generation.top_k": 3, "recompute": True},
        {"policy.generation.top_p": 0.7, "policy.generation.num_replicas": 2},
    ],
    ids=["cool", "top-k", "top-p on two replicas under Ray"],
)
def pairing(request):
    return Target("torch", "torch", "cpu", "float32"), request.param
