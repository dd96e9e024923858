"""The torch back end: a transformers model with float32 weights, under autocast, and FSDP2 on several ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from nemo_rl.algorithm.loss import policy_loss
from nemo_rl.checkpoint.shards import Shards
from nemo_rl.errors import InputError
from nemo_rl.models.families import family_of
from nemo_rl.models.loading import load_model, stored_names
from nemo_rl.models.names import StoredNames, tensors_of
from nemo_rl.policy.attention import Layout
from nemo_rl.policy.backend import ADAPTER, MASTER, NamedTensors, Sums, join_ranks
from nemo_rl.policy.host_optimizer import HostOptimizer
from nemo_rl.policy.lora import PretrainedBuffers, require_same_adapter
from nemo_rl.policy.torch.lora import Adapter
from nemo_rl.policy.torch.scorer import PACKED_ATTENTION, Scorer, build_scorer
from nemo_rl.types import Floats, MicroBatch, PolicySpec


class TorchBackend:
    def __init__(self, spec: PolicySpec, store: dist.Store | None) -> None:
        if spec.world_size > 1:
            join_ranks(spec, store)
        policy = spec.config.policy
        self._spec = spec
        self._device = torch.device(spec.device)
        self._names = stored_names(spec.model, policy)

        model = _load(spec, self._names)
        self._adapter: Adapter | None = None
        if policy.lora_cfg.enabled:
            self._adapter = Adapter(model, policy, family_of(spec.model.family), spec.config.grpo.seed)
        self._scorer = build_scorer(model, spec)
        self._reference: Scorer | None = None  # With an adapter, the reference is the model with the adapter off.
        if spec.has_reference and not self._adapter:
            self._reference = build_scorer(_load(spec, self._names).requires_grad_(False), spec)

        tensors = {name.replace(".base_layer", ""): each for name, each in tensors_of(model).items()}
        self._weights = {name: tensors[name] for name in self._names.own}
        self._pretrained = PretrainedBuffers(self._weights.values())
        candidates = self._adapter.parameters() if self._adapter else self._weights
        self._trained = {name: each for name, each in candidates.items() if each.requires_grad}
        self._optimizer = _build_optimizer(self._trained.values(), spec)
        if policy.optimizer_cpu_offload:
            self._optimizer = HostOptimizer(self._optimizer, policy.optimizer)

    @torch.no_grad()
    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats]:
        scorer = self._reference if reference and self._reference else self._scorer
        with ExitStack() as stack:
            if reference and self._adapter:
                stack.enter_context(self._adapter.off())
                stack.enter_context(self._pretrained.in_place())
            return [scorer(Layout.of(batch, self._device)).cpu().numpy() for batch in batches]

    def backward(self, batches: Sequence[MicroBatch], keep: float, is_last: bool) -> list[Sums]:
        if not keep:
            self._optimizer.zero_grad()
        elif keep != 1:
            for parameter in self._trained.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(keep)
        reports = []
        for batch in batches:
            logprobs = self._scorer(Layout.of(batch, self._device))
            loss, sums = policy_loss(logprobs, batch, self._spec.config.loss_fn)
            (loss * self._spec.world_size).backward()  # FSDP averages over the ranks.
            reports.append(sums)
        return reports

    def step(self, lr: float) -> float:
        limit = self._spec.config.policy.max_grad_norm or math.inf
        norm = float(_whole(nn.utils.clip_grad_norm_(self._trained.values(), limit)))
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def engine_weights(self) -> NamedTensors:
        return ((name, tensor) for name, tensor in self._stored_weights() if tensor.is_floating_point())

    def export(self, state: str) -> NamedTensors:
        if state == MASTER:
            yield from self._stored_weights()
            pretrained = Shards(Path(self._spec.model.path, "model"))
            yield from ((name, pretrained[name]) for name in pretrained if self._names.is_in_a_tower(name))
            return
        tensors = ((name, _whole(each)) for name, each in self._held(state).items())
        yield from tensors if self._adapter else self._names.to_stored(tensors)

    @torch.no_grad()
    def restore(self, state: str, tensors: Mapping[str, Tensor]) -> None:
        left = self._held(state)
        if state == ADAPTER:
            require_same_adapter(list(tensors), left)
        for name, saved in tensors.items() if self._adapter else self._names.from_stored(tensors):
            if name in left:
                _copy_whole(saved, into=left.pop(name))
        if left:
            raise InputError(f"checkpointing.checkpoint_dir: the checkpoint's {state} lacks {next(iter(left))}")

    @torch.no_grad()
    def restore_buffers(self, tensors: Mapping[str, Tensor]) -> None:
        for stored in tensors:
            held = self._weights.get(self._names.own_name(stored))
            if held is not None and not isinstance(held, nn.Parameter):
                held.copy_(tensors[stored])

    def save_adapter_config(self, folder: Path) -> None:
        assert self._adapter
        self._adapter.save_config(folder)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        self._optimizer.zero_grad()  # which frees the gradients
        scorers = [self._scorer, self._reference] if self._reference else [self._scorer]
        return [parameter for scorer in scorers for parameter in scorer.parameters()], []

    def _stored_weights(self) -> NamedTensors:
        tensors = ((name, _whole(weight)) for name, weight in self._weights.items())
        if adapter := self._adapter:
            tensors = ((name, adapter.merge(name, weight, _whole)) for name, weight in tensors)
        return self._names.to_stored(tensors)

    def _held(self, state: str) -> dict[str, Tensor]:
        """Return this rank's part of a state, under the model's names or the adapter's."""
        if state == MASTER:
            return dict(self._weights)
        if state == ADAPTER:
            return dict(self._trained)
        states = self._optimizer.state  # A parameter that has had no gradient yet has none.
        return {name: states[p][state] if states[p] else torch.zeros_like(p) for name, p in self._trained.items()}


def _load(spec: PolicySpec, names: StoredNames) -> Any:
    policy = spec.config.policy
    dtype = getattr(torch, spec.precision) if policy.lora_cfg.enabled else torch.float32  # A frozen base has no master.
    model = load_model(spec.model, policy, dtype, None if spec.model.plain_reason else PACKED_ATTENTION)
    if "lm_head.weight" in tensors_of(model).keys() - names.own.keys():
        raise InputError(
            "policy.model_name: its config ties the head to the embedding, but its files have a head of their own. "
            "Set policy.hf_config_overrides.tie_word_embeddings=false"
        )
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


def _whole(tensor: Tensor) -> Tensor:
    """Gather a tensor that FSDP has sharded."""
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor


def _copy_whole(whole: Tensor, into: Tensor) -> None:
    if isinstance(into, DTensor):
        whole = distribute_tensor(whole, into.device_mesh, into.placements, src_data_rank=None)
    into.copy_(whole)
