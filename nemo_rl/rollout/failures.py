"""Tells a broken environment, which ends the run, from one bad row, which does not."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from nemo_rl.types import Group, MostlyFailedError, Phase

# A step may hold one group of a dataset, so two bad rows in a row would be too little to tell it by.
_BAD_GROUPS_OF_A_DATASET = 10


class FailureGuard:
    """Ends the run when most rollouts fail, on several rows, in one step or in steps that follow each other.

    Each dataset of a mix is also watched by itself: its reward may be broken while the others carry the run.
    """

    def __init__(self, source_row: Callable[[int], int] = int, has_one_row: bool = False) -> None:
        """`source_row` gives the copies of a repeated row one number. Data that `has_one_row` cannot do without it."""
        self._source_row = source_row
        self._limit = 1 if has_one_row else 2
        # The rows of the bad groups, by id, since the last check at which most rollouts had a result.
        self._bad: dict[int, int] = {}
        self._bad_by_dataset: dict[str, dict[int, int]] = defaultdict(dict)

    def check(self, groups: Sequence[Group], phase: Phase, step: int) -> None:
        """Raise an error, with the first failure's own message, if these groups show a broken environment."""
        what = f"step {step}" if phase == "train" else f"the validation at step {step}"
        if self._is_broken(groups, self._bad, least_groups=1):
            raise MostlyFailedError(_describe(groups, what), phase, step, groups)
        for dataset in dict.fromkeys(group.dataset for group in groups if group.dataset):
            own = [group for group in groups if group.dataset == dataset]
            if self._is_broken(own, self._bad_by_dataset[dataset], _BAD_GROUPS_OF_A_DATASET):
                raise MostlyFailedError(_describe(own, f"the dataset {dataset} in {what}"), phase, step, groups)

    def _is_broken(self, groups: Sequence[Group], bad: dict[int, int], least_groups: int) -> bool:
        """Bring `bad` up to date, and say whether it is now enough to blame the environment."""
        if not _mostly_failed(groups):
            bad.clear()
            return False
        bad.update({group.id: self._source_row(group.row) for group in groups if _mostly_failed([group])})
        return len(bad) >= least_groups and len(set(bad.values())) >= self._limit


def _mostly_failed(groups: Sequence[Group]) -> bool:
    statuses = [episode.status for group in groups for episode in group.episodes]
    return 2 * statuses.count("failed") > len(statuses)


def _describe(groups: Sequence[Group], what: str) -> str:
    total = sum(len(group.episodes) for group in groups)
    failed = [(group.row, episode) for group in groups for episode in group.episodes if episode.status == "failed"]
    row, episode = failed[0]
    return f"{len(failed)} of {total} rollouts of {what} failed. Row {row}: {episode.error}"
