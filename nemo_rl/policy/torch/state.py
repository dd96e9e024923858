"""Loads, saves and sends one FSDP rank's rows of the weights and the optimizer's state."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nemo_rl.checkpoint.file_layout import placeholder
from nemo_rl.checkpoint.pieces import Block, Box, Piece, pieces_in_span, pieces_of, share, within
from nemo_rl.checkpoint.shards import Shards, fill
from nemo_rl.errors import InputError
from nemo_rl.models.names import StoredNames, tensors_of
from nemo_rl.policy.backend import ADAPTER, MASTER
from nemo_rl.policy.lora import require_same_adapter
from nemo_rl.policy.torch.lora import Adapter
from nemo_rl.policy.torch.sharding import local, own_span, set_from_whole, whole
from nemo_rl.types import PolicySpec


class TorchState:
    """A `RankState`. Only a tensor that has no `StoredNames.blocks` is ever gathered, one layer's at a time."""

    def __init__(
        self, model: Any, names: StoredNames, adapter: Adapter | None, optimizer: Any, spec: PolicySpec
    ) -> None:
        self._weights = weights_of(model, names)
        self._names = names
        self._adapter = adapter
        self._optimizer = optimizer
        self._spec = spec
        factors = adapter.parameters() if adapter else {}
        self._trained = factors or {name: each for name, each in self._weights.items() if each.requires_grad}
        self._blocks = names.blocks | {name: [Block(Box.whole(name, each.shape), 0)] for name, each in factors.items()}
        self._pretrained_files = Shards(Path(spec.model.path, "model"))
        self._towers = [name for name in self._pretrained_files if names.is_in_a_tower(name)]  # saved as they came

    def engine_pieces(self, names: Collection[str]) -> Iterator[Piece]:
        wanted = set(names)
        weights = {name: self._weights[name] for name in self._names.holders(names)}
        return (piece for piece in self._own_pieces(self._merged(weights)) if piece.box.name in wanted)

    def engine_group(self, name: str) -> Any:
        return dist.group.WORLD if self._spec.world_size > 1 else None

    def stored_tensors(self, state: str) -> dict[str, Tensor]:
        if state == ADAPTER:
            return {name: placeholder(each.shape) for name, each in self._trained.items()}
        files = self._pretrained_files
        towers = {name: placeholder(files.shape(name), files.dtype(name)) for name in self._towers}
        return towers | {
            name: placeholder(each.shape, torch.float32 if each.is_floating_point() else each.dtype)
            for name, each in self._names.stored.items()
        }

    def export(self, state: str) -> Iterator[Piece]:
        if state != MASTER:
            yield from self._own_pieces(self._held(state).items())
            return
        yield from self._own_pieces(self._merged(self._weights))
        for name in self._towers[self._spec.rank :: self._spec.world_size]:
            yield Piece.whole(name, self._pretrained_files[name])

    def restore(self, state: str, source: Mapping[str, Tensor]) -> None:
        if state == ADAPTER:
            require_same_adapter(list(source), self._trained)
        if self._adapter and state != MASTER:
            for name, tensor in self._held(state).items():
                _fill_rows(tensor, self._blocks[name], source)
        else:
            load_weights(self._held(state), self._names, source)

    def restore_buffers(self, source: Mapping[str, Tensor]) -> None:
        buffers = {name: each for name, each in self._weights.items() if not isinstance(each, nn.Parameter)}
        load_weights(buffers, self._names, source)

    def _held(self, state: str) -> Mapping[str, Tensor]:
        """Return this rank's part of a state, under the model's names or the adapter's."""
        if state == MASTER:
            return self._weights
        if state == ADAPTER:
            return self._trained
        states = self._optimizer.state  # A parameter that has had no gradient yet has none.
        return {name: states[p][state] if states[p] else torch.zeros_like(p) for name, p in self._trained.items()}

    def _merged(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights.items():
            yield name, self._adapter.merge(name, weight) if self._adapter else weight

    def _own_pieces(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Piece]:
        """Yield what no other rank yields: its rows of a sharded tensor, and its share of one that all have."""
        others = {}
        for name, tensor in tensors:
            if name not in self._blocks:
                others[name] = tensor
            elif isinstance(tensor, DTensor):
                yield from pieces_of(local(tensor), within(self._blocks[name], own_span(tensor)))
            else:
                yield from self._own_share(tensor, self._blocks[name])
        for name, tensor in self._names.to_stored((name, whole(each)) for name, each in others.items()):
            for piece in self._own_share(tensor.contiguous(), [Block(Box.whole(name, tensor.shape), 0)]):
                yield Piece(piece.box, piece.values.clone())  # A view would keep the whole alive.

    def _own_share(self, tensor: Tensor, blocks: list[Block]) -> Iterator[Piece]:
        return pieces_in_span(tensor, blocks, share(tensor.numel(), self._spec.rank, self._spec.world_size))


def weights_of(model: Any, names: StoredNames) -> dict[str, Tensor]:
    """Return the tensors of a model's text half, under the names that they had before any adapter was added."""
    tensors = {name.replace(".base_layer", ""): each for name, each in tensors_of(model).items()}
    return {name: tensors[name] for name in names.own}


def load_weights(tensors: Mapping[str, Tensor], names: StoredNames, source: Mapping[str, Tensor]) -> None:
    """Fill this rank's rows of some of a model's tensors, or of a state that is shaped like them."""
    left = {}
    for name, tensor in tensors.items():
        if name in names.blocks and all(block.box.name in source for block in names.blocks[name]):
            _fill_rows(tensor, names.blocks[name], source)
        else:
            left[name] = tensor
    for name, saved in names.from_stored(source, only=set(left)):
        if name in left:
            set_from_whole(left.pop(name), saved)
    if left:
        raise InputError(f"checkpointing.checkpoint_dir: the checkpoint lacks {next(iter(left))}")


def _fill_rows(tensor: Tensor, blocks: list[Block], source: Mapping[str, Tensor]) -> None:
    fill(pieces_of(local(tensor), within(blocks, own_span(tensor))), source)
