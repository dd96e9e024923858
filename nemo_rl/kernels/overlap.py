"""Lets a kernel start while the one before it still runs. In a small batch, starting takes as long as the work.

Such a kernel must `wait` before it reads what an earlier one of them wrote, and before it writes or ends.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_ON_GPU = tl.constexpr(not triton.knobs.runtime.interpret)  # Triton's interpreter runs no assembly.
OVERLAPPED = {"launch_pdl": True}  # the options of such a kernel's launch


@cache
def processors(device: torch.device) -> int:
    """Count a GPU's multiprocessors. For the interpreter, any number will do."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


@triton.jit
def let_next_start() -> None:
    if _ON_GPU:
        gdc_launch_dependents()


@triton.jit
def wait() -> None:
    """Wait until all earlier kernels have ended."""
    if _ON_GPU:
        gdc_wait()
