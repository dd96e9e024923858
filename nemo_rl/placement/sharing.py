"""Divides one GPU between a training rank, engine replicas and a judge."""

from dataclasses import dataclass
from enum import Enum, auto

from nemo_rl.placement.memory import FEWEST_TOKENS, EngineMemory, TrainerMemory

_MOST_TOKENS = 65536  # in a micro-batch
_USABLE_SHARE = 0.95
_USABLE_SHARE_IF_SHORT = 0.98


class Sharing(Enum):
    APART = auto()  # Trainer and engines have GPUs of their own.
    TOGETHER = auto()  # Both stay in memory.
    TURNS = auto()  # Each moves to the host while the other works.
    TURNS_IN_PLACE = auto()  # So do the engines, but the trainer gives up only its gradients.

    @property
    def takes_turns(self) -> bool:
        return self in (Sharing.TURNS, Sharing.TURNS_IN_PLACE)


@dataclass(frozen=True)
class GpuMemory:
    """A cache, here, is each replica's KV cache, in bytes."""

    budget: int
    sharing: Sharing
    trainer: TrainerMemory
    engine: EngineMemory
    replicas: int = 1
    asked_bytes: int | None = None  # what the user gives all replicas together
    judge_bytes: int = 0

    @property
    def least(self) -> int:
        """The peak with the smallest micro-batch and cache that can work."""
        return self.peak(0, self._asked_cache or self.engine.least_cache)

    @property
    def enough(self) -> int:
        """The peak with a micro-batch and a cache that are large enough to be quick."""
        return self.peak(self.trainer.fewest_tokens, self._asked_cache or self._fair_cache)

    @property
    def is_roomy(self) -> bool:
        return self.enough <= self._usable

    def peak(self, micro_batch_tokens: int, cache: int, kept_logits: int = 0) -> int:
        """Return the most that any GPU holds: in training, in generation, or while weights are sent."""
        training = self.trainer.peak(micro_batch_tokens) + kept_logits + self.beside_trainer(cache)
        generating = self.engine_bytes(cache) + self._beside_engines
        sending = self.trainer.at_rest + self.replicas * (self.engine.weights + self.engine.asleep) + self.judge_bytes
        return max(training, generating, sending if self.sharing.takes_turns else 0)

    def engine_bytes(self, cache: int) -> int:
        return self.replicas * (self.engine.loaded + cache)

    def beside_trainer(self, cache: int) -> int:
        """Return what others keep on a GPU while it trains."""
        if self.sharing is Sharing.APART:
            return 0
        engines = self.replicas * self.engine.asleep if self.sharing.takes_turns else self.engine_bytes(cache)
        return engines + self.judge_bytes

    def cache_bytes(self) -> int:
        if self._asked_cache:
            return self._asked_cache
        room = self._to_fill - self.engine_bytes(cache=0) - self._beside_engines
        if self.sharing is Sharing.TOGETHER:  # Beyond a fair cache, a third is left for larger micro-batches.
            room -= self.trainer.peak(self.trainer.fewest_tokens) - self.trainer.at_rest
            room = min(max(room * 2 // 3, self.replicas * self._fair_cache), room)
        return max(min(self.engine.wanted_cache, room) // self.replicas, self.engine.least_cache)

    def micro_batch_tokens(self, cache: int) -> int:
        trainer = self.trainer
        room = self._to_fill - trainer.at_rest - trainer.gradients - self.beside_trainer(cache)
        tokens = min(room // trainer.per_token, trainer.useful_tokens)
        return min(max(tokens, min(FEWEST_TOKENS, trainer.longest_tokens), 1), _MOST_TOKENS)

    def kept_logits(self, micro_batch_tokens: int, cache: int) -> int:
        """Return what the head keeps for the backward pass: all its logits if there is room to spare, or else none."""
        wanted = self.trainer.kept_logits(micro_batch_tokens)
        spare = self._usable - self.trainer.peak(micro_batch_tokens) - self.beside_trainer(cache)
        return wanted if wanted <= spare else 0

    @property
    def _fair_cache(self) -> int:
        return max(min(self.engine.wanted_cache, self.budget // 8) // self.replicas, self.engine.least_cache)

    @property
    def _asked_cache(self) -> int | None:
        if not self.asked_bytes:
            return None
        engines = min(self.asked_bytes, self._usable - self._beside_engines)
        return max(engines // self.replicas - self.engine.loaded, self.engine.least_cache)

    @property
    def _beside_engines(self) -> int:
        trainer = {Sharing.APART: 0, Sharing.TURNS: self.trainer.fixed}.get(self.sharing, self.trainer.at_rest)
        return trainer + self.judge_bytes

    @property
    def _to_fill(self) -> int:
        return self._usable if self.is_roomy else int(self.budget * _USABLE_SHARE_IF_SHORT)

    @property
    def _usable(self) -> int:
        return int(self.budget * _USABLE_SHARE)
