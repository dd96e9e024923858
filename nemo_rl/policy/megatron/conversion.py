"""Where a rank's parts of a Megatron model lie in the tensors of a Hugging Face checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.checkpoint.pieces import Block, Box, Piece, as_matrix, overlap, pieces_in_span, pieces_of, share
from nemo_rl.checkpoint.shards import fill
from nemo_rl.policy.megatron.arrangements import Arrangement, Arranger, global_name, is_expert


@dataclass(frozen=True, eq=False)
class Part:
    """One tensor of this rank."""

    name: str  # its `global_name`
    tensor: Any
    arrangements: list[Arrangement]  # one for each of this rank's experts, or a single one if the tensor is not theirs
    is_tied_copy: bool = False  # The last pipeline stage has a head of its own, which equals the embedding.

    @cached_property
    def blocks(self) -> list[Block]:
        """They leave out the rows that no checkpoint has, such as those that pad the vocabulary. Those stay 0."""
        expert_dims = int(is_expert(self.name))
        shape = tuple(self.tensor.shape[expert_dims:])
        height, width = as_matrix(shape)
        rows = range(height)
        columns = range(width)
        if self._is_split:
            rank = _splitting_group(self.name).rank()
            if self.tensor.partition_dim == expert_dims:
                rows = range(rank * height, (rank + 1) * height)
            else:
                columns = range(rank * width, (rank + 1) * width)
        blocks = []
        for expert, arrangement in enumerate(self.arrangements):
            for run in arrangement.runs():
                if own := overlap(range(run.first, run.first + len(run.rows)), rows):
                    box = Box(run.name, run.shape, run.rows[own.start - run.first : own.stop - run.first], columns)
                    blocks.append(Block(box, (expert * height + own.start - rows.start) * width))
        return blocks

    @property
    def is_original(self) -> bool:
        """Whether this rank speaks for the tensor, among the ranks of its replica that hold the same numbers."""
        return not self.is_tied_copy and (self._is_split or _splitting_group(self.name).rank() == 0)

    def load(self, source: Mapping[str, Tensor]) -> None:
        self.tensor.detach().zero_()
        fill(pieces_of(self.tensor, self.blocks), source)

    def own_share(self, value: Tensor) -> Iterator[Piece]:
        """Return this rank's share of something that is shaped like the tensor, and that each replica has."""
        if is_expert(self.name):
            replicas = parallel_state.get_expert_data_parallel_group()
        else:
            replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return pieces_in_span(value, self.blocks, share(value.numel(), replicas.rank(), replicas.size()))

    @property
    def _is_split(self) -> bool:
        return getattr(self.tensor, "tensor_model_parallel", False)


def parts_of(model: Any, arranger: Arranger) -> list[Part]:
    parts = []
    for local_name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        name = global_name(local_name, model)
        is_tied_copy = local_name.startswith("output_layer.") and model.share_embeddings_and_output_weights
        parts.append(Part(name, tensor, [*arranger.fusions(name, tensor)], is_tied_copy))
    return parts


class PartsByStoredName:
    """Finds this rank's contribution to some of the whole tensors."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._blocks: dict[str, list[tuple[Part, Block]]] = defaultdict(list)
        for part in parts:
            for block in part.blocks if part.is_original else ():
                self._blocks[block.box.name].append((part, block))

    def pieces(self, names: Collection[str], value_of: Callable[[Tensor], Tensor]) -> Iterator[Piece]:
        wanted: dict[Part, list[Block]] = defaultdict(list)
        for name in names:
            for part, block in self._blocks.get(name, ()):
                wanted[part].append(block)
        for part, blocks in wanted.items():
            yield from pieces_of(value_of(part.tensor), blocks)


def replica_group(is_an_experts: bool) -> Any:
    """Return the ranks that hold one copy of a tensor together with this one, or None if it needs no other."""
    if is_an_experts:
        group = parallel_state.get_expert_tensor_model_pipeline_parallel_group()
    else:
        group = parallel_state.get_model_parallel_group()
    return group if group.size() > 1 else None


def own_part(whole: Tensor, tensor: Any, name: str) -> Tensor:
    """Cut out this tensor-parallel rank's part, which is shaped like `tensor`."""
    if not getattr(tensor, "tensor_model_parallel", False):
        return whole
    return whole.split(tensor.shape[tensor.partition_dim], tensor.partition_dim)[_splitting_group(name).rank()]


def _splitting_group(name: str) -> Any:
    if is_expert(name):
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()
