"""Qwen3-MoE: Qwen3 with a mixture of experts in place of some or all of its feed-forward layers."""

from nemo_rl.models.families import qwen3
from nemo_rl.models.family import Family, HfConfig, MegatronSpec, Stored
from nemo_rl.models.layers import Dense, Experts, Layer

MODULES = qwen3.MODULES | {
    "decoder.layers.*.mlp.router": Stored(["model.layers.*.mlp.gate"]),
    "decoder.layers.*.mlp.experts.linear_fc1": Stored(
        ["model.layers.*.mlp.experts.*.gate_proj", "model.layers.*.mlp.experts.*.up_proj"]
    ),
    "decoder.layers.*.mlp.experts.linear_fc2": Stored(["model.layers.*.mlp.experts.*.down_proj"]),
}


def megatron(config: HfConfig) -> MegatronSpec:
    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, normalize=config.norm_topk_prob
    )
    has_experts = [
        layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]
    layers = [Layer(feed_forward=experts if each else Dense()) for each in has_experts]
    return MegatronSpec(MODULES, {"qk_layernorm": True}, layers)


FAMILY = Family("qwen3_moe", megatron=megatron, vllm_v2=True)
