"""Builds this rank's part of a Megatron model, on torch's own kernels and with no Transformer Engine."""

import math
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from nemo_rl.config.schema import MegatronConfig
from nemo_rl.errors import InputError
from nemo_rl.models.family import HfConfig, MegatronSpec
from nemo_rl.models.layers import Layer
from nemo_rl.policy.kernels import has_kernels
from nemo_rl.policy.megatron.accumulation import stand_in_for_apex
from nemo_rl.policy.megatron.layer import DecoderLayer
from nemo_rl.policy.megatron.parts import Norm
from nemo_rl.types import PolicySpec

_ACTIVATIONS = {"silu": torch.nn.functional.silu, "gelu": torch.nn.functional.gelu, "relu2": squared_relu}


def start_model_parallelism(parallel: MegatronConfig, timeout_s: float) -> None:
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tensor_model_parallel_size,
            context_parallel_size=parallel.context_parallel_size,
            pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
            expert_model_parallel_size=parallel.expert_model_parallel_size,
            expert_tensor_parallel_size=parallel.expert_tensor_parallel_size,
            distributed_timeout_minutes=math.ceil(timeout_s / 60),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def build_model(hf_config: HfConfig, architecture: MegatronSpec, spec: PolicySpec) -> Any:
    """Return a `GPTModel` whose weights are not set yet."""
    parallel = spec.config.policy.megatron_cfg
    activation = architecture.activation or hf_config.hidden_act
    if activation not in _ACTIVATIONS:
        raise InputError(f"policy.backend: megatron has no {activation} activation; use torch")
    settings = _shape(hf_config) | dict(architecture.settings) | _execution(spec)
    fuses_activation = settings["gated_linear_unit"] and activation != "relu2"
    config = TransformerConfig(
        **settings, activation_func=_ACTIVATIONS[activation], bias_activation_fusion=fuses_activation
    )
    config.has_kernels = has_kernels(spec)
    stand_in_for_apex()

    shapes = architecture.layers or [Layer()] * config.num_layers
    layers = [
        ModuleSpec(DecoderLayer, params={"shape": shapes[index], "index": index, "window": spec.model.windows[index]})
        for index in _layers_of_this_stage(config.num_layers)
    ]
    tp_size = parallel.tensor_model_parallel_size
    with torch.device(spec.device):
        model = GPTModel(
            config,
            TransformerBlockSubmodules(layers, layer_norm=Norm),
            vocab_size=-(-hf_config.vocab_size // tp_size) * tp_size,
            max_sequence_length=spec.config.policy.max_total_sequence_length,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=hf_config.tie_word_embeddings,
            position_embedding_type="none",  # `CoreAttention` applies it.
        )
    model.model_type = ModelType.encoder_or_decoder
    for name, parameter in model.named_parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if parallel.freeze_moe_router and ".router." in name:
            parameter.requires_grad_(False)
    return model


def _layers_of_this_stage(count: int) -> range:
    """If the layers do not divide evenly, the last stage, which also has the head, is among those with fewer."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    return range(math.ceil(count * stage / stages), math.ceil(count * (stage + 1) / stages))


def _shape(config: HfConfig) -> dict[str, Any]:
    """Return the settings of a Llama-like model, which a family may replace."""
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": getattr(config, "rms_norm_eps", None),
        "gated_linear_unit": True,
        "add_bias_linear": False,
    }


def _execution(spec: PolicySpec) -> dict[str, Any]:
    """Return the settings that are the same for every family. Megatron is not told of experts or context pieces."""
    parallel = spec.config.policy.megatron_cfg
    dtype = getattr(torch, spec.precision)
    # Without sequence parallelism, each tensor-parallel rank would send the experts the same tokens.
    splits_tokens = parallel.sequence_parallel or spec.model.has_experts
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {
        "tensor_model_parallel_size": parallel.tensor_model_parallel_size,
        "pipeline_model_parallel_size": parallel.pipeline_model_parallel_size,
        "sequence_parallel": splits_tokens and parallel.tensor_model_parallel_size > 1,
        "variable_seq_lengths": parallel.pipeline_model_parallel_size > 1,
        "deallocate_pipeline_outputs": True,
        "moe_token_dispatcher_type": "alltoall",  # The default refuses variable lengths, even in a dense model.
        "calculate_per_token_loss": True,  # Gradients are then summed over micro-batches and ranks, not averaged.
        "gradient_accumulation_fusion": True,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,
        "use_cpu_initialization": spec.device == "cpu",
        **(recompute if spec.config.policy.recomputes else {}),
    }
