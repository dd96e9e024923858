"""Megatron's optimizer, and the float32 master weights and states inside it."""

import math
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig as MegatronOptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor

from nemo_rl.config.schema.policy import OptimizerConfig
from nemo_rl.policy.backend import MASTER
from nemo_rl.policy.host_optimizer import HostOptimizer
from nemo_rl.policy.offload import Offloader


class MegatronOptimizer:
    def __init__(self, model: Any, config: OptimizerConfig, on_host: bool) -> None:
        """`model` is wrapped in Megatron's `DistributedDataParallel`, whose config says whether to shard the states."""
        self.is_sharded: bool = model.ddp_config.use_distributed_optimizer
        kwargs = config.kwargs
        settings = MegatronOptimizerConfig(
            optimizer="adam" if config.is_adam else "sgd",
            lr=kwargs.lr,
            weight_decay=kwargs.weight_decay,
            adam_beta1=kwargs.betas[0],
            adam_beta2=kwargs.betas[1],
            adam_eps=kwargs.eps,
            sgd_momentum=kwargs.momentum,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=self.is_sharded,
        )
        gradients = Offloader()
        if on_host:  # Megatron makes the master weights on the GPU, which has room for them or the gradients.
            gradients.discard(buffer.grad_data for buffer in (*model.buffers, *model.expert_parallel_buffers))
        self._optimizer = get_megatron_optimizer(settings, [model])
        for group in self._optimizer.param_groups:
            group["weight_decay"] = kwargs.weight_decay  # on every parameter, as in the torch back end
            if config.is_adam:
                group["fused"] = next(model.parameters()).is_cuda
        if on_host:
            self._move_to_host(model, config, gradients)

    def _move_to_host(self, model: Any, config: OptimizerConfig, gradients: Offloader) -> None:
        """Leave Megatron its master weights only as views of the gradients.

        A step writes each new value over the gradient that it has used up, and Megatron takes it from there.
        """
        for each in self._optimizer.chained_optimizers:
            if each.optimizer:
                each.optimizer = HostOptimizer(each.optimizer, config)
        rounded = [each for each in model.parameters() if getattr(each, "main_param", None) is not None]
        for parameter in rounded:
            master = parameter.main_param
            self._owner(parameter).optimizer.keep_master(master)
            master.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        gradients.restore()
        for parameter in rounded:
            master = parameter.main_param
            _, start = self.held(parameter, MASTER)
            master.data = parameter.main_grad.view(-1)[start : start + master.numel()].view(master.shape)

    def torch_optimizers(self) -> list[torch.optim.Optimizer]:
        """Megatron has a stub, with none inside, for a kind of parameter of which this rank trains nothing."""
        return [each.optimizer for each in self._optimizer.chained_optimizers if each.optimizer]

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    @torch.no_grad()
    def step(self, lr: float, max_norm: float | None) -> float:
        """Clip and apply the gradient, and return its norm. Megatron's own `step` would apply an infinite one."""
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        if max_norm and norm > max_norm:
            grads = [parameter.grad for parameter in self._optimizer.get_parameters() if parameter.grad is not None]
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step_with_ready_grads()
        return norm

    def held(self, parameter: Tensor, state: str) -> tuple[Tensor, int]:
        """Return the flat piece that this rank holds of a trained parameter's state, and where it starts.

        The piece is in host memory if the optimizer is offloaded.
        """
        owner = self._owner(parameter)
        if not self.is_sharded:
            master = getattr(parameter, "main_param", parameter)
            start = 0
        elif parameter in owner.model_param_group_index_map:
            group, index = owner.model_param_group_index_map[parameter]
            master = owner.optimizer.param_groups[group]["params"][index]
            start = owner._get_model_param_range_map(parameter)["param"].start
        else:
            return torch.zeros(0, device=parameter.device), 0
        states = owner.optimizer.state.get(master, {})
        held = states.get(MASTER, master) if state == MASTER else states[state]
        return held.detach().view(-1), start

    def _owner(self, parameter: Tensor) -> Any:
        """Return the optimizer that has a parameter. Experts that are split among ranks have one of their own."""
        return self._optimizer.chained_optimizers[0 if getattr(parameter, "allreduce", True) else -1]
