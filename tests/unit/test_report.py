"""What the report's page is given. tests/e2e/test_report_browser.py tests what it shows."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from nemo_rl import report
from nemo_rl.errors import InputError
from nemo_rl.report import write_report
from nemo_rl.types import TurnAdvantage
from tests.rig.runs import FAILED, episode, lines, record_run, report_data, reported, right_and_wrong


def texts(shown):
    return ["".join(turn["tokens"]) for segment in shown["segments"] for turn in segment]


@pytest.mark.parametrize("name", ["missing", "empty", "file", "checkpoint"])
async def test_a_folder_that_is_no_run_is_refused(tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/config.yaml").touch()
    with pytest.raises(InputError, match=f"{name} is not a run folder"):
        write_report([await record_run(tmp_path / "run", 1), tmp_path / name], tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


async def test_an_unwritable_output_and_a_damaged_run_are_input_errors(tmp_path):
    run = await record_run(tmp_path / "run", 1)
    with pytest.raises(InputError, match="cannot write"):
        write_report([run], tmp_path)
    (run / "config.yaml").write_text("a: [")
    with pytest.raises(InputError, match="cannot read the run in"):
        write_report([run], tmp_path / "report.html")


async def test_a_copied_run_is_decoded_without_torch_or_the_model(tmp_path):
    shutil.move(await record_run(tmp_path / "run", 1, {"data.shuffle": False}), tmp_path / "copy")
    code = f"""if True:
        import pathlib, sys, nemo_rl.report
        folder = pathlib.Path({str(tmp_path)!r})
        nemo_rl.report.write_report([folder / "copy"], folder / "report.html")
        print([name for name in ("torch", "transformers", "ray") if name in sys.modules])"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout == b"[]\n"
    [run] = report_data(tmp_path / "report.html")
    assert texts(run["rollouts"]["steps"][0]["episodes"][0]) == ["row 0?", "right"]


async def test_runs_of_the_same_name_are_told_apart(tmp_path):
    first, second = [await record_run(tmp_path / name / "run", steps) for name, steps in (("a", 1), ("b", 2))]
    assert [(run["name"], run["last_step"]) for run in reported(first, second, first)] == [("a/run", 1), ("b/run", 2)]


async def test_a_live_run_is_reported_as_of_its_last_whole_step(tmp_path):
    run = await record_run(tmp_path / "run", 3)
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-40])
    data = reported(run)
    assert data["curves"]["train/reward"]["steps"] == [step["step"] for step in data["rollouts"]["steps"]] == [1, 2]
    assert data["account"]["totals"]["trained"] == 4


async def test_time_is_split_into_phases_that_add_up(tmp_path):
    validation = {"timing/validation/total_validation_time": 7.0}
    times = reported(await record_run(tmp_path / "run", 3, extra=lambda step: validation if step == 2 else {}))["times"]
    assert times["totals"] == {
        "generation": 18,
        "policy_training": 7.5,
        "weight_sync": 3,
        "other": 1.5,
        "validation": 7,
    }
    assert times["parts"]["validation"] == [0, 7, 0]


async def test_training_that_overlaps_generation_is_not_counted_twice(tmp_path):
    seconds = {"total_step_time": 20, "generation": 18.5, "policy_training": 8.5, "weight_sync": 0.5}
    overlapped = {f"timing/train/{name}": value for name, value in seconds.items()}
    totals = reported(await record_run(tmp_path / "run", 1, extra=lambda step: overlapped))["times"]["totals"]
    assert totals == {"generation": 11, "policy_training": 8.5, "weight_sync": 0.5, "other": 0, "validation": 0}


async def test_the_account_is_whole_without_rollout_files(tmp_path):
    played = []

    def play(row):
        played.append(row)
        return {2: (episode(1.0), FAILED), 3: [episode(1.0)] * 2}.get(len(played)) or right_and_wrong(row)

    settings = {"logger.rollout_period": 0, "grpo.use_dynamic_sampling": True, "grpo.max_num_epochs": 2}
    run = await record_run(tmp_path / "run", 3, {**settings, "grpo.async_grpo.enabled": True}, play=play, rows=20)
    account = reported(run)["account"]
    assert account["totals"] == {"trained": 6, "filtered": 1, "failed": 1, "pending": 2}
    assert (account["not_started"], account["unlogged"], account["trained_rows"]) == (30, 0, 6)
    assert account["listed"]["failed"] == [[played[1], 1]]
    assert account["listed"]["filtered"] == [[played[2], 2]]
    trained = [row for line in lines(run / "prompts.jsonl") for row in line["trained"]]
    listed = [row for entries in account["listed"].values() for row, _ in entries]
    assert sorted(trained + listed) == sorted(np.random.RandomState([42, 0]).permutation(20)[:10])


async def test_prompts_from_before_a_resume_into_a_new_folder_are_counted_apart(tmp_path):
    account = reported(await record_run(tmp_path / "run", 4, resumed=3))["account"]
    assert (account["totals"]["trained"], account["unlogged"], account["not_started"]) == (2, 6, 92)


@pytest.mark.parametrize(("kl", "trained"), [(0.0, [True, False, True, False]), (0.1, [True, True, True, False])])
async def test_a_zero_advantage_is_trained_only_with_a_kl_term(tmp_path, kl, trained):
    group = [episode(1.0), episode(0.5), episode(0.0), episode(1.0, status="filtered")]
    run = await record_run(tmp_path / "run", 1, {"loss_fn.reference_policy_kl_penalty": kl}, play=lambda row: group)
    assert [not each["why_untrained"] for each in reported(run)["rollouts"]["steps"][0]["episodes"][:4]] == trained


