"""Loads, saves and sends one Megatron rank's part of the weights and the optimizer's state. Nothing is gathered."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.checkpoint.file_layout import placeholder
from nemo_rl.checkpoint.pieces import Piece, pieces_of, within
from nemo_rl.checkpoint.shards import fill
from nemo_rl.errors import InputError
from nemo_rl.policy.backend import ADAPTER, MASTER
from nemo_rl.policy.lora import require_same_adapter
from nemo_rl.policy.megatron.arrangements import Shapes, is_expert
from nemo_rl.policy.megatron.conversion import Part, PartsByStoredName, replica_group
from nemo_rl.policy.megatron.lora import Adapters
from nemo_rl.policy.megatron.optimizer import MegatronOptimizer


class MegatronState:
    """A `RankState`. All ranks must make one together."""

    def __init__(
        self, weights: list[Part], adapters: Adapters | None, optimizer: MegatronOptimizer, shapes: Shapes
    ) -> None:
        self._weights = weights
        self._adapters = adapters
        self._optimizer = optimizer
        self._by_stored_name = PartsByStoredName(weights)
        self._shapes = {MASTER: shapes, ADAPTER: _stored_shapes(adapters.parts) if adapters else {}}
        if left_out := sorted(shapes.keys() - _stored_shapes(weights).keys()):
            raise InputError(f"policy.backend: megatron has no place for the model's {left_out[0]}; use torch")
        self._of_experts = _stored_shapes([part for part in weights if is_expert(part.name)]).keys()

    def engine_pieces(self, names: Collection[str]) -> Iterator[Piece]:
        return self._by_stored_name.pieces(names, self._adapters.merged if self._adapters else Tensor.detach)

    def engine_group(self, name: str) -> Any:
        return replica_group(name in self._of_experts)

    def stored_tensors(self, state: str) -> dict[str, Tensor]:
        return {name: placeholder(shape) for name, shape in self._shapes[state].items()}

    def export(self, state: str) -> Iterator[Piece]:
        for part in self._parts_with(state):
            tensor = part.tensor
            if not part.is_original:
                continue
            if tensor.requires_grad:
                held, span = self._held(tensor, state)
                is_sharded = self._optimizer.is_sharded
                yield from pieces_of(held, within(part.blocks, span)) if is_sharded else part.own_share(held)
            elif state == MASTER:
                yield from part.own_share(self._adapters.merged(tensor) if self._adapters else tensor)
            else:  # A frozen router may be trained after a resume.
                yield from part.own_share(torch.zeros_like(tensor, dtype=torch.float32))

    def restore(self, state: str, source: Mapping[str, Tensor]) -> None:
        if state == ADAPTER:
            assert self._adapters
            require_same_adapter(list(source), self._shapes[ADAPTER])
            self._adapters.require_equal_copies(source)
        for part in self._parts_with(state):
            if state in (MASTER, ADAPTER):
                part.load(source)
            if part.tensor.requires_grad:
                held, span = self._held(part.tensor, state)
                fill(pieces_of(held.zero_(), within(part.blocks, span)), source)

    def restore_buffers(self, source: Mapping[str, Tensor]) -> None:
        for part in self._weights:
            if not isinstance(part.tensor, nn.Parameter):
                part.load(source)

    def _parts_with(self, state: str) -> list[Part]:
        if state == MASTER:
            return self._weights
        if self._adapters:
            return self._adapters.parts
        return [part for part in self._weights if isinstance(part.tensor, nn.Parameter)]

    def _held(self, parameter: Tensor, state: str) -> tuple[Tensor, range]:
        """An adapter's parameters are master weights to the optimizer."""
        held, start = self._optimizer.held(parameter, MASTER if state == ADAPTER else state)
        return held, range(start, start + len(held))


def _stored_shapes(parts: list[Part]) -> Shapes:
    """Return the stored tensors that these parts and those of the rank's replica make up."""
    shapes = {run.name: run.shape for part in parts for each in part.arrangements for run in each.runs()}
    if group := replica_group(is_an_experts=True):  # It spans the pipeline too.
        everyone: list[Any] = [None] * group.size()
        dist.all_gather_object(everyone, shapes, group)
        return {name: shape for each in everyone for name, shape in each.items()}
    return shapes
