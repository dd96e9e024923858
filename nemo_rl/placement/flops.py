"""The arithmetic that training a model takes, and the most that a GPU can do."""

from dataclasses import dataclass
from typing import Self

from nemo_rl.placement.census import Census

# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. The first entry that is part of a GPU's name applies.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


@dataclass(frozen=True)
class Flops:
    """The operations of a forward and a backward pass. What is recomputed counts once, and recurrent scans do not."""

    per_token: float
    per_target: float  # in the head
    per_pair: float  # of a token and one that it attends to

    @classmethod
    def of(cls, census: Census, trains_weights: bool) -> Self:
        """A product costs 2 operations for each weight, as much for its input's gradient, and as much for its own."""
        model = census.model
        per_weight = 6 if trains_weights else 4
        chosen = model.experts_per_token / (model.divisible.experts or 1)
        active = sum(layer.weights.dense + layer.weights.experts * chosen for layer in census.layers)
        counts = model.divisible
        query_width = model.kv_size * counts.attention_heads / counts.kv_heads if counts.kv_heads else model.hidden_size
        return cls(
            per_token=per_weight * active,
            per_target=per_weight * model.vocab_size * model.hidden_size,
            per_pair=12 * census.blocks.attention * query_width,
        )

    def total(self, tokens: int, targets: int, pairs: int) -> float:
        return tokens * self.per_token + targets * self.per_target + pairs * self.per_pair


def peak_flops(gpu_name: str) -> float | None:
    return next((1e12 * peak for name, peak in _PEAK_TFLOPS.items() if name in gpu_name), None)
