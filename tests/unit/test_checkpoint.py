import errno
import json

import pytest

from nemo_rl.checkpoint.identity import RunIdentity
from nemo_rl.checkpoint.store import Checkpoints, Progress, saved_steps
from nemo_rl.config.schema import CheckpointingConfig
from nemo_rl.errors import ComponentError, InputError

RUN = RunIdentity("run", {}, {})


async def save(checkpoints, progress):
    with checkpoints.writing(progress.step) as folder:
        (folder / "weights").write_text("whole")
    await checkpoints.publish(progress, RUN)


def reopen(folder, **settings):
    return Checkpoints(CheckpointingConfig(checkpoint_dir=str(folder), **settings))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"keep_top_k": 1}, [2, 5]),
        ({"keep_top_k": 2}, [2, 3, 5]),
        ({"keep_top_k": 1, "higher_is_better": False}, [1, 5]),
        ({"keep_top_k": 2, "metric_name": None}, [4, 5]),
        ({"keep_top_k": None}, [1, 2, 3, 4, 5]),
    ],
)
async def test_the_best_and_the_latest_survive_across_resumes(tmp_path, settings, kept):
    for step, accuracy in enumerate([0.1, 0.9, 0.5, float("nan"), 0.2], start=1):
        await save(reopen(tmp_path, **settings), Progress(step, metrics={"validation/accuracy": accuracy}))
    assert saved_steps(tmp_path) == kept


async def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path):
    checkpoints = reopen(tmp_path, keep_top_k=1)
    await save(checkpoints, Progress(1, 7, [5]))
    with pytest.raises(ComponentError, match=r"checkpoint: .*No space left"), checkpoints.writing(2) as folder:
        (folder / "weights").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.name for path in tmp_path.iterdir()] == ["step_1"]
    assert reopen(tmp_path).start == Progress(1, 7, [5])


@pytest.mark.parametrize(
    ("state", "message"), [({"format_version": 3}, "format version 3.*Upgrade"), ([], "not a checkpoint of ours")]
)
def test_a_newer_or_foreign_checkpoint_is_refused(tmp_path, state, message):
    (tmp_path / "step_3").mkdir()
    (tmp_path / "step_3/state.json").write_text(json.dumps(state))
    with pytest.raises(InputError, match=message):
        reopen(tmp_path)


async def test_a_metric_that_the_run_does_not_have_draws_a_warning(tmp_path, caplog):
    await save(reopen(tmp_path), Progress(1, metrics={"train/reward": 1.0}))
    assert not caplog.text
    await save(reopen(tmp_path, metric_name="train:rewrad"), Progress(2, metrics={"train/reward": 1.0}))
    assert "no train/rewrad" in caplog.text
