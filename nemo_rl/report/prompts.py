"""The account of every prompt, from `prompts.jsonl`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nemo_rl.report.curves import bars
from nemo_rl.report.reader import EndingRecord, PromptsRecord, RunReader, Settings
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.tracking.account import FATES, Fate
from nemo_rl.tracking.files import PROMPTS
from nemo_rl.types import Json

MAX_LISTED = 500  # prompts of each fate


def read_account(reader: RunReader, settings: Settings, last_step: int, ending: EndingRecord | None) -> Json | None:
    """Counts the prompts of each fate, and lists the latest of those that were not trained."""
    records = [record for record in reader.steps(PROMPTS, PromptsRecord) if record.step <= last_step]
    if ending and ending.prompts and ending.prompts.step > last_step:
        records.append(ending.prompts)  # the step whose failures ended the run
    if not records:
        return None
    latest = records[-1]
    counts = {str(fate): np.array([len(getattr(record, fate)) for record in records], float) for fate in FATES}
    totals = {fate: int(count.sum()) for fate, count in counts.items()}
    totals["pending"] = len(latest.pending_groups)
    epochs = settings.max_num_epochs or 1
    not_started = max(latest.rows * epochs - latest.dealt, 0) if latest.not_started is None else latest.not_started
    return {
        "rows": latest.rows,
        "epochs": epochs,
        "totals": totals,
        "unlogged": latest.dealt - sum(totals.values()),  # dealt before a resume into this folder
        "not_started": not_started,
        "trained_rows": len({row for record in records for row in record.trained}),
        "zero_advantage": sum(record.zero_advantage for record in records),
        "episodes": sum((Counter(record.episodes) for record in records), Counter[str]()),
        "by_step": bars([record.step for record in records], counts),
        "listed": {
            "failed": _latest_rows(records, "failed"),
            "filtered": _latest_rows(records, "filtered"),
            "pending": [(row, None) for row in _pending_rows(latest, settings)],
        },
    }


def _latest_rows(records: Sequence[PromptsRecord], fate: Fate) -> list[tuple[int, int]]:
    """Returns the last prompts that had this fate, as (row, step)."""
    return [(row, record.step) for record in records for row in getattr(record, fate)][-MAX_LISTED:]


def _pending_rows(record: PromptsRecord, settings: Settings) -> list[int]:
    """Gives the pending groups' rows. In logs of version 0.1.0, they follow from the order of the data."""
    if record.pending_rows is not None:
        return record.pending_rows[:MAX_LISTED]
    if settings.seed is None or settings.shuffle is None:
        return []
    groups = record.pending_groups[:MAX_LISTED]
    seed = settings.seed if settings.shuffle else None
    sampler = PromptSampler(record.rows, settings.max_num_epochs or 1, seed, record.dealt, groups)
    return [row for _, row in (sampler.draw() for _ in groups)]
