"""The Megatron back end: its schedules, gradient buffers and optimizer around our attention, head and loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nemo_rl.algorithm.loss import policy_loss
from nemo_rl.errors import InputError
from nemo_rl.models.families import family_of
from nemo_rl.models.hf_config import read_config
from nemo_rl.models.layers import Experts
from nemo_rl.models.loading import require_tied_head, stored_names, stored_weights
from nemo_rl.models.names import empty_model
from nemo_rl.policy.attention import Layout
from nemo_rl.policy.backend import MASTER, Sums, join_ranks
from nemo_rl.policy.head import Head
from nemo_rl.policy.lora import AdapterReference
from nemo_rl.policy.megatron.accumulation import accumulating_product
from nemo_rl.policy.megatron.arrangements import Arranger
from nemo_rl.policy.megatron.conversion import parts_of
from nemo_rl.policy.megatron.experts import Router
from nemo_rl.policy.megatron.inputs import LayerInputs
from nemo_rl.policy.megatron.lora import Adapters
from nemo_rl.policy.megatron.model import build_model, start_model_parallelism
from nemo_rl.policy.megatron.optimizer import MegatronOptimizer
from nemo_rl.policy.megatron.routing import BatchRouting, UpdateRouting
from nemo_rl.policy.megatron.splits import context_piece, joined_targets, padded, to_tensor_ranks
from nemo_rl.policy.megatron.state import MegatronState
from nemo_rl.policy.saving import open_weights
from nemo_rl.types import Floats, MicroBatch, PolicySpec
from nemo_rl.upload import upload

type _Finish = Callable[[Tensor, MicroBatch], tuple[Tensor, Any]]  # from a batch's logprobs to its loss and report


class MegatronBackend:
    def __init__(self, spec: PolicySpec, store: dist.Store | None, resumes: bool) -> None:
        _require_gpu()
        policy = spec.config.policy
        # Megatron compiles its small fused operations by itself.
        torch.compiler.set_stance("default" if spec.compiled else "force_eager")
        join_ranks(spec, store)
        start_model_parallelism(policy.megatron_cfg, spec.config.cluster.worker_timeout_s)
        self._spec = spec
        self._device = torch.device(spec.device)
        self._head = Head(spec, spec.kept_targets)

        hf_config = read_config(spec.model.path, policy)
        describe = family_of(spec.model.family).megatron
        assert describe
        architecture = describe(hf_config)
        self._expert_layers = sum(isinstance(layer.feed_forward, Experts) for layer in architecture.layers)
        # The frequencies are transformers' own, so every kind of scaling comes out the same.
        rotary = getattr(empty_model(hf_config, False).model, "rotary_emb", None)
        self._rotary = rotary and type(rotary)(hf_config).to(self._device)

        model = build_model(hf_config, architecture, spec)
        arranger = Arranger(architecture.modules, spec.model.weight_shapes, model.config.num_query_groups)
        weights = parts_of(model, arranger)
        self._routers = [module for module in model.modules() if isinstance(module, Router)]
        self._routing: UpdateRouting | None = None  # of the last backward pass
        self._adapters = Adapters(model, arranger, spec) if policy.lora_cfg.enabled else None
        self._model = _with_gradient_buffers(model, policy.optimizer.is_adam, spec.model.has_experts)
        self._optimizer = MegatronOptimizer(self._model, policy.optimizer, bool(policy.optimizer_cpu_offload))
        self.state = MegatronState(weights, self._adapters, self._optimizer, spec.model.weight_shapes)
        names = stored_names(spec.model, policy)
        if spec.rank == 0:
            require_tied_head(spec.model, names)
        pretrained = cache(partial(stored_weights, spec.model, policy, names))
        if self._adapters or not resumes:
            self.state.restore(MASTER, pretrained())

        self.adapter_reference: AdapterReference | None = None
        if spec.has_reference and self._adapters:
            self.adapter_reference = AdapterReference([*model.buffers(), *model.parameters()], self._adapters.off)
        self._reference: Any = None
        if spec.has_reference and not self._adapters:
            self._reference = build_model(hf_config, architecture, spec).requires_grad_(False)
            source = open_weights(spec.origin) if spec.origin else pretrained()
            for part in parts_of(self._reference, arranger):
                part.load(source)

    @torch.no_grad()
    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats] | None:
        model = self._reference if reference and self._reference else self._model
        with ExitStack() as stack:
            if reference and self.adapter_reference:
                stack.enter_context(self.adapter_reference.in_place())
            results = self._run(model, batches, lambda logprobs, _: (logprobs.sum(), logprobs), replay=not reference)
        return [logprobs.cpu().numpy() for logprobs in results] or None

    def backward(self, batches: Sequence[MicroBatch], keep: float, is_last: bool) -> list[Sums]:
        if not keep:
            self._model.zero_grad_buffer()
            self._optimizer.zero_grad()
        elif keep != 1:
            self._model.scale_gradients(keep)
        # It adds up the ranks' gradients in place, which may happen only once.
        self._model.config.finalize_model_grads_func = finalize_model_grads if is_last else None
        loss = partial(policy_loss, config=self._spec.config.loss_fn)
        if not self._expert_layers:
            return self._run(self._model, batches, loss, train=True)
        self._routing = UpdateRouting(self._spec.config.policy.megatron_cfg, batches, self._device)
        reports = self._run(self._model, batches, loss, train=True)
        routing_report = self._routing.report(self._expert_layers)
        return [*reports, routing_report] if self._spec.rank == 0 else reports

    def step(self, lr: float) -> float:
        policy = self._spec.config.policy
        norm = self._optimizer.step(lr, policy.max_grad_norm)
        if self._routing and policy.megatron_cfg.moe_router_bias_update_rate and math.isfinite(norm):
            for router in self._routers:
                if router.e_score_correction_bias is not None:
                    router.e_score_correction_bias.add_(self._routing.bias_change(router.layer))
        self._routing = None
        return norm

    def save_adapter_config(self, folder: Path) -> None:
        assert self._adapters
        self._adapters.save_config(folder)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._optimizer.torch_optimizers()

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        self._optimizer.zero_grad()
        models = [self._model, self._reference] if self._reference else [self._model]
        buffers = [*self._model.buffers, *self._model.expert_parallel_buffers]
        return [each for model in models for each in model.parameters()], [buffer.grad_data for buffer in buffers]

    def _run(
        self, model: Any, batches: Sequence[MicroBatch], finish: _Finish, train: bool = False, replay: bool = True
    ) -> list[Any]:
        """Put the batches through Megatron's schedule, and return their reports on one rank of each replica."""

        def forward(iterator: Iterator[MicroBatch], module: Any) -> tuple[Tensor, Any]:
            batch = padded(next(iterator))
            layout = Layout.of(batch, self._device, self._model.config.has_kernels)
            piece = context_piece(len(batch.token_ids))
            routing = BatchRouting(batch, self._device, replay, self._routing if train else None)

            def loss(logprobs: Tensor) -> tuple[Tensor, Tensor, Any]:
                value, report = finish(logprobs, batch)
                # Megatron divides the gradient by this count, if it is not 0. The loss has its denominator already.
                return value, torch.zeros((), dtype=torch.int, device=self._device), report

            output = module(
                layout.token_ids[None, piece],
                layout.positions[None, piece],
                attention_mask=None,
                packed_seq_params=LayerInputs(layout, self._rotation(layout.positions[piece]), routing),
                output_processor=partial(self._score, batch, layout),
            )
            return output, loss

        reports = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[model],
            num_microbatches=len(batches),
            seq_length=len(batches[0].token_ids),
            micro_batch_size=1,
            forward_only=not train,
        )
        return reports if parallel_state.get_tensor_and_context_parallel_group().rank() == 0 else []

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self._rotary:
            return None
        angles = positions[:, None, None].float() * self._rotary.inv_freq
        return angles.cos() * self._rotary.attention_scaling, angles.sin() * self._rotary.attention_scaling

    def _score(
        self, batch: MicroBatch, layout: Layout, hidden_states: Tensor, output_layer: Any, output_weight: Any, **_: Any
    ) -> Tensor:
        """Turn the last hidden states into the targets' logprobs. Megatron calls this in place of its own head."""
        weight = output_layer.weight if output_weight is None else output_weight
        piece = context_piece(len(batch.token_ids))
        own = np.flatnonzero((piece.start <= batch.sources) & (batch.sources < piece.stop))
        places = upload(own, self._device)
        hidden = to_tensor_ranks(hidden_states, self._model.config.sequence_parallel).squeeze(1)

        def project(states: Tensor) -> Tensor:
            return tensor_parallel.gather_from_tensor_model_parallel_region(accumulating_product(states, weight))

        sources = layout.sources[places] - piece.start
        masks = layout.masks and layout.masks[places]
        logprobs = self._head(hidden.index_select(0, sources), layout.targets[places], masks, project)
        return joined_targets(logprobs, places, len(batch.targets))


def _require_gpu() -> None:
    try:
        torch.cuda.current_device()
    except (RuntimeError, AssertionError):
        raise InputError("policy.backend: megatron needs an NVIDIA GPU; use torch") from None


def _with_gradient_buffers(model: Any, is_adam: bool, has_experts: bool) -> Any:
    replicas = max(
        parallel_state.get_data_parallel_world_size(with_context_parallel=True),
        parallel_state.get_expert_data_parallel_world_size() if has_experts else 1,
    )
    sharded = is_adam and replicas > 1  # Megatron shards only Adam's states.
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded)
    return DistributedDataParallel(model.config, config, model)
