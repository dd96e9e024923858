"""Loads new weights into vLLM's model, in the process that holds it."""

import pickle
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention

from nemo_rl.weights.buckets import Manifest
from nemo_rl.weights.transport import Receiver


class WeightUpdate:
    """One update of a vLLM model, a bucket at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded: set[str] = set()

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        self._loaded |= self._model.load_weights(tensors)

    @torch.no_grad()
    def finish(self) -> list[str]:
        """Recompute what vLLM derives from the weights, and return the names of the parameters that got no value."""
        derived = set()
        for module in self._model.modules():
            if isinstance(module, MLAAttention):  # It keeps two rearranged forms of one projection.
                module.process_weights_after_loading(module.kv_b_proj.weight.dtype)
                derived.update(module.parameters(recurse=False))
        loaded_names = set(map(_plain_name, self._loaded))
        aliases = self._model.named_parameters(remove_duplicate=False)  # A shared parameter is loaded under one.
        done = derived | {parameter for name, parameter in aliases if _plain_name(name) in loaded_names}
        return [name for name, parameter in self._model.named_parameters() if parameter not in done]


class WeightLoader:
    """vLLM mixes this into its worker, and never calls an `__init__` of ours: `connect_weights` stands in for one."""

    rank: int
    device: torch.device
    get_model: Any

    def connect_weights(self, links: bytes) -> None:
        self._weight_receiver = Receiver(pickle.loads(links)[self.rank], self.device)
        self._weight_update = WeightUpdate(self.get_model())

    def load_bucket(self, manifest: Manifest) -> None:
        self._weight_receiver.receive(manifest, self._weight_update.load)

    def finish_buckets(self) -> list[str]:
        missing = self._weight_update.finish()
        self._weight_update = WeightUpdate(self.get_model())
        return missing


def _plain_name(name: str) -> str:
    """vLLM 0.26 reports `experts.w13_weight` as loaded, where the parameter is `experts.routed_experts.w13_weight`."""
    return name.replace(".routed_experts.", ".")
