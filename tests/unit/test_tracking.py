"""The run folder, the console and the metrics."""

import math
import shutil
from dataclasses import replace

import pytest
import yaml

from nemo_rl.algorithm.advantages import with_advantages
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import ComponentError
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.tracking.metrics import train_metrics, validation_metrics
from nemo_rl.tracking.tracker import Tracker
from nemo_rl.types import Episode, Group
from tests.rig.runs import FAILED, encode, episode, lines, record_run, right_and_wrong, run_config

IN_ORDER = {"data.shuffle": False}
TOO_LONG = Episode("truncated", reward=0.0, env_reward=0.0)


def make_tracker(folder):
    config = run_config(folder)
    return Tracker(config.logger, Redactor(config), 0, 10, 4, PromptSampler(4, 1, None))


def steps(path):
    return [line["step"] for line in lines(path)]


def rollout_names(folder):
    return sorted(path.name for path in (folder / "rollouts").iterdir())


async def test_metrics_are_one_flat_object_a_step_with_null_for_what_is_not_finite(tmp_path):
    tracker = make_tracker(tmp_path)
    await tracker.record(0, {"validation/accuracy": 0.25})
    await tracker.record(1, {"train/grad_norm": math.inf, "train/loss": math.nan, "train/lr": 1e-6})
    await tracker.flush()
    assert lines(tmp_path / "metrics.jsonl") == [
        {"step": 0, "validation/accuracy": 0.25},
        {"step": 1, "train/grad_norm": None, "train/loss": None, "train/lr": 1e-6},
    ]
    await tracker.close()
    assert rollout_names(tmp_path) == []


async def test_a_rollout_file_has_one_record_an_episode(tmp_path):
    def play(row):
        return episode(1.0, "Q", "xy", "T", "z", env_reward=5.0, agent="a"), episode(0.0), FAILED

    await record_run(tmp_path, 2, {**IN_ORDER, "grpo.normalize_rewards": False}, play=play)
    records = lines(tmp_path / "rollouts/step_2.jsonl")
    assert [record["row"] for record in records] == [2, 2, 2, 3, 3, 3]
    common = {"row": 2, "group": 2, "policy_version": 1, "left_out": None}
    common |= {"dataset": "", "rewards": {}, "text": None, "info": {}}
    tokens = {
        "token_ids": encode("QxyTz"),
        "sampled": [False, True, True, False, True],
        "logprobs": [0, -0.5, -0.5, 0, -0.5],
    }
    scores = {"reward": 1.0, "env_reward": 5.0, "advantage": 0.5}
    assert [record.pop("turn_advantages") for record in records] == [[]] * len(records)
    assert records[0] == {**common, **scores, "status": "ok", "agent": "a", "error": None, "segments": [tokens]}
    unscored = dict.fromkeys([*scores, "agent"])
    assert records[2] == {**common, **unscored, "status": "failed", "error": FAILED.error, "segments": []}


async def test_secrets_are_masked_in_the_config_and_in_errors_of_any_text(tmp_path):
    failure = replace(FAILED, error="401 for hunter2-key \ud83d")
    settings = {"policy.generation.gateway.token": "hunter2-key"}
    await record_run(tmp_path, 1, settings, play=lambda row: (*right_and_wrong(row), failure))
    assert lines(tmp_path / "rollouts/step_1.jsonl")[2]["error"] == r"401 for *** \ud83d"
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["policy"]["generation"]["gateway"]["token"] == "***"


@pytest.mark.parametrize(("period", "names"), [(2, ["step_2.jsonl", "step_4.jsonl"]), (0, [])])
async def test_thinned_rollouts_leave_the_account_whole(tmp_path, period, names):
    await record_run(tmp_path, 5, {**IN_ORDER, "logger.rollout_period": period, "logger.max_rollout_groups": 1})
    assert rollout_names(tmp_path) == names
    assert [len(lines(tmp_path / "rollouts" / name)) for name in names] == [2] * len(names)
    assert [row for line in lines(tmp_path / "prompts.jsonl") for row in line["trained"]] == list(range(10))


