"""Rests the rows that are always or never solved, since their groups teach nothing, and tries them again later."""

import base64
import zlib
from collections.abc import Callable

import numpy as np

from nemo_rl.config.schema.data import CurriculumConfig
from nemo_rl.types import Group


class Curriculum:
    """Keeps two counts for each row: its one-sided groups in a row, and how often it is still to be passed over."""

    def __init__(
        self, config: CurriculumConfig, rows: int, source_row: Callable[[int], int] = int, saved: str = ""
    ) -> None:
        """`source_row` gives the copies of a repeated row one number. `saved` is an earlier `state`."""
        self._config = config
        self._source_row = source_row
        self._counts = np.zeros((2, rows), np.uint8)
        if saved:
            self._counts[:] = np.frombuffer(zlib.decompress(base64.b64decode(saved)), np.uint8).reshape(2, rows)
        self._streaks, self._rests = self._counts

    @property
    def state(self) -> str:
        """The counts as text. It is taken at every step, and a list of a million numbers would be slow."""
        return base64.b64encode(zlib.compress(self._counts.tobytes(), level=1)).decode()

    @property
    def num_resting(self) -> int:
        return int(np.count_nonzero(self._rests))

    def passes_over(self, row: int) -> bool:
        """Say whether a row whose turn has come is resting. That uses up one turn of its rest."""
        row = self._source_row(row)
        if not self._rests[row]:
            return False
        self._rests[row] -= 1
        return True

    def learn(self, group: Group) -> None:
        """Count a finished group. One with fewer than two rewards says nothing of its row."""
        rewards = [
            each.env_reward for each in group.episodes if each.env_reward is not None and each.left_out != "masked"
        ]
        if len(rewards) < 2:
            return
        row = self._source_row(group.row)
        patience = self._config.patience
        streak = min(int(self._streaks[row]) + 1, patience) if self._is_one_sided(rewards) else 0
        self._streaks[row] = streak
        self._rests[row] = self._config.rest_passes if streak == patience else 0

    def _is_one_sided(self, rewards: list[float]) -> bool:
        solved = self._config.solved_reward
        if solved is None:
            return min(rewards) == max(rewards)
        return min(rewards) >= solved or max(rewards) < solved
