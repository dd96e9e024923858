"""Chooses and compiles a trainer's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import HOPPER
from nemo_rl.types import PolicySpec


def has_kernels(spec: PolicySpec) -> bool:
    """Say whether a rank runs those of `nemo_rl.kernels`, which Triton compiles."""
    is_wanted = spec.compiled and spec.device == "cuda" and spec.precision == "bfloat16"
    return is_wanted and torch.cuda.get_device_capability()[0] == HOPPER


def for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile it with only its tensors' first dimension open. With all open, kernels cannot vectorize their loads."""
    compiled = torch.compile(function)

    def call(*tensors: Tensor, **settings: Any) -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors, **settings)

    return call
