"""The torch back end: a transformers model with float32 weights, under autocast, and FSDP2 on several ranks."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.algorithm.loss import policy_loss
from nemo_rl.models.families import family_of
from nemo_rl.models.loading import require_tied_head, stored_names, stored_weights, unloaded_model
from nemo_rl.models.names import StoredNames
from nemo_rl.policy.attention import Layout
from nemo_rl.policy.backend import Sums, join_ranks
from nemo_rl.policy.host_optimizer import HostOptimizer
from nemo_rl.policy.kernels import has_kernels
from nemo_rl.policy.lora import AdapterReference
from nemo_rl.policy.saving import open_weights
from nemo_rl.policy.torch.lora import Adapter
from nemo_rl.policy.torch.scorer import PACKED_ATTENTION, Scorer, build_scorer
from nemo_rl.policy.torch.sharding import whole
from nemo_rl.policy.torch.state import TorchState, load_weights, weights_of
from nemo_rl.types import Floats, MicroBatch, PolicySpec


class TorchBackend:
    def __init__(self, spec: PolicySpec, store: dist.Store | None, resumes: bool) -> None:
        if spec.world_size > 1:
            join_ranks(spec, store)
        policy = spec.config.policy
        self._spec = spec
        self._device = torch.device(spec.device)
        names = stored_names(spec.model, policy)
        if spec.rank == 0:
            require_tied_head(spec.model, names)
        pretrained = cache(partial(stored_weights, spec.model, policy, names))

        model = _build_model(spec, names)
        self._adapter = Adapter(model, policy, family_of(spec.model.family)) if policy.lora_cfg.enabled else None
        self._scorer = build_scorer(model, spec)
        weights = weights_of(model, names)
        if self._adapter or not resumes:
            load_weights(weights, names, pretrained())
        if self._adapter:
            self._adapter.draw_start(policy.lora_cfg, spec.config.grpo.seed)

        self.adapter_reference: AdapterReference | None = None
        if spec.has_reference and self._adapter:
            tensors = weights | self._adapter.parameters()
            self.adapter_reference = AdapterReference(tensors.values(), self._adapter.off)
        self._reference: Scorer | None = None
        if spec.has_reference and not self._adapter:
            self._reference = build_scorer(_build_model(spec, names).requires_grad_(False), spec)
            source = open_weights(spec.origin) if spec.origin else pretrained()
            load_weights(weights_of(self._reference.model, names), names, source)

        candidates = self._adapter.parameters() if self._adapter else weights
        self._trained = {name: each for name, each in candidates.items() if each.requires_grad}
        self._optimizer = _build_optimizer(self._trained.values(), spec)
        if policy.optimizer_cpu_offload:
            self._optimizer = HostOptimizer(self._optimizer, policy.optimizer)
        self.state = TorchState(model, names, self._adapter, self._optimizer, spec)

    @torch.no_grad()
    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats]:
        scorer = self._reference if reference and self._reference else self._scorer
        with ExitStack() as stack:
            if reference and self.adapter_reference:
                stack.enter_context(self.adapter_reference.in_place())
            return [scorer(self._layout(batch)).cpu().numpy() for batch in batches]

    def backward(self, batches: Sequence[MicroBatch], keep: float, is_last: bool) -> list[Sums]:
        if not keep:
            self._optimizer.zero_grad()
        elif keep != 1:
            for parameter in self._trained.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(keep)
        reports = []
        for batch in batches:
            logprobs = self._scorer(self._layout(batch))
            loss, sums = policy_loss(logprobs, batch, self._spec.config.loss_fn)
            (loss * self._spec.world_size).backward()  # FSDP averages over the ranks.
            reports.append(sums)
        return reports

    def step(self, lr: float) -> float:
        limit = self._spec.config.policy.max_grad_norm or math.inf
        norm = float(whole(nn.utils.clip_grad_norm_(self._trained.values(), limit)))
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def save_adapter_config(self, folder: Path) -> None:
        assert self._adapter
        self._adapter.save_config(folder)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        self._optimizer.zero_grad()  # which frees the gradients
        scorers = [self._scorer, self._reference] if self._reference else [self._scorer]
        return [parameter for scorer in scorers for parameter in scorer.parameters()], []

    def _layout(self, batch: MicroBatch) -> Layout:
        return Layout.of(batch, self._device, has_kernels(self._spec))


def _build_model(spec: PolicySpec, names: StoredNames) -> Any:
    policy = spec.config.policy
    dtype = getattr(torch, spec.precision) if policy.lora_cfg.enabled else torch.float32  # A frozen base has no master.
    model = unloaded_model(spec.model, policy, dtype, None if spec.model.plain_reason else PACKED_ATTENTION)
    for name, parameter in model.named_parameters():
        if name not in names.own:  # a vision or audio tower
            parameter.requires_grad_(False)
    return model


def _build_optimizer(parameters: Iterable[Tensor], spec: PolicySpec) -> torch.optim.Optimizer:
    config = spec.config.policy.optimizer
    kwargs = config.kwargs
    if not config.is_adam:
        return torch.optim.SGD(parameters, kwargs.lr, kwargs.momentum, weight_decay=kwargs.weight_decay)
    fused = spec.device == "cuda" or spec.world_size == 1
    return torch.optim.AdamW(parameters, kwargs.lr, kwargs.betas, kwargs.eps, kwargs.weight_decay, fused=fused)
