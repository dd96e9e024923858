"""What became of a step's prompts: one line of `prompts.jsonl`, which is written however rollouts are thinned."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Protocol

from nemo_rl.types import Group, Json

type Fate = Literal["trained", "filtered", "failed"]
FATES: tuple[Fate, ...] = ("trained", "filtered", "failed")


class SamplerProgress(Protocol):
    """What the account reads of the `PromptSampler`."""

    @property
    def dealt(self) -> int: ...

    @property
    def not_started(self) -> int: ...

    @property
    def pending(self) -> list[int]: ...

    @property
    def pending_rows(self) -> list[int]: ...


def step_account(groups: Sequence[Group], num_rows: int, sampler: SamplerProgress) -> Json:
    """Sorts a step's groups by their fate, and notes how far through the data the run is."""
    by_fate: dict[Fate, list[Group]] = {fate: [] for fate in FATES}
    for group in sorted(groups, key=lambda group: group.id):
        by_fate[_fate(group)].append(group)
    return {
        "rows": num_rows,
        "dealt": sampler.dealt,
        **{fate: [group.row for group in by_fate[fate]] for fate in FATES},
        "pending_groups": sampler.pending,
        "pending_rows": sampler.pending_rows,
        "not_started": sampler.not_started,
        "zero_advantage": len([group for group in by_fate["trained"] if not _has_advantage(group)]),
        "episodes": Counter(episode.status for group in groups for episode in group.episodes),
    }


def failed_step_account(groups: Sequence[Group], num_rows: int, sampler: SamplerProgress) -> Json:
    """Accounts for a step whose failures ended the run. The groups that were not to blame are still pending."""
    failed = {group.id: group.row for group in groups if _is_to_blame(group)}
    rows = zip(sampler.pending, sampler.pending_rows, strict=True)
    pending = {group_id: row for group_id, row in rows if group_id not in failed}
    return step_account(groups, num_rows, sampler) | {
        "failed": [row for _, row in sorted(failed.items())],
        "filtered": [],
        "pending_groups": list(pending),
        "pending_rows": list(pending.values()),
    }


def _is_to_blame(group: Group) -> bool:
    failures = [episode for episode in group.episodes if episode.status == "failed"]
    return _fate(group) == "failed" or 2 * len(failures) > len(group.episodes)


def _fate(group: Group) -> Fate:
    if any(episode.advantage is not None and episode.num_sampled for episode in group.episodes):
        return "trained"
    survivors = [episode for episode in group.episodes if episode.status != "failed"]
    return "failed" if len(survivors) < 2 else "filtered"


def _has_advantage(group: Group) -> bool:
    return any(episode.has_advantage for episode in group.episodes)
