"""Between the tensors of a transformers model and those of its checkpoint, which vLLM and Megatron read too.

The two differ for many models. transformers stacks a layer's experts, renames modules, and may load only the text
half of a multimodal checkpoint.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from nemo_rl.checkpoint.pieces import Block, Box
from nemo_rl.models.family import HfConfig

_LAYER = re.compile(r".*?\.\d+\.|")  # the start of a name, up to its first number


def empty_model(config: HfConfig, trust_remote_code: bool) -> Any:
    """Build the model that is trained, with no memory for its tensors."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters, tied ones once, and the buffers that a checkpoint holds."""
    saved = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return dict(model.named_parameters()) | buffers


@dataclass(frozen=True)
class _Unit:
    """Some of the model's tensors, and the stored ones that hold the same numbers."""

    own: tuple[str, ...]
    stored: tuple[str, ...]
    rearranged: bool  # if not, it is one tensor under another name, or under the same


class _WithoutCopies(TorchFunctionMode):
    """Leaves the result of a conversion a view where it can be one, so that it shows where it came from."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **kwargs or {})


class StoredNames:
    """Converts the tensors of a model's text half. The vision and audio towers are neither trained nor sent."""

    def __init__(self, config: HfConfig, trust_remote_code: bool) -> None:
        model = empty_model(config, trust_remote_code)
        multimodal = config.get_text_config() is not config
        self._saver = _empty_multimodal_model(config, model) if multimodal else model
        self._prefixes = dict(zip(_text_half(model), _text_half(self._saver), strict=True)) if multimodal else {"": ""}
        self.own = {name: each for name, each in tensors_of(model).items() if name.startswith(tuple(self._prefixes))}
        self._towers = _tower_names(self._saver) if multimodal else set()

        self.stored = self._revert(self.own)
        self.shapes = {name: tuple(each.shape) for name, each in self.stored.items() if each.is_floating_point()}
        embedding = model.get_input_embeddings().weight
        self.embedding = next((name for name, each in self.stored.items() if each is embedding), None)
        self._units = self._find_units(self.stored)
        self._own_names = {unit.stored[0]: unit.own[0] for unit in self._units if not unit.rearranged}
        self._unit_of = {name: unit for unit in self._units for name in unit.own}

    @cached_property
    def blocks(self) -> dict[str, list[Block]]:
        """The stored tensors in each of the model's, where those are only laid end to end, as a layer's experts are."""
        blocks: dict[str, list[Block]] = defaultdict(list)
        for unit in self._units:
            owner_of = {id(self.own[name]): name for name in unit.own}
            views = {unit.stored[0]: self.own[unit.own[0]]}
            if unit.rearranged:
                with _WithoutCopies():
                    views = self._revert({name: self.own[name] for name in unit.own})
            bases = {name: id(view if view._base is None else view._base) for name, view in views.items()}
            if all(bases[name] in owner_of and view.is_contiguous() for name, view in views.items()):
                for name, view in views.items():
                    blocks[owner_of[bases[name]]].append(Block(Box.whole(name, view.shape), int(view.storage_offset())))
        return dict(blocks)

    def holders(self, stored_names: Iterable[str]) -> list[str]:
        """Return the model's tensors from which some stored ones are made."""
        return list(dict.fromkeys(own for name in stored_names for own in self._holders[name]))

    @cached_property
    def _holders(self) -> dict[str, tuple[str, ...]]:
        of_units = {name: unit.own for unit in self._units for name in unit.stored}
        return of_units | {block.box.name: (own,) for own, blocks in self.blocks.items() for block in blocks}

    def to_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Convert the model's tensors as they come, holding no more than one layer's."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in tensors:
            unit = self._unit_of[name]
            if not unit.rearranged:
                yield unit.stored[0], tensor
                continue
            waiting[name] = tensor
            if waiting.keys() >= set(unit.own):
                yield from self._revert({each: waiting.pop(each) for each in unit.own}).items()

    def from_stored(
        self, stored: Mapping[str, Tensor], only: Collection[str] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each of the model's tensors of which `stored` has all the parts, or those of their units in `only`."""
        present = set(stored)
        for unit in self._units:
            if only is not None and not any(name in only for name in unit.own):
                continue
            if present.issuperset(unit.stored):
                yield from self._assemble(unit, stored).items()
            elif present.issuperset(unit.own):  # Some checkpoints of format 1 have the model's own names.
                yield from ((name, stored[name]) for name in unit.own)

    def incomplete(self, names: Iterable[str]) -> set[str]:
        """Return those of some stored names that `from_stored` cannot use without others."""
        present = set(names)
        return present.difference(*(unit.stored for unit in self._units if present.issuperset(unit.stored)))

    def own_name(self, stored_name: str) -> str:
        """Return the model's name for a stored tensor. One that it holds only as a part of another keeps its name."""
        return self._own_names.get(stored_name, stored_name)

    def is_in_a_tower(self, stored_name: str) -> bool:
        return not self._towers.isdisjoint(stored_name.split(".")[:2])

    def _revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {}
        for name, tensor in tensors.items():
            prefix = next(prefix for prefix in self._prefixes if name.startswith(prefix))
            renamed[self._prefixes[prefix] + name.removeprefix(prefix)] = tensor
        return revert_weight_conversion(self._saver, renamed)

    def _find_units(self, stored: Mapping[str, Tensor]) -> list[_Unit]:
        """A layer's rearranged tensors make one unit, since a conversion may join several of them."""
        untouched = {id(tensor): name for name, tensor in stored.items()}
        units = []
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.own.items():
            if id(tensor) in untouched:
                units.append(_Unit((name,), (untouched[id(tensor)],), rearranged=False))
            else:
                layers[_LAYER.findall(name)[0]][name] = tensor
        return units + [_Unit(tuple(layer), tuple(self._revert(layer)), rearranged=True) for layer in layers.values()]

    def _assemble(self, unit: _Unit, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not unit.rearranged:
            return {unit.own[0]: stored[unit.stored[0]]}
        # transformers offers only the other direction. Sending each number's position that way shows where it went.
        first = stored[unit.stored[0]]
        sizes = [self.own[name].numel() for name in unit.own]

        def cut(flat: Tensor) -> dict[str, Tensor]:
            pieces = zip(unit.own, flat.split(sizes), strict=True)
            return {name: piece.view(self.own[name].shape) for name, piece in pieces}

        numbers = first.new_empty(sum(sizes))
        for name, positions in self._revert(cut(torch.arange(len(numbers), device=first.device))).items():
            numbers[positions] = stored[name].to(numbers.dtype)
        return cut(numbers)


def _empty_multimodal_model(config: HfConfig, trained: Any) -> Any:
    """Build the class that the checkpoint was saved from."""
    saver = getattr(transformers, (config.architectures or [""])[0], None)
    if saver is None or isinstance(trained, saver):
        return trained
    with torch.device("meta"):
        return saver._from_config(copy.deepcopy(config))


def _text_half(model: Any) -> list[str]:
    """Return how the names of the decoder's tensors start, and those of the head's."""
    paths = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    return [paths[model.get_decoder()], paths[model.get_output_embeddings()]]


def _tower_names(model: Any) -> set[str]:
    """Return the name of each module that stands beside the text half, such as `vision_tower`."""
    text_half = _text_half(model)
    on_the_way = {part for prefix in text_half for part in prefix.split(".")}
    outside = [name for name in tensors_of(model) if not name.startswith(tuple(text_half))]
    return {next(part for part in name.split(".") if part not in on_the_way) for name in outside}