async def test_a_balancing_loss_trains_a_zero_advantage(tmp_path):
    balancing = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.01}
    run = await record_run(tmp_path / "run", 1, {"policy.megatron_cfg": balancing}, play=lambda row: [episode(1.0)] * 2)
    assert {each["why_untrained"] for each in reported(run)["rollouts"]["steps"][0]["episodes"]} == {None}


async def test_a_malformed_turn_is_trained_with_its_own_advantage(tmp_path):
    plain = episode(1.0, [5], [6, 7])
    malformed = replace(plain, turn_advantages=(TurnAdvantage(0, 1, 3, -5.0),))
    run = await record_run(tmp_path / "run", 1, play=lambda row: [plain, malformed])
    shown = reported(run)["rollouts"]["steps"][0]["episodes"][:2]
    assert [each["why_untrained"] for each in shown] == ["zero_advantage", None]
    assert [each["segments"][0][1]["advantage"] for each in shown] == [None, -5.0]
    assert reported(run)["account"]["zero_advantage"] == 0


async def test_without_a_tokenizer_tokens_are_ids(tmp_path):
    run = await record_run(tmp_path / "run", 1, play=lambda row: [episode(1.0, [5], [6, 7])] * 2)
    (run / "tokenizer.json").unlink()
    rollouts = reported(run)["rollouts"]
    assert (rollouts["decoded"], texts(rollouts["steps"][0]["episodes"][0])) == (False, ["⟨5⟩", "⟨6⟩⟨7⟩"])


async def test_a_long_run_is_bounded_and_keeps_its_ends_and_spikes(tmp_path, monkeypatch):
    group = [episode(x, "Q", "x" * 500) for x in (0.0, 1.0)]
    run = await record_run(tmp_path / "run", 1, {"grpo.num_prompts_per_step": 8}, play=lambda row: group)
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, 3001):
            print(json.dumps({"step": step, "train/reward": 9.0 if step == 1234 else 1.0}), file=file)
            if step > 1:
                os.link(run / "rollouts/step_1.jsonl", run / f"rollouts/step_{step}.jsonl")
    under_three_groups = (run / "rollouts/step_1.jsonl").stat().st_size * 11 // 32
    monkeypatch.setattr(report, "ROLLOUT_BYTES", 10 * under_three_groups)
    data = reported(run)
    curve, steps = data["curves"]["train/reward"], data["rollouts"]["steps"]
    assert (len(curve["steps"]), curve["steps"][-1], max(curve["high"]), max(curve["mean"])) == (375, 3000, 9, 2)
    assert (len(steps), steps[0]["step"], steps[-1]["step"], len(data["rollouts"]["on_disk"])) == (10, 1, 3000, 3000)
    assert [([e["group"] for e in step["episodes"]], step["whole"]) for step in steps] == [([0, 0, 1, 1], False)] * 10
    assert (tmp_path / "report.html").stat().st_size < 100_000


@pytest.fixture
async def long_run(tmp_path):
    """A run of 2,000 steps, whose rollouts of step 1500 are gone. Only those of step 1234 are about row 0."""
    run = await record_run(tmp_path / "run", 2, {"data.shuffle": False})
    (run / "metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(1, 2001)))
    (run / "rollouts/step_1.jsonl").rename(run / "rollouts/step_1234.jsonl")
    for step in set(range(1, 2001)) - {2, 1234, 1500}:
        os.link(run / "rollouts/step_2.jsonl", run / f"rollouts/step_{step}.jsonl")
    return run


def test_any_step_of_a_long_run_can_be_named_and_missing_ones_are_said(long_run, caplog):
    assert 1234 not in [step["step"] for step in reported(long_run)["rollouts"]["steps"]]
    rollouts = reported(long_run, steps="1234, 7-8,8,1500,1999-9999,3000-3005")["rollouts"]
    assert [step["step"] for step in rollouts["steps"]] == [7, 8, 1234, 1999, 2000]
    assert texts(rollouts["steps"][2]["episodes"][0]) == ["row 0?", "right"]
    assert rollouts["missing"] == ["1500", "2001-9999", "3000-3005"]
    assert "has no rollouts for 1500, 2001-9999, 3000-3005" in caplog.text
    assert reported(long_run, steps="1499-1501")["rollouts"]["missing"] == ["1500"]
    with pytest.raises(InputError, match="names 201 steps with rollouts, and a page holds at most 200"):
        reported(long_run, steps="1-201")


@pytest.mark.parametrize("steps", ["", "last", "-3", "1.5", "3:7", "9-2", "9" * 5000])
async def test_steps_that_cannot_be_read_are_refused(tmp_path, steps):
    with pytest.raises(InputError, match=r"^--steps: .{,150}$"):
        reported(await record_run(tmp_path / "run", 1), steps=steps)


async def test_values_that_are_not_finite_keep_their_steps(tmp_path):
    norms = {1: 2.0, 2: math.nan, 3: 4.0, 4: math.inf}

    def extra(step):
        return {"train/grad_norm": norms[step], "train/num_updates": int(step < 4), "bad": math.nan}

    data = reported(await record_run(tmp_path / "run", 4, extra=extra))
    curve = data["curves"]["train/grad_norm"]
    assert (curve["steps"], curve["mean"], curve["not_finite"]) == ([1, 3], [2, 4], [2, 4])
    assert curve["last"] == {"step": 4, "value": None}
    assert data["curves"]["bad"]["not_finite"] == [1, 2, 3, 4]
    assert [step["skipped_updates"] for step in data["rollouts"]["steps"]] == [None, "some", None, "all"]
