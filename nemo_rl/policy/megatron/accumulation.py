"""Products that add a weight's gradient straight to Megatron's float32 buffer.

Otherwise it is written in the weight's precision, and then read again to be added.
"""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def stand_in_for_apex() -> None:
    """Give Megatron's linear layers the kernel that their `gradient_accumulation_fusion` takes from Apex."""
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
    layers._grad_accum_fusion_available = True


def accumulating_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, for a weight that none of Megatron's linear layers applies."""
    return _Product.apply(x, weight) if weight.requires_grad else x @ weight.T


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = weight.main_grad
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, weight = ctx.saved_tensors
        _add_weight_gradient(x, gradient, ctx.total)
        return gradient @ weight, None


def _add_weight_gradient(x: Tensor, gradient: Tensor, total: Tensor) -> None:
    if not len(x):
        return
    if x.is_cuda and x.dtype != total.dtype:  # Only CUDA has a product whose result is wider than its factors.
        torch.addmm(total, gradient.T, x, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(gradient.T.float(), x.float())