async def test_the_account_gives_each_prompt_one_fate(tmp_path):
    masked, cut = episode(1.0, status="filtered"), episode(1.0, status="truncated")
    special = {
        1: (episode(1.0), FAILED),
        2: (masked, masked),
        3: (TOO_LONG, TOO_LONG),
        4: (cut, cut),
        5: (episode(1.0), episode(1.0), FAILED),
    }
    settings = {**IN_ORDER, "grpo.num_prompts_per_step": 6, "grpo.overlong_filtering": True}
    await record_run(tmp_path, 1, settings, play=lambda row: special.get(row) or right_and_wrong(row))
    fates = {"trained": [0, 5, 6, 7], "filtered": [2, 3, 4], "failed": [1], "pending_groups": [], "pending_rows": []}
    episodes = {"ok": 8, "truncated": 4, "filtered": 3, "failed": 2}
    assert lines(tmp_path / "prompts.jsonl") == [
        {"step": 1, "rows": 100, "dealt": 8, "not_started": 92, **fates, "zero_advantage": 1, "episodes": episodes}
    ]


async def test_a_resumed_run_holds_each_step_once(tmp_path):
    await record_run(tmp_path, 5, extra=lambda step: {"attempt": 1})
    for name in ("metrics.jsonl", "prompts.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"step": 6, "tra')
    await record_run(tmp_path, 4, resumed=2, extra=lambda step: {"attempt": 2})
    assert [(x["step"], x["attempt"]) for x in lines(tmp_path / "metrics.jsonl")] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert steps(tmp_path / "prompts.jsonl") == [1, 2, 3, 4]
    assert rollout_names(tmp_path) == [f"step_{step}.jsonl" for step in (1, 2, 3, 4)]
    assert not (tmp_path / "earlier").exists()


async def test_a_fresh_start_sets_each_earlier_run_aside(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for count in (3, 2, 1):
        await record_run(tmp_path, count, {"logger.tensorboard_enabled": True})
    for folder, count in zip([*sorted((tmp_path / "earlier").iterdir()), tmp_path], (3, 2, 1), strict=True):
        assert steps(folder / "metrics.jsonl") == steps(folder / "prompts.jsonl") == list(range(1, count + 1))
        assert len(rollout_names(folder)) == count
        assert len(list((folder / "tensorboard").iterdir())) == 1
        assert (folder / "config.yaml").exists() and (folder / "tokenizer.json").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


async def test_a_run_folder_that_cannot_be_written_names_the_logger(tmp_path):
    tracker = make_tracker(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    await tracker.record(0, {})
    with pytest.raises(ComponentError, match="logger: cannot write to"):
        await tracker.close()


async def test_output_that_is_no_terminal_has_a_line_a_step_and_no_bar(tmp_path, capsys):
    await record_run(tmp_path, 2, extra=lambda step: {"validation/accuracy": 0.75} if step == 2 else {})
    assert capsys.readouterr().out.splitlines() == [
        "step 1  reward 0.500  length 6  10.0s",
        "step 2  reward 0.500  length 6  10.0s  validation accuracy 0.750",
    ]


@pytest.mark.parametrize(
    ("episodes", "settings", "cause"),
    [
        ([episode(1.0)] * 2, {}, "no reward spread"),
        ([episode(1.0)] * 2, {"grpo.use_dynamic_sampling": True}, "no reward spread"),
        ([TOO_LONG] * 2, {}, "no trainable token"),
        ([TOO_LONG] * 2, {"grpo.use_dynamic_sampling": True}, "no trainable token"),
        ([episode(x, status="truncated") for x in (0, 1)], {"grpo.overlong_filtering": True}, "no trainable token"),
        ([episode(x, status="filtered") for x in (0, 1)], {}, "no trainable token"),
    ],
)
async def test_three_steps_that_learn_nothing_are_explained(tmp_path, caplog, episodes, settings, cause):
    await record_run(tmp_path, 4, settings, play=lambda row: episodes, rows=1000)
    [warning] = [message for message in caplog.messages if "Nothing has been learnt" in message]
    assert f"for 3 steps: {cause}" in warning


async def test_a_step_that_learns_starts_the_count_again(tmp_path, caplog):
    await record_run(tmp_path, 5, IN_ORDER, play=lambda row: right_and_wrong(row) if row == 4 else [episode(0.0)] * 2)
    assert caplog.messages == []


@pytest.mark.parametrize(("lagging", "cause"), [(False, "token drift"), (True, "lag")])
async def test_a_high_logprob_error_names_its_likely_cause(tmp_path, caplog, lagging, cause):
    errors = {1: 1.05, 2: 1.5}
    settings = {"grpo.async_grpo.enabled": lagging}
    await record_run(tmp_path, 2, settings, extra=lambda step: {"train/token_mult_prob_error": errors[step]})
    [warning] = caplog.messages
    assert f"logprob error 1.5. The likely cause is {cause}" in warning


async def test_failed_rollouts_and_overlong_prompts_are_warned_of(tmp_path, caplog):
    await record_run(tmp_path, 1, IN_ORDER, play=lambda row: [*right_and_wrong(row), FAILED] if row else [TOO_LONG] * 2)
    assert caplog.messages == [
        "1 rollouts failed, and were left out. Row 1: the judge is down",
        "1 train prompts are too long for policy.max_total_sequence_length.",
    ]


def test_train_metrics_match_a_hand_calculation(tmp_path):
    tools = episode(1.0, "QQ", "xx", "T", "yyy", agent="calc", env_reward=4.0, metrics={"calls": 1.0})
    cut = episode(0.0, "QQ", "x", status="truncated", agent="calc", metrics={"calls": 0.0})
    grpo = run_config(tmp_path, {"grpo.normalize_rewards": False}).grpo
    kept = [
        with_advantages(Group(0, 0, 4, (tools, cut, FAILED)), grpo),
        with_advantages(Group(1, 1, 2, (episode(0.5, "QQQQ", "xx"), episode(0.0, "QQQQ", "xx"))), grpo),
    ]
    rejected = [Group(2, 2, 4, (episode(1.0, "QQQ", "xxxx", status="filtered"),) * 2)]
    assert train_metrics(kept, rejected, step=5) == pytest.approx(
        {
            "reward": 3.5 / 6,
            "filtered_reward": 1.5 / 4,
            "mean_gen_tokens_per_sample": (5 + 1 + 2 + 2 + 4 + 4) / 6,
            "mean_prompt_length": (2 + 2 + 4 + 4 + 3 + 3) / 6,
            "avg_turns_per_sample": 7 / 6,
            "truncation_rate": 1 / 6,
            "avg_trajectory_age": 1,
            "max_trajectory_age": 2,
            "global_valid_seqs": 4,
            "global_valid_toks": 10,
            "num_failed": 1,
            "num_filtered": 2,
            "num_overlong_prompts": 0,
            "num_rejected_groups": 1,
            "advantages/mean": 0,
            "advantages/min": -0.5,
            "advantages/max": 0.5,
            "calc/reward/mean": 2,
            "calc/calls/mean": 0.5,
        }
    )


def test_validation_uses_unshaped_rewards_and_leaves_failures_out():
    groups = [
        Group(0, 0, 0, (episode(-3.0, "Q", "xxxx", env_reward=1.0), episode(0.0, "Q", "x"))),
        Group(1, 1, 0, (episode(0.0, "Q", "x"), FAILED)),
        Group(2, 2, 0, (FAILED, FAILED)),
    ]
    counts = {"num_samples": 3, "num_failed": 3, "num_overlong_prompts": 0}
    assert validation_metrics(groups) == pytest.approx({"accuracy": 1 / 3, "avg_length": 2, "pass_k": 0.5, **counts})
    assert "accuracy" not in validation_metrics(groups[2:])
