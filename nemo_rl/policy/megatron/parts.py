"""The small modules that our layers are made of. Their weights are left unset."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor, nn
from torch.nn.functional import silu


class Norm(nn.RMSNorm):
    """Megatron's wrapper of this class refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        sum_over_sequence_pieces(self.weight)


class BranchNorm(Norm):
    """The norm with which a block branches off the residual stream."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.hidden_size, config.layernorm_epsilon)
        self._config = config

    def forward(self, stream: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Add the last block's `change` to the stream. Return the stream, and the stream normalised."""
        if self._config.has_kernels:
            from nemo_rl.kernels.branch_norm import branch_norm

            return branch_norm(stream, change, self.weight, self._config.layernorm_epsilon)
        total = stream if change is None else stream + change
        return total, super().forward(total)


class WholeLinear(nn.Linear):
    """A narrow projection that each tensor-parallel rank holds whole."""

    def __init__(self, config: Any, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)
        for parameter in self.parameters():
            sum_over_sequence_pieces(parameter)


class _SwigluNetwork(MLP):
    """The gradient of Megatron's activation takes nearly twice as long as its memory traffic."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        from nemo_rl.kernels.swiglu import swiglu

        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


def column_linear(config: Any, inputs: int, outputs: int, bias: bool) -> Any:
    return ColumnParallelLinear(inputs, outputs, config=config, init_method=config.init_method, bias=bias)


def row_linear(config: Any, inputs: int, outputs: int, bias: bool) -> Any:
    settings = {"bias": bias, "input_is_parallel": True, "skip_bias_add": False}
    return RowParallelLinear(inputs, outputs, config=config, init_method=config.init_method, **settings)


def dense_network(config: Any) -> Any:
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    is_swiglu = config.gated_linear_unit and config.activation_func is silu and not config.add_bias_linear
    kind = _SwigluNetwork if is_swiglu and config.has_kernels else MLP
    return kind(config, linears, ffn_hidden_size=config.ffn_hidden_size)


def with_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    """Megatron's modules return their last bias beside their output."""
    return output if bias is None else output + bias


def split_parameter(shape: tuple[int, ...], dtype: torch.dtype, dim: int = 0) -> Any:
    """Return this rank's part of a parameter that the tensor-parallel ranks split along `dim`."""
    parameter: Any = nn.Parameter(torch.empty(shape, dtype=dtype))
    parameter.tensor_model_parallel = True
    parameter.partition_dim = dim
    return parameter


def sum_over_sequence_pieces(parameter: Any) -> None:
    """Have Megatron sum its gradient over the tensor-parallel ranks, if they see different tokens."""
    parameter.sequence_parallel = True
