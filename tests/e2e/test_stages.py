"""`nemo_rl.train` with rows and a callback, and a second stage from its checkpoint."""

import pytest

import nemo_rl
from nemo_rl.checkpoint.store import saved_steps
from tests.rig.launch import Experiment


def test_a_callback_sees_each_step_and_stops_a_run_on_rows_in_memory_which_then_resumes(tmp_path, tiny_model, caplog):
    run = Experiment(tmp_path, tiny_model, {"data.train.data_path": None, "grpo.val_at_start": True})
    rows = [{"prompt": f"Row {n}"} for n in range(6)]
    seen = []

    def train(callback):
        return nemo_rl.train("grpo", run.overrides(), data=rows, validation_data=rows[:2], callback=callback)

    def stop_at_1(metrics):
        seen.append(metrics)
        return metrics["step"] == 1

    def fail_at_2(metrics):
        raise KeyError(metrics["step"])

    result = train(stop_at_1)
    assert seen == result.metrics and [line["step"] for line in seen] == [0, 1]
    assert result.checkpoint == run.saves / "step_1"
    with pytest.raises(KeyError, match="2"):
        train(fail_at_2)
    assert saved_steps(run.saves) == [1, 2]
    assert "differ" not in caplog.text
    assert len({group[0]["row"] for step in (1, 2) for group in run.groups(step)}) == 4
