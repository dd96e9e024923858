import torch

from nemo_rl.policy.pinned import host_tensor
from tests.contract.test_saving_memory import *  # noqa: F403


def test_host_tensors_are_pinned_and_can_be_made_again():
    for _ in range(3):
        tensor = host_tensor([3, 1001], torch.float32, pin=True)
        assert tensor.is_pinned() and not tensor.any()
        assert tensor.copy_(torch.ones(3, 1001, device="cuda")).all()
