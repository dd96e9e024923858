import pytest
import torch

from nemo_rl.kernels import HOPPER
from tests.rig.kernels import NAMES, run_kernel_tests


@pytest.mark.parametrize("name", NAMES)
def test_kernels_agree_with_their_oracles(name):
    if torch.cuda.get_device_capability()[0] != HOPPER and name != "draw":
        pytest.skip("they run only on Hopper")
    run_kernel_tests(name, "cuda")
