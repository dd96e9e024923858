"""These need a process of their own, which `tests/rig/kernels.py` starts: on a GPU, or in Triton's interpreter."""

import os

import pytest
import torch

collect_ignore_glob = [] if os.environ.get("TEST_KERNELS_ON") else ["test_*.py"]


class Kernels:
    """Where the kernels run, and how closely they must agree with float32."""

    device = os.environ.get("TEST_KERNELS_ON")
    on_gpu = device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32  # The interpreter cannot compute in bfloat16.

    def random(self, *shape, scale=1.0):
        return (scale * torch.randn(*shape)).to(self.device, self.dtype)

    def assert_close(self, got, wanted, roundings=1):
        error = (got.float() - wanted).norm(dim=-1).max() / wanted.norm(dim=-1).max()
        assert error < roundings * (0.01 if self.on_gpu else 1e-5)


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return Kernels()
