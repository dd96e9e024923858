"""The Triton kernels, in its interpreter."""

import pytest

from tests.rig.kernels import NAMES, run_kernel_tests


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_kernels_agree_with_their_oracles(name):
    pytest.importorskip("vllm")
    run_kernel_tests(name, "cpu")
