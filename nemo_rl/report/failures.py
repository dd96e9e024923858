"""Why rollouts failed, from `failures.jsonl`, which holds every failure however the rollouts are thinned."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from nemo_rl.errors import abridged
from nemo_rl.report.curves import Curve
from nemo_rl.report.reader import FailureRecord, RolloutRecord, RunReader
from nemo_rl.tracking.files import FAILURES, rollout_name
from nemo_rl.types import Json

MAX_ERRORS = 200  # different ones
MAX_ERROR_CHARACTERS = 4000
MAX_PLACES = 20  # listed for each error
MAX_SEARCHED_STEPS = 200


@dataclass
class _ErrorTally:
    """Where and how often one error occurred."""

    error: str
    phase: str
    first_step: int
    last_step: int
    episodes: int = 0
    places: list[tuple[int, int]] = field(default_factory=list)  # the first few, as (row, step)
    num_places: int = 0

    def add(self, record: FailureRecord) -> None:
        self.first_step = min(self.first_step, record.step)
        self.last_step = max(self.last_step, record.step)
        self.episodes += record.count
        self.num_places += 1
        if len(self.places) < MAX_PLACES:
            self.places.append((record.row, record.step))


def read_failures(reader: RunReader, curves: Mapping[str, Curve]) -> Json:
    """Counts the failed episodes of each phase, and returns the most frequent errors; in a tie, the latest."""
    counted = _failures_in_metrics(curves)
    explained: Counter[tuple[str, int]] = Counter()
    tallies: dict[tuple[str, str], _ErrorTally] = {}
    for record in _failure_records(reader, [step for phase, step in counted if phase == "train"]):
        error = readable_error(record.error)
        tally = tallies.setdefault((record.phase, error), _ErrorTally(error, record.phase, record.step, record.step))
        tally.add(record)
        explained[record.phase, record.step] += record.count

    totals: Counter[str] = Counter()
    for (phase, _), count in (counted | explained).items():  # The step that ended a run has no metrics.
        totals[phase] += count
    ranked = sorted(tallies.values(), key=lambda tally: (tally.episodes, tally.last_step), reverse=True)
    return {
        "totals": totals,
        "unexplained": (counted - explained).total(),
        "num_errors": len(ranked),
        "errors": [asdict(tally) for tally in ranked[:MAX_ERRORS]],
    }


def readable_error(error: str) -> str:
    return abridged(error, MAX_ERROR_CHARACTERS)


def _failures_in_metrics(curves: Mapping[str, Curve]) -> Counter[tuple[str, int]]:
    """Returns the number of failed episodes by phase and step."""
    counts: Counter[tuple[str, int]] = Counter()
    for phase in ("train", "validation"):
        for step, count in curves.get(f"{phase}/num_failed", Curve()).by_step().items():
            if 0 < count < 2**32:  # neither NaN nor absurd
                counts[phase, step] = int(count)
    return counts


def _failure_records(reader: RunReader, failing_steps: Sequence[int]) -> Iterator[FailureRecord]:
    """Yields the records of `failures.jsonl`. The first release wrote none, so its steps' rollouts are searched."""
    recorded_steps = set()
    for record in reader.records(FAILURES, FailureRecord):
        if record.phase == "train":
            recorded_steps.add(record.step)
        yield record
    unrecorded = [step for step in failing_steps if step not in recorded_steps]
    on_disk = [step for step in unrecorded if (reader.folder / rollout_name(step)).exists()]
    for step in on_disk[-MAX_SEARCHED_STEPS:]:
        episodes = reader.records(rollout_name(step), RolloutRecord, lambda text: '"failed"' in text)
        errors = Counter((episode.row, episode.error or "") for episode in episodes if episode.status == "failed")
        for (row, error), count in errors.items():
            yield FailureRecord(step=step, phase="train", row=row, count=count, error=error)
