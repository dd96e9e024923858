"""Counts of a model's parameters and blocks, by where a parallel layout would put them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from nemo_rl.types import ModelInfo

_LAYER = re.compile(r"(?:layers|\bh)\.(\d+)\.")


@dataclass(frozen=True)
class Tally:
    """Parameters outside the routed experts and inside them, which different ranks divide."""

    dense: float = 0
    experts: float = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.dense + other.dense, self.experts + other.experts)

    def share(self, dense_ranks: int = 1, expert_ranks: int = 1) -> float:
        return self.dense / dense_ranks + self.experts / expert_ranks


@dataclass(frozen=True)
class Part:
    """Some of a model's tensors."""

    weights: Tally = Tally()
    adapter: Tally = Tally()  # for each unit of LoRA's rank, as if every matrix were adapted

    def __add__(self, other: "Part") -> "Part":
        return Part(self.weights + other.weights, self.adapter + other.adapter)

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...]) -> Self:
        counts = (math.prod(shape), sum(shape) if len(shape) == 2 else 0)
        return cls(*(Tally(experts=count) if ".experts." in name else Tally(dense=count) for count in counts))


@dataclass(frozen=True)
class Blocks:
    """How many blocks of each kind a model has. A transformer's layer is two blocks, and Nemotron-H's is one."""

    attention: int
    feed_forward: int  # with or without experts
    recurrent: int = 0
    recurrent_width: int = 0  # the channels of one
    shared_width: int = 0  # of the experts that every token passes, in one block

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        shapes = model.weight_shapes
        down = {name: shape[-1] for name, shape in shapes.items() if name.endswith("down_proj.weight")}
        shared_width = next((width for name, width in down.items() if "shared_expert" in name), 0)
        mixers = [name.removesuffix("A_log") for name in shapes if name.endswith(".A_log")]
        if not mixers:
            return cls(model.num_layers, model.num_layers, shared_width=shared_width)
        routers = [name for name in shapes if name.endswith(".gate.weight")]
        return cls(
            attention=sum(name.endswith(".o_proj.weight") for name in shapes),
            feed_forward=sum("expert" not in name for name in down) + len(routers),
            recurrent=len(mixers),
            recurrent_width=shapes.get(f"{mixers[0]}out_proj.weight", (2 * model.hidden_size,))[-1],
            shared_width=shared_width,
        )

    @property
    def total(self) -> int:
        return self.attention + self.feed_forward + self.recurrent


@dataclass(frozen=True)
class Census:
    """A model, counted once. A search through layouts would otherwise walk its tensors thousands of times."""

    model: ModelInfo
    blocks: Blocks
    layers: tuple[Part, ...]
    whole: Part
    largest_tensor: int  # in numbers
    _stages: dict[tuple[range, ...], set[Part]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        layers = [Part()] * model.num_layers
        whole = Part()
        for name, shape in model.weight_shapes.items():
            part = Part.of(name, shape)
            whole += part
            if (found := _LAYER.search(name)) and int(found[1]) < len(layers):
                layers[int(found[1])] += part
        return cls(model, Blocks.of(model), tuple(layers), whole, max(map(math.prod, model.weight_shapes.values())))

    @property
    def size(self) -> float:
        return self.whole.weights.share()

    @property
    def has_experts(self) -> bool:
        return self.whole.weights.experts > 0

    def stages(self, layers: Sequence[range]) -> set[Part]:
        """Return what pipeline stages hold, given their layers. The first has the embedding, and the last the head."""
        if len(layers) == 1:
            return {self.whole}
        if known := self._stages.get(tuple(layers)):
            return known
        vocabulary = Part(weights=Tally(dense=self.model.vocab_size * self.model.hidden_size))
        ends = [vocabulary, *[Part()] * (len(layers) - 2), vocabulary]
        parts = {sum(self.layers[each.start : each.stop], end) for each, end in zip(layers, ends, strict=True)}
        return self._stages.setdefault(tuple(layers), parts)
