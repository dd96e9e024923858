"""A transformers model as a function from a micro-batch to its targets' logprobs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AttentionInterface

from nemo_rl.models.families import family_of
from nemo_rl.models.layers import Mamba
from nemo_rl.policy.attention import Layout, attend
from nemo_rl.policy.head import Head
from nemo_rl.policy.mamba import ScanWeights, scan
from nemo_rl.policy.torch.recompute import marked_layers, recompute
from nemo_rl.policy.torch.sharding import allocate
from nemo_rl.types import PolicySpec

PACKED_ATTENTION = "nemo_rl_packed"


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    layout: Layout,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast the rotary embedding leaves queries and keys in float32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attend(query, key, value, layout, scaling, window=None)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def _packed_mamba(mixer: Any, shape: Mamba, compiled: bool, hidden: Tensor, *, layout: Layout, **_: Any) -> Tensor:
    """Stands in for the `forward` of transformers' Mamba-2 mixer, which knows nothing of spans."""
    gate, channels, dt = mixer.in_proj(hidden[0]).split([shape.width, sum(shape.convolved_sections), shape.heads], -1)
    weights = ScanWeights(mixer.conv1d.weight[:, 0], mixer.conv1d.bias, mixer.dt_bias, mixer.A_log, mixer.D)
    output = mixer.norm(scan(channels, dt, weights, shape, layout, compiled), gate)
    return mixer.out_proj(output.to(hidden.dtype))[None]


class Scorer(nn.Module):
    """The model and its head as one module, so that FSDP gathers the head with the rest."""

    def __init__(self, model: Any, spec: PolicySpec) -> None:
        super().__init__()
        self.model = model
        self._head = Head(spec)
        self._dtype = getattr(torch, spec.precision)
        self._packed = spec.model.plain_reason is None
        self._keeps_rounded_weights = not spec.config.policy.recomputes

    def forward(self, layout: Layout) -> Tensor:
        rounds = self._dtype != torch.float32
        with torch.autocast(layout.targets.device.type, self._dtype, rounds, self._keeps_rounded_weights):
            return self._all_at_once(layout) if self._packed else self._one_by_one(layout)

    def _all_at_once(self, layout: Layout) -> Tensor:
        decoder = self.model.model
        output = decoder(layout.token_ids[None], position_ids=layout.positions[None], use_cache=False, layout=layout)
        hidden = output.last_hidden_state[0].index_select(0, layout.sources)
        return self._head(hidden, layout.targets, layout.masks, self.model.lm_head)

    def _one_by_one(self, layout: Layout) -> Tensor:
        """The plain layout: each sequence alone through the model's own forward pass, whatever its architecture."""
        logprobs = []
        start = 0
        for ids in layout.token_ids.split(layout.query_lengths):
            mine = (start <= layout.sources) & (layout.sources < start + len(ids))
            sources = layout.sources[mine] - start
            logits = self.model(ids[None], use_cache=False, logits_to_keep=sources).logits[0]
            if len(logits) != len(sources):  # Some architectures ignore `logits_to_keep`.
                logits = logits[sources]
            logprobs.append(self._head.pick(logits, layout.targets[mine], layout.masks and layout.masks[mine]))
            start += len(ids)
        return torch.cat(logprobs)


def build_scorer(model: Any, spec: PolicySpec) -> Scorer:
    """Compile the model, shard it over the ranks as far as `spec` asks for each, and give it memory."""
    # No input is padding. Left set, this would cost the end-of-turn token its gradient in many models.
    model.get_input_embeddings().padding_idx = None
    scorer = Scorer(model, spec)
    # In the plain layout, ranks call a layer unequally often, so it cannot be gathered by itself.
    layers = [] if spec.model.plain_reason else list(model.model.layers)
    if mamba := family_of(spec.model.family).mamba:
        for mixer in (module for layer in layers for module in layer.modules() if hasattr(module, "A_log")):
            mixer.forward = partial(_packed_mamba, mixer, mamba(model.config), spec.compiled)
    if spec.config.policy.recomputes:
        for layer in layers or marked_layers(model):
            recompute(layer, compiled=spec.compiled and bool(layers))
    elif spec.compiled:
        for layer in layers:
            layer.compile(dynamic=True)
    if spec.world_size > 1:
        mesh = init_device_mesh(spec.device, (spec.world_size,))
        for layer in layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(scorer, mesh=mesh, reshard_after_forward=True)
    allocate(scorer, spec.device)
    return scorer
