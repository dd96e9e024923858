"""Plans for models and clusters that this machine could not hold."""

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.models.info import describe
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node
from nemo_rl.placement.plan import make_plan
from tests.rig.configs import make_config

MEGATRON = "policy.megatron_cfg"
VLLM = "policy.generation.vllm_cfg"
KEYS = {
    "tp": f"{MEGATRON}.tensor_model_parallel_size",
    "cp": f"{MEGATRON}.context_parallel_size",
    "pp": f"{MEGATRON}.pipeline_model_parallel_size",
    "ep": f"{MEGATRON}.expert_model_parallel_size",
    "etp": f"{MEGATRON}.expert_tensor_parallel_size",
    "sp": f"{MEGATRON}.sequence_parallel",
    "vllm_tp": f"{VLLM}.tensor_parallel_size",
    "vllm_pp": f"{VLLM}.pipeline_parallel_size",
    "vllm_ep": f"{VLLM}.enable_expert_parallel",
    "vllm_ep_size": f"{VLLM}.expert_parallel_size",
}
NANO_LAYERS = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_KINDS = {"M": "mamba", "E": "moe", "*": "attention", "-": "mlp"}
NANO = {
    "layers_block_type": [_KINDS[letter] for letter in NANO_LAYERS],
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}


def described(folder, model_type, **settings):
    """What the driver learns of a model with that config. Its weights are never made."""
    save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")
    config = AutoConfig.for_model(model_type, max_position_embeddings=2**18, **settings)
    return describe(folder, folder, config, {0}, PolicyConfig())


def nano(folder, layers=NANO_LAYERS):
    """Nemotron 3 Nano, by its published sizes."""
    return described(folder, "nemotron_h", **NANO | {"layers_block_type": [_KINDS[letter] for letter in layers]})


def config_with(settings):
    """Megatron and vLLM, with settings by their whole keys or by the short names of `KEYS`."""
    back_ends = {"policy.backend": "megatron", "policy.generation.backend": "vllm"}
    return make_config(back_ends, {KEYS.get(key, key): value for key, value in settings.items()})


def plan_for(model, settings, gpus=8, nodes=1):
    cards = tuple(Gpu(str(index), 79 * GIB, 80 * GIB) for index in range(gpus))
    return make_plan(config_with(settings), model, [Node(128, cards)] * nodes)
