"""A low-rank adapter, through peft. Engines never see it: they get merged weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.config.schema.policy import LoraConfig
from nemo_rl.errors import InputError
from nemo_rl.models.family import Family
from nemo_rl.policy.lora import chosen_layers, draw_first_factor, factor_name, is_named, peft_config
from nemo_rl.policy.torch.sharding import local, own_rows, set_from_whole, whole, with_rows

log = logging.getLogger(__name__)

_NAME = "default"
# Megatron's names also select layers here, so that a recipe runs on either back end.
_FUSED = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj", "qkv_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", "gate_up_proj"),
    "linear_fc2": ("down_proj",),
}


class Adapter:
    def __init__(self, model: Any, policy: PolicyConfig, family: Family) -> None:
        """Add the adapter to `model` in place, and freeze the model's own weights."""
        import peft  # slow to import

        config = policy.lora_cfg
        aliases = {name: [name, _megatron_name(name)] for name in _adaptable_layers(model, family)}
        names = chosen_layers(aliases, aliases, config)
        _warn_of_what_megatron_adapts_otherwise(model, [aliases[name][1] for name in names], config)
        self._config = peft_config(policy, names, transposed=isinstance(model.get_submodule(names[0]), Conv1D))
        try:
            peft.inject_adapter_in_model(self._config, model, _NAME)
        except ValueError as error:
            raise InputError(f"policy.lora_cfg.target_modules: {error}") from None
        self._layers: dict[str, Any] = {name: model.get_submodule(name) for name in names}
        for layer in self._layers.values():
            layer.lora_A.float()
            layer.lora_B.float()

    def draw_start(self, config: LoraConfig, seed: int) -> None:
        """Set the factors, once they have memory. Every rank draws the same, and keeps its own rows."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self._layers.values():
            first = layer.lora_A[_NAME].weight
            set_from_whole(first, draw_first_factor(first.shape, config, generator))
            local(layer.lora_B[_NAME].weight).zero_()

    def parameters(self) -> dict[str, Tensor]:
        """Return the adapter's parameters, under their names in peft's files."""
        return {
            factor_name(name, part): getattr(layer, part)[_NAME].weight
            for name, layer in self._layers.items()
            for part in ("lora_A", "lora_B")
        }

    def merge(self, name: str, weight: Tensor) -> Tensor:
        """Return one of the model's weights with the adapter added, sharded as it is. Only the factors are gathered."""
        layer = self._layers.get(name.removesuffix(".weight"))
        if layer is None:
            return weight
        up = whole(layer.lora_B[_NAME].weight)
        down = whole(layer.lora_A[_NAME].weight)
        left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)  # GPT-2 stores its weights transposed.
        rows = torch.addmm(local(weight).float(), left[own_rows(weight)], right, alpha=layer.scaling[_NAME])
        return with_rows(weight, rows)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Turn the adapter off. peft's own switch also changes which parameters want gradients, behind FSDP's back."""
        for layer in self._layers.values():
            layer.set_scale(_NAME, 0)
        yield
        for layer in self._layers.values():
            layer.set_scale(_NAME, 1)

    def save_config(self, folder: Path) -> None:
        self._config.save_pretrained(str(folder))


def _adaptable_layers(model: Any, family: Family) -> list[str]:
    head = model.get_output_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and module.weight.requires_grad
        and "Router" not in type(module).__name__  # Some subclass `nn.Linear`, but return more than its output.
        and name.rpartition(".")[2] not in family.no_lora
    ]


def _megatron_name(layer: str) -> str:
    parent, _, last = layer.rpartition(".")
    fused = next((name for name, projections in _FUSED.items() if last in projections), last)
    return f"{parent.replace('self_attn', 'self_attention')}.{fused}"


def _warn_of_what_megatron_adapts_otherwise(model: Any, megatron_names: list[str], config: LoraConfig) -> None:
    named = [name for name in megatron_names if name.endswith(tuple(_FUSED)) and is_named(name, config.target_modules)]
    has_experts = any(parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters())
    if len(set(named)) < len(named) or (named and has_experts):
        log.warning(
            "policy.lora_cfg.target_modules: on the torch back end, each projection of a fused layer has an adapter of "
            "its own, and routed experts have none."
        )
