"""Optimizer offload: AdamW or SGD whose states live in host memory, and pass through the device a piece at a time.

The arithmetic is torch's own, on the device, so the update is the same as without offloading.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nemo_rl.config.schema.policy import OptimizerConfig
from nemo_rl.policy.backend import MASTER
from nemo_rl.policy.pinned import host_tensor

PIECE_ELEMENTS = 2**24
_STREAMS = 3  # While one piece comes in, another goes out.


class HostOptimizer(torch.optim.Optimizer):
    def __init__(self, like: torch.optim.Optimizer, config: OptimizerConfig) -> None:
        """Take the place of `like`, which has made no step yet, with the same parameters and settings."""
        super().__init__([{"params": []}], like.defaults)
        self.param_groups = like.param_groups  # torch would refuse Megatron's float32 shards, which are views.
        self._is_adam = config.is_adam
        self._streams: list[Any] = []
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = {name: _on_host(parameter) for name in config.state_names}
                if config.is_adam:
                    self.state[parameter]["step"] = torch.zeros((), device="cpu")

    def keep_master(self, parameter: Tensor) -> None:
        """Keep a parameter's value on the host too. A step then only writes to `parameter`, and never reads it."""
        self.state[parameter][MASTER] = _on_host(parameter).copy_(parameter)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        work = [(each, group) for group in self.param_groups for each in group["params"] if each.grad is not None]
        if not work:
            return
        device = torch.get_device_module(work[0][0].device)
        self._streams = self._streams or [device.Stream() for _ in range(_STREAMS)]
        streams = cycle(self._streams)
        device.synchronize()
        for parameter, group in work:
            for piece in _pieces(parameter):
                with device.stream(next(streams)):
                    self._update(parameter, piece, group)
            if self._is_adam:
                self.state[parameter]["step"] += 1
        device.synchronize()

    def _update(self, parameter: Tensor, piece: slice, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        state = self.state[parameter]
        own = _flat(parameter)[piece]
        gradient = _flat(parameter.grad)[piece]
        on_host = {name: _flat(each)[piece] for name, each in state.items() if name != "step"}
        here = {name: each.to(own.device, non_blocking=True, copy=True) for name, each in on_host.items()}
        weights = here.get(MASTER, own)
        if self._is_adam:
            steps = own.new_full((), float(state["step"]))
            _adamw(weights, gradient, here["exp_avg"], here["exp_avg_sq"], steps, group)
        else:
            _sgd(weights, gradient, here.get("momentum_buffer"), group)
        if MASTER in here:
            own.copy_(weights)
        for name, each in on_host.items():
            each.copy_(here[name], non_blocking=True)


def _adamw(weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor, group: Any) -> None:
    beta1, beta2 = group["betas"]
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    adamw([weights], [gradient], [mean], [square], [], [steps], fused=True, beta1=beta1, beta2=beta2, **settings)


def _sgd(weights: Tensor, gradient: Tensor, momentum: Tensor | None, group: Any) -> None:
    settings = {name: group[name] for name in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")}
    sgd([weights], [gradient], [momentum], **settings)


def _on_host(parameter: Tensor) -> Tensor:
    """Return zeros like a parameter, sharded as it is."""
    if isinstance(parameter, DTensor):  # `from_local` would move the shard to the device.
        return DTensor(_on_host(parameter.to_local()), parameter._spec, requires_grad=False)
    return host_tensor(parameter.shape, parameter.dtype, pin=parameter.is_cuda)


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).view(-1)


def _pieces(parameter: Tensor) -> Iterator[slice]:
    return (slice(start, start + PIECE_ELEMENTS) for start in range(0, len(_flat(parameter)), PIECE_ELEMENTS))
