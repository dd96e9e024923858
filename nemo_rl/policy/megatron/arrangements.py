"""How the stored tensors of a checkpoint make up one whole tensor of a Megatron model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from megatron.core import parallel_state
from torch import Tensor

from nemo_rl.errors import InputError
from nemo_rl.models.family import Stored

type Shapes = Mapping[str, tuple[int, ...]]

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Run:
    """Rows of a stored tensor that follow each other in a Megatron tensor too."""

    name: str
    shape: tuple[int, ...]  # of the stored tensor
    rows: range
    first: int  # its first row in the whole Megatron tensor, or in one expert's


class Arrangement(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def runs(self) -> Iterator[Run]: ...


@dataclass(frozen=True)
class Fusion:
    """Projections in one matrix. `Stored` describes the order of the rows."""

    sources: Sequence[str | None]  # one for each section, or one for all; None where the rows are 0 and not stored
    sections: Sequence[int]  # the rows of each projection
    row_shape: tuple[int, ...]
    blocks: int = 1

    @property
    def names(self) -> list[str]:
        return [name for name in self.sources if name]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.sections), *self.row_shape)

    def runs(self) -> Iterator[Run]:
        is_one_source = len(self.sources) == 1
        blocks = self.blocks if len(self.sections) > 1 else 1
        first = 0
        for block in range(blocks):
            for index, section in enumerate(self.sections):
                count = section // blocks
                start = block * count + (sum(self.sections[:index]) if is_one_source else 0)
                if name := self.sources[0 if is_one_source else index]:
                    shape = self.shape if is_one_source else (section, *self.row_shape)
                    yield Run(name, shape, range(start, start + count), first)
                first += count


class Arranger:
    """Finds the stored form of a model's tensors."""

    def __init__(self, modules: Mapping[str, Stored], shapes: Shapes, kv_heads: int) -> None:
        self._modules = modules
        self._shapes = shapes
        self._kv_heads = kv_heads

    def fusions(self, name: str, tensor: Tensor) -> list[Fusion]:
        """Return one for each of this rank's experts, or a single one if the tensor is not theirs."""
        if not is_expert(name):
            return [self._fusion(name, parallel_state.get_tensor_model_parallel_world_size())]
        first = parallel_state.get_expert_model_parallel_rank() * len(tensor)
        ranks = parallel_state.get_expert_tensor_parallel_world_size()
        return [self._fusion(name, ranks, expert) for expert in range(first, first + len(tensor))]

    def _fusion(self, name: str, ranks: int, expert: int | None = None) -> Fusion:
        module, _, kind = name.rpartition(".")  # such as a weight or a bias
        stored = self._modules[_NUMBER.sub("*", module)]
        numbers = [*_NUMBER.findall(module), expert]
        names = [f"{each}.{kind}".replace("*", "{}").format(*numbers) for each in stored.modules]
        if lacking := [each for each in names if each not in self._shapes]:
            raise InputError(f"policy.backend: megatron needs a {lacking[0]}, which the model lacks; use torch")
        return Fusion(
            sources=names,
            sections=stored.sections or [self._shapes[each][0] for each in names],
            row_shape=self._shapes[names[0]][1:],
            blocks=self._kv_heads if stored.block_per == "kv_head" else ranks,
        )


def is_expert(name: str) -> bool:
    return ".mlp.experts." in name


def global_name(name: str, model: Any) -> str:
    """Name a module or a tensor as one rank would: Megatron numbers the layers of each pipeline stage from 0."""
    parts = name.split(".")
    if parts[:2] == ["decoder", "layers"] and len(parts) > 2:
        parts[2] = str(model.decoder.layers[int(parts[2])].layer_number - 1)
    elif parts[0] == "output_layer" and model.share_embeddings_and_output_weights:
        parts[:1] = ["embedding", "word_embeddings"]  # The last pipeline stage has its own copy of a tied head.
    return ".".join(parts)
