"""Keeps each run's logs apart in a `logger.log_dir` that several runs use, one after the other."""

import itertools
import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from nemo_rl.checkpoint.store import Progress, read_saved_config, saved_steps
from nemo_rl.tracking.files import METRICS, OF_ONE_RUN, OF_SERVICES, ROLLOUTS, RUN_ID, read_steps

log = logging.getLogger(__name__)

_EARLIER = "earlier"


def claim_run_folder(folder: Path, run_id: str, start: Progress) -> None:
    """Move another run's logs into `earlier/`, and bring this run's own back from there. Nothing is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    if not _holds_run(folder, run_id, start):
        if (folder / METRICS).exists() or (folder / ROLLOUTS).exists():
            aside = _new_earlier_folder(folder)
            _move_logs(folder, aside)
            log.info("%s held the logs of another run, which are now in %s.", folder, aside)
        _bring_back(folder, run_id, start)
    (folder / RUN_ID).write_text(run_id)


def keep_logs_of_original(folder: Path, checkpoint_dir: Path) -> None:
    """If this run goes on from a copy of the checkpoints that the logs belong to, keep a copy of those logs."""
    config = read_saved_config(folder)
    if config is None:
        return
    original = Path(config.checkpointing.checkpoint_dir).expanduser()
    if original.resolve() == checkpoint_dir.resolve() or not saved_steps(original):
        return
    aside = _new_earlier_folder(folder)
    for name in OF_ONE_RUN:
        with suppress(FileNotFoundError):
            if name in OF_SERVICES:  # W&B's run and MLflow's stay with the original.
                (folder / name).rename(aside / name)
            elif (folder / name).is_dir():
                shutil.copytree(folder / name, aside / name)
            else:
                shutil.copy2(folder / name, aside / name)
    log.info("This run branches off the one in %s, whose logs are kept in %s.", original, aside)


def _holds_run(folder: Path, run_id: str, start: Progress) -> bool:
    """Say whether a folder's logs are those of the run that resumes at `start`.

    A checkpoint has its step's metrics, timings included. Where the logs have that step, those decide: they also
    tell apart the runs of the first release, which have no id, and two that went on from copies of one checkpoint.
    """
    if start.metrics:
        for logged in read_steps(folder / METRICS):
            if logged["step"] == start.step:
                return all(logged.get(name) == value for name, value in start.metrics.items())
    return (folder / RUN_ID).is_file() and (folder / RUN_ID).read_text().strip() == run_id


def _bring_back(folder: Path, run_id: str, start: Progress) -> None:
    for earlier in sorted(folder.glob(f"{_EARLIER}/*/"), reverse=True):
        if _holds_run(earlier, run_id, start):
            _move_logs(earlier, folder)
            with suppress(OSError):  # The user has put something else there.
                earlier.rmdir()
            return


def _move_logs(source: Path, target: Path) -> None:
    for name in OF_ONE_RUN:
        with suppress(FileNotFoundError):
            (source / name).rename(target / name)


def _new_earlier_folder(folder: Path) -> Path:
    now = time.strftime("%Y%m%d-%H%M%S")
    candidates = (folder / _EARLIER / f"{now}-{number}" for number in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir(parents=True)
    return aside
