"""Puts a micro-batch's arrays on its device, while the device goes on with earlier work."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """From pageable memory, a copy would first wait for the GPU, which would then stand idle until Python caught up."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
