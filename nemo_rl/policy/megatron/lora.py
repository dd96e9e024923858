"""Low-rank adapters beside Megatron's linear layers. They are stored as peft stores the same adapters.

Each rank adapts its own part of a matrix: the factor on the side that is split is split with it, and the other is held
whole. Engines never see them: they get merged weights.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.config.schema.policy import LoraConfig
from nemo_rl.errors import InputError
from nemo_rl.models.families import family_of
from nemo_rl.models.loading import stored_names
from nemo_rl.policy.lora import chosen_layers, draw_first_factor, factor_name, is_named, peft_config
from nemo_rl.policy.megatron.arrangements import Arrangement, Arranger, Fusion, Run, global_name, is_expert
from nemo_rl.policy.megatron.conversion import Part, own_part
from nemo_rl.policy.megatron.experts import GroupedLinear, grouped_product, mark_as_expert
from nemo_rl.policy.megatron.parts import WholeLinear, split_parameter, sum_over_sequence_pieces
from nemo_rl.policy.megatron.splits import from_tensor_ranks, to_tensor_ranks
from nemo_rl.types import PolicySpec

_LINEAR = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear, WholeLinear, GroupedLinear)


@dataclass(frozen=True)
class _Copies:
    """One first factor that the projections of a fused layer share. Each is stored with a copy."""

    names: Sequence[str]
    shape: tuple[int, ...]

    def runs(self) -> Iterator[Run]:
        return (Run(name, self.shape, range(self.shape[0]), 0) for name in self.names)

    def require_equal(self, stored: Mapping[str, Tensor]) -> None:
        copies = [stored[name] for name in self.names if name in stored]
        if not all(torch.equal(copies[0], other) for other in copies):
            raise InputError(
                f"policy.lora_cfg.target_modules: these name fused layers, with one first factor, but the checkpoint's "
                f"{' and '.join(self.names)} differ. Name the projections, as the run that saved it did"
            )


class _Branch(nn.Module):
    """Adds `scale * B A x` to one linear layer's output."""

    def __init__(self, layer: Any, name: str, fusions: list[Fusion], shares_a: bool, spec: PolicySpec) -> None:
        """There is a fusion for each expert, or one alone. Its sources are the adapted layers' names in peft."""
        super().__init__()
        weight = layer.weight
        config = spec.config.policy.lora_cfg
        self.scale = config.alpha / config.dim
        self.is_on = True
        self._split_dim = weight.partition_dim - weight.ndim if weight.tensor_model_parallel else None
        self._sequence_parallel = getattr(layer, "sequence_parallel", False)
        self._count = 1 if shares_a else len(fusions[0].names)  # of first factors

        *experts, outputs, inputs = weight.shape
        self.a = self._factor((*experts, self._count * config.dim, inputs), split_dim=-1)
        self.b = self._factor((*experts, outputs, config.dim), split_dim=-2)
        rows = self._rows_of_each_factor(fusions[0])
        self._rows = own_part(rows.expand(*experts, -1, -1), self.b, name).to(weight.device)

        firsts = [_first_factors(fusion, shares_a, config.dim) for fusion in fusions]
        seconds = [_second_factors(fusion, config.dim) for fusion in fusions]
        starts = torch.stack([_draw(each, config, spec.config.grpo.seed) for each in firsts])
        self.a.data.copy_(own_part(starts if experts else starts[0], self.a, name))
        self.b.data.zero_()
        self.parts = [Part(f"{name}.a", self.a, firsts), Part(f"{name}.b", self.b, seconds)]

    def add_to_output(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Any) -> Any:
        """A forward hook of the layer."""
        if not self.is_on:
            return output
        if isinstance(output, tuple):  # with a bias that is yet to be added
            return output[0] + self._change(*arguments), output[1]
        return output + self._change(*arguments)

    @torch.no_grad()
    def merged(self, weight: Tensor) -> Tensor:
        return weight.float() + self._scaled_b() @ self.a

    def _change(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        a = self.a.to(x.dtype)
        b = self._scaled_b().to(x.dtype)
        if ends is not None:
            # An expert's slices see the same rows, so each has a part of the gradient of the factor that is whole.
            group = parallel_state.get_expert_tensor_parallel_group()
            if self._split_dim == -2:
                a = tensor_parallel.copy_to_tensor_model_parallel_region(a, group)
            else:
                b = tensor_parallel.copy_to_tensor_model_parallel_region(b, group)
            return grouped_product(grouped_product(x, a, ends), b, ends)
        narrow = linear(x, a)
        if self._split_dim == -2:
            narrow = to_tensor_ranks(narrow, self._sequence_parallel)
        elif self._split_dim == -1:
            narrow = from_tensor_ranks(narrow, self._sequence_parallel)
        return linear(narrow, b)

    def _scaled_b(self) -> Tensor:
        """Return the second factor with a block of columns for each first factor, and 0 in the others' rows."""
        return (self.b[..., None, :] * self._rows[..., None]).flatten(-2) * self.scale

    def _factor(self, shape: tuple[int, ...], split_dim: int) -> Any:
        if split_dim == self._split_dim:
            factor = split_parameter(shape, torch.float32, len(shape) + split_dim)
        else:
            factor = nn.Parameter(torch.empty(shape, dtype=torch.float32))
        if len(shape) == 3:
            mark_as_expert(factor)
        elif split_dim != self._split_dim:
            sum_over_sequence_pieces(factor)
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(factor)
        return factor

    def _rows_of_each_factor(self, fusion: Fusion) -> Tensor:
        """Return [outputs, first factors], with a 1 where a row of the whole weight belongs to a factor."""
        marks = torch.zeros(fusion.shape[0], self._count)
        for run in fusion.runs():
            factor = fusion.names.index(run.name) if self._count > 1 else 0
            marks[run.first : run.first + len(run.rows), factor] = 1
        return marks


def _first_factors(fusion: Fusion, shared: bool, rank: int) -> Arrangement:
    names = [factor_name(layer, "lora_A") for layer in fusion.names]
    return _Copies(names, (rank, *fusion.row_shape)) if shared else Fusion(names, [rank] * len(names), fusion.row_shape)


def _second_factors(fusion: Fusion, rank: int) -> Arrangement:
    names = [layer and factor_name(layer, "lora_B") for layer in fusion.sources]
    return replace(fusion, sources=names, row_shape=(rank,))


def _draw(factor: Arrangement, config: LoraConfig, seed: int) -> Tensor:
    """Seeded by its name, so that an adapter starts the same under each layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {factor.names[0]}".encode()))
    return draw_first_factor(factor.shape, config, generator)


class Adapters:
    """All ranks must make them together.

    A layer that is selected by Megatron's name gets one first factor for all of its projections. Selected by the
    projections' own names, or by default, each has one, as on the torch back end.
    """

    def __init__(self, model: Any, arranger: Arranger, spec: PolicySpec) -> None:
        """Add the adapters to `model` in place, and freeze its own weights."""
        self._policy = spec.config.policy
        config = self._policy.lora_cfg
        layers = {
            global_name(name, model): module
            for name, module in model.named_modules()
            if isinstance(module, _LINEAR) and name.startswith("decoder.")
        }
        fusions = _projections(layers, arranger, spec)
        aliases = _aliases(fusions)
        no_lora = family_of(spec.model.family).no_lora
        defaults = [name for name, names in aliases.items() if not is_expert(names[0]) and not is_named(name, no_lora)]
        self._chosen = chosen_layers(aliases, defaults, config)
        chosen = set(self._chosen)

        model.requires_grad_(False)
        if model.pre_process:  # Recomputation and the pipeline follow only tensors that want a gradient.
            model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())
        self._branches: dict[Tensor, _Branch] = {}
        for name, layer in layers.items():
            adapted = [
                replace(each, sources=[source if source in chosen else None for source in each.sources])
                for each in fusions[name]
            ]
            if adapted[0].names:
                branch = _Branch(layer, name, adapted, is_named(name, config.target_modules), spec)
                layer.adapter = branch.to(spec.device)
                layer.register_forward_hook(branch.add_to_output)
                self._branches[layer.weight] = branch
        self.parts = [part for branch in self._branches.values() for part in branch.parts]

    def merged(self, weight: Tensor) -> Tensor:
        """Return this rank's part of one of the model's weights, with its adapter added."""
        branch = self._branches.get(weight)
        return branch.merged(weight) if branch else weight.detach()

    def require_equal_copies(self, stored: Mapping[str, Tensor]) -> None:
        """Refuse a checkpoint that has a first factor for each projection, where this run shares one."""
        for arrangement in (each for part in self.parts for each in part.arrangements):
            if isinstance(arrangement, _Copies):
                arrangement.require_equal(stored)

    @contextmanager
    def off(self) -> Iterator[None]:
        for branch in self._branches.values():
            branch.is_on = False
        try:
            yield
        finally:
            for branch in self._branches.values():
                branch.is_on = True

    def save_config(self, folder: Path) -> None:
        peft_config(self._policy, self._chosen).save_pretrained(str(folder))


def _projections(layers: Mapping[str, Any], arranger: Arranger, spec: PolicySpec) -> dict[str, list[Fusion]]:
    """Return each layer's fusions, whose sources are the names of its projections in transformers' model."""
    names = stored_names(spec.model, spec.config.policy)

    def renamed(fusion: Fusion) -> Fusion:
        return replace(fusion, sources=[names.own_name(each).removesuffix(".weight") for each in fusion.names])

    return {
        name: [renamed(each) for each in arranger.fusions(f"{name}.weight", layer.weight)]
        for name, layer in layers.items()
    }


def _aliases(fusions: Mapping[str, list[Fusion]]) -> dict[str, list[str]]:
    """Return the names of the whole model's projections, Megatron's first. Routed experts have only that one."""
    aliases = {
        projection: [name] if is_expert(name) else [name, projection]
        for name, by_expert in fusions.items()
        for fusion in by_expert
        for projection in fusion.names
    }
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, aliases)
    return {projection: names for each in everyone for projection, names in each.items()}
