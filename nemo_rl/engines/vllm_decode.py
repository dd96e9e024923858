"""Runs the decoding steps of Llama-like models on our own kernels, inside vLLM's model and its CUDA graphs.

In a small batch, half of vLLM's step goes on starting and ending a layer's 12 kernels. Ours are 9, and they overlap.
They use vLLM's weights and KV cache where they are. A step with a prompt in it is left to vLLM.
"""

import logging
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from nemo_rl.engines.vllm_bursts import BurstWorker
from nemo_rl.kernels import HEAD_WIDTHS
from nemo_rl.kernels.between_products import Heads, Norm, add_and_norm, rotate_and_store
from nemo_rl.kernels.paged_attention import attend, cut
from nemo_rl.kernels.thin_product import TILE, gated_product, product

log = logging.getLogger(__name__)

_PLAIN_NETWORKS = ("LlamaMLP", "Qwen2MLP")  # Qwen3 has Qwen2's.


class FusedWorker(BurstWorker):
    """For a model that vLLM does not compile."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        stack = self.get_model().model
        if can_fuse(stack) and stack.layers[0].self_attn.attn.backend.name == "FLASH_ATTN":  # whose cache we know
            stack.forward = FusedStack(stack)
            self.has_vllm_attention = False
        else:
            log.warning("Our kernels do not suit this model after all. It decodes on vLLM's, uncompiled.")


class FusedStack:
    """Stands in for the `forward` of a model's stack of layers."""

    def __init__(self, stack: Any) -> None:
        self._stack = stack
        self._vllm_forward = stack.forward

    def __call__(self, input_ids: Tensor, positions: Tensor, *others: Any, **more: Any) -> Tensor:
        context = get_forward_context()
        name = self._stack.layers[0].self_attn.attn.layer_name
        batch = context.attn_metadata[name] if context.attn_metadata else None
        if batch is None or batch.max_query_len > 1:
            return self._vllm_forward(input_ids, positions, *others, **more)
        return self.decode(input_ids, positions, batch.seq_lens, batch.block_table, context.slot_mapping[name])

    def decode(self, tokens: Tensor, positions: Tensor, lengths: Tensor, pages: Tensor, slots: Tensor) -> Tensor:
        """Return the last hidden state for one new token of each sequence, which `lengths` counts."""
        stack = self._stack
        stretches = cut(lengths[: len(tokens)], stack.layers[0].self_attn.num_kv_heads)
        change = stack.embed_input_ids(tokens)[None]
        stream = torch.zeros_like(change[0])
        for layer in stack.layers:
            attention = layer.self_attn
            cache = attention.attn.kv_cache
            x = add_and_norm(stream, change, _norm(layer.input_layernorm))
            projected = product(x, attention.qkv_proj.weight)
            queries = rotate_and_store(projected, _heads(attention), positions, cache, slots)
            mixed = attend(queries, cache, pages, stretches, attention.scaling)
            change = product(mixed.flatten(1), attention.o_proj.weight)
            change = _feed_forward(layer.mlp, add_and_norm(stream, change, _norm(layer.post_attention_layernorm)))
        return add_and_norm(stream, change, _norm(stack.norm))


def can_fuse(stack: Any) -> bool:
    """Say whether the kernels compute what these layers do, which are of an architecture that they were made for."""
    return all(_is_plain_attention(layer.self_attn) for layer in stack.layers)


def _is_plain_attention(attention: Any) -> bool:
    rotary = attention.rotary_emb
    return (
        getattr(type(rotary), "forward_native", None) is RotaryEmbedding.forward_native
        and rotary.is_neox_style
        and rotary.rotary_dim == attention.head_dim
        and attention.head_dim in HEAD_WIDTHS
        and attention.attn.sliding_window is None
        and attention.attn.kv_cache_dtype == "auto"
        and _has_whole_tiles(attention.qkv_proj)
        and _has_whole_tiles(attention.o_proj)
        and attention.o_proj.bias is None
    )


def _has_whole_tiles(linear: Any) -> bool:
    return not any(size % TILE for size in linear.weight.shape)


def _feed_forward(network: Any, x: Tensor) -> Tensor:
    is_plain = type(network).__name__ in _PLAIN_NETWORKS and network.down_proj.bias is None
    if is_plain and _has_whole_tiles(network.down_proj):
        return product(gated_product(x, network.gate_up_proj.weight), network.down_proj.weight)
    return network(x).contiguous()[None]


def _heads(attention: Any) -> Heads:
    norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
    return Heads(attention.qkv_proj.bias, norms, attention.rotary_emb.cos_sin_cache)


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)
