"""The order of the data. Each row has one turn in each pass over its dataset."""

from collections.abc import Sequence

import numpy as np

from nemo_rl.data.mix import Mix
from nemo_rl.rollout.curriculum import Curriculum
from nemo_rl.types import Group, SamplerState


class _Passes:
    """The rows of one dataset, pass after pass. A turn is an index in all the passes laid end to end."""

    def __init__(self, rows: range, seed: int | None, salt: Sequence[int]) -> None:
        self._rows = rows
        self._seed = seed
        self._salt = salt
        self._shuffled_pass: int | None = None
        self._shuffled = np.arange(0)

    def row_at(self, turn: int) -> int:
        number, index = divmod(turn, len(self._rows))
        if self._seed is None:
            return self._rows[index]
        if self._shuffled_pass != number:
            self._shuffled_pass = number
            random = np.random.RandomState([self._seed % 2**32, number, *self._salt])
            self._shuffled = random.permutation(len(self._rows))
        return self._rows[self._shuffled[index]]


class PromptSampler:
    """Gives each new group its id and its row. A group's id is the number of groups that were drawn before it."""

    def __init__(
        self,
        rows: int | Mix,
        epochs: int,
        seed: int | None,
        dealt: int = 0,
        pending: Sequence[int] = (),
        state: SamplerState | None = None,
        curriculum: Curriculum | None = None,
    ) -> None:
        """With no `seed`, the rows stay in file order. `dealt`, `pending` and `state` are a checkpoint's."""
        self.dealt = dealt  # how many groups have been drawn
        self._mix = rows if isinstance(rows, Mix) else Mix([rows])
        self._passes = _passes_of(self._mix.sizes, seed)
        self._ends = [size * epochs for size in self._mix.sizes]
        self._curriculum = curriculum
        if state is None:  # A new run; or one of version 0.1.0, in which a group's id is its turn.
            state = SamplerState(dealt, [dealt] * len(self._ends), [(0, group_id) for group_id in pending])
        self._places = state.places
        self._turns = list(state.turns)
        self._pending = dict(zip(pending, state.pending, strict=True))
        self._to_repeat = list(pending)
        if len(self._ends) == 1:  # `epochs` may be fewer than it was.
            self._to_repeat = [each for each, (_, turn) in self._pending.items() if turn < self._ends[0]]
        self._look_ahead()

    @property
    def left(self) -> int:
        """The most groups that can still be drawn. It is 0 only if none can, but a curriculum may pass over some."""
        return len(self._to_repeat) + self.not_started

    @property
    def not_started(self) -> int:
        unseen = [max(end - turn, 0) for end, turn in zip(self._ends, self._turns, strict=True)]
        return self._mix.places_until(unseen, self._places)

    @property
    def pending(self) -> list[int]:
        """The ids of the groups that have been drawn, and that no step has used yet."""
        return list(self._pending)

    @property
    def pending_rows(self) -> list[int]:
        return [self._passes[dataset].row_at(turn) for dataset, turn in self._pending.values()]

    @property
    def state(self) -> SamplerState:
        counts = self._curriculum.state if self._curriculum else ""
        return SamplerState(self._places, tuple(self._turns), tuple(self._pending.values()), counts)

    @property
    def metrics(self) -> dict[str, float]:
        if not self._curriculum:
            return {}
        passed_over = sum(self._turns) - self.dealt
        return {"curriculum/resting_rows": self._curriculum.num_resting, "curriculum/groups_saved": passed_over}

    def draw(self, replacing: int | None = None) -> tuple[int, int]:
        """Return the next group's id and row. The groups that were pending at a checkpoint come first.

        A group that is `replacing` a pending one comes from the same dataset, so that the step keeps its shares.
        """
        wanted = None if replacing is None else self._pending[replacing][0]
        group_id = next((each for each in self._to_repeat if wanted in (None, self._pending[each][0])), None)
        if group_id is None:
            group_id = self._draw_from(self._take_place() if wanted is None else wanted)
        else:
            self._to_repeat.remove(group_id)
        dataset, turn = self._pending[group_id]
        return group_id, self._passes[dataset].row_at(turn)

    def mark_used(self, groups: Sequence[Group]) -> None:
        """Take note of all of a step's groups at once, so that the order in which they finished changes nothing."""
        for group in sorted(groups, key=lambda group: group.id):
            del self._pending[group.id]
            if self._curriculum:
                self._curriculum.learn(group)
        self._look_ahead()

    def _take_place(self) -> int:
        self._places += 1
        return self._mix.dataset_at(self._places - 1)

    def _draw_from(self, dataset: int) -> int:
        while self._passes_over_next(dataset):
            self._turns[dataset] += 1
        group_id = self.dealt
        self.dealt += 1
        self._pending[group_id] = (dataset, self._turns[dataset])
        self._turns[dataset] += 1
        self._look_ahead()
        return group_id

    def _look_ahead(self) -> None:
        """Pass over the resting rows that come next, so that `left` is 0 if the data ends in them."""
        for dataset, end in enumerate(self._ends):
            while self._turns[dataset] < end and self._passes_over_next(dataset):
                self._turns[dataset] += 1

    def _passes_over_next(self, dataset: int) -> bool:
        if not self._curriculum:
            return False
        return self._curriculum.passes_over(self._passes[dataset].row_at(self._turns[dataset]))


def _passes_of(sizes: Sequence[int], seed: int | None) -> list[_Passes]:
    """Give each dataset its rows and an order of its own. The first has no salt, as in version 0.1.0."""
    passes = []
    start = 0
    for dataset, size in enumerate(sizes):
        passes.append(_Passes(range(start, start + size), seed, salt=[dataset] if dataset else []))
        start += size
    return passes
