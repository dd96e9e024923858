"""Host memory that a GPU can copy to and from by itself."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor


class _Pages(mmap.mmap):
    """A mapping of its own, since no page can be pinned twice. It lives as long as any tensor that views it."""

    pinned_at = 0

    def __del__(self) -> None:
        if self.pinned_at:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


def host_tensor(shape: Sequence[int], dtype: torch.dtype, pin: bool) -> Tensor:
    """Return zeros in host memory. torch's own `pin_memory` would round their size up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if not (pin and size):
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
    tensor.zero_()  # All threads then fault the pages in, where the driver would use one.
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 0))
    pages.pinned_at = tensor.data_ptr()
    return tensor
