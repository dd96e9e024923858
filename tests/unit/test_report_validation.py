"""Validation's episodes, the reward's parts and the verifier's result: in the run folder, and in the report's data."""

import json

import pytest

from nemo_rl import report
from tests.rig.runs import episode, lines, record_run, reported, right_and_wrong, validate_two_datasets


async def test_a_record_has_the_text_the_parts_and_the_result_without_secrets(tmp_path):
    info = {"calls": [{"url": "http://me:pw@judge/v1", "api_key": "abc"}], "hunter2-key!": "\ud83d", "tries": 2}
    said = episode(1.0, text="it is hunter2-key", rewards={"right": 1.0}, info=info)
    settings = {"policy.generation.gateway.token": "hunter2-key"}
    await record_run(tmp_path, 1, settings, play=lambda row: (said, *right_and_wrong(row)))
    record = lines(tmp_path / "rollouts/step_1.jsonl")[0]
    assert (record["text"], record["rewards"]) == ("it is ***", {"right": 1})
    assert record["info"] == {
        "calls": [{"url": "http://***@judge/v1", "api_key": "***"}],
        "***!": r"\ud83d",
        "tries": 2,
    }


async def test_a_resume_forgets_the_validations_past_its_checkpoint_and_a_new_run_all(tmp_path):
    def saved(folder):
        return sorted(path.stem for path in folder.glob("validation/*"))

    await record_run(tmp_path, 3, validate=validate_two_datasets)
    assert [each["dataset"] for each in lines(tmp_path / "validation/step_3.jsonl")] == ["sums"] * 8 + ["words"] * 8
    await record_run(tmp_path, 2, resumed=1)
    assert saved(tmp_path) == ["step_1"]
    await record_run(tmp_path, 1, {"logger.rollout_period": 0}, validate=validate_two_datasets)
    assert (saved(tmp_path), saved(*tmp_path.glob("earlier/*"))) == ([], ["step_1"])


async def test_the_console_gives_each_datasets_score(tmp_path, capsys):
    await record_run(tmp_path, 1, validate=validate_two_datasets)
    assert "  sums: 0.125 (standard error 0.125) on 4 rows" in capsys.readouterr().out


async def test_the_page_has_a_plot_for_each_part_and_dataset_with_its_error(tmp_path):
    def play(row):
        return episode(1.0, rewards={"accuracy": 1.0}), episode(0.0)

    run = reported(await record_run(tmp_path / "run", 2, play=play, validate=validate_two_datasets))
    assert [title for _, title in run["titles"]] == ["Part: accuracy", "Validation: sums", "Validation: words"]
    curve = run["curves"]["validation/sums/accuracy"]
    assert (curve["low"][0], curve["mean"][0], curve["high"][0]) == (0, 0.125, 0.25)
    assert [run["scores"][end]["scores"]["sums/pass@2"] for end in ("first", "last")] == [0.25, 0.5]


async def test_a_validation_too_large_for_the_page_gives_the_same_rows_of_every_step_and_dataset(tmp_path, monkeypatch):
    folder = await record_run(tmp_path / "run", 3, validate=validate_two_datasets)
    monkeypatch.setattr(report, "ROLLOUT_BYTES", sum(path.stat().st_size for path in folder.glob("validation/*")) - 1)
    validation = reported(folder)["rollouts"]["validation"]
    assert [sorted({each["row"] for each in step["episodes"]}) for step in validation["steps"]] == [[0, 2, 4, 6]] * 3
    [alone] = reported(folder, steps="2")["rollouts"]["validation"]["steps"]
    assert (alone["step"], len(alone["episodes"])) == (2, 16)


@pytest.mark.parametrize("change", [{"info": [1]}, {"rewards": {"right": "yes"}}, {"text": 4}])
async def test_a_damaged_validation_line_is_named_and_the_rest_are_shown(tmp_path, change):
    path = await record_run(tmp_path / "run", 1, validate=validate_two_datasets) / "validation/step_1.jsonl"
    first, second, *others = lines(path)
    edited = [first | change, second | {"info": {"big": {"number": 10**30}}}, *others]
    path.write_text("".join(json.dumps(record) + "\n" for record in edited))
    run = reported(tmp_path / "run")
    assert run["damaged_lines"][0].startswith(f"validation/step_1.jsonl, line 1: {next(iter(change))}")
    episodes = run["rollouts"]["validation"]["steps"][0]["episodes"]
    assert (len(episodes), episodes[0]["info"]) == (15, [["big.number", str(10**30)]])
