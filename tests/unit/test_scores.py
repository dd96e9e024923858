"""Metrics by dataset and by part, and a validation's scores."""

import itertools
import math
import statistics

import numpy as np
import pytest

from nemo_rl.commands.evaluate import summarise
from nemo_rl.config.compose import load_config
from nemo_rl.data.prompts import load_prompts
from nemo_rl.tracking.metrics import train_metrics
from nemo_rl.tracking.scores import Scoring
from nemo_rl.types import Group
from nemo_rl.validation import has_reached_target, warn_of_unplayed_datasets
from tests.rig.configs import make_config
from tests.rig.runs import FAILED, episode


def groups_of(*rows, dataset="", first=0, **fields):
    """A group for each list of rewards, in which None is a failure."""
    played = [tuple(FAILED if reward is None else episode(reward, **fields) for reward in row) for row in rows]
    return [Group(row, row, 0, episodes, dataset) for row, episodes in enumerate(played, first)]


def test_each_dataset_is_scored_apart_and_all_together():
    sums, words = [[1, 0, 0], [1, 1, 0.5]], [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    groups = groups_of(*sums, dataset="sums") + groups_of(*words, dataset="words", first=2)
    metrics, printed = Scoring().metrics(groups), summarise(groups)
    for prefix, rows in {"": sums + words, "sums/": sums, "words/": words}.items():
        summary = printed["datasets"][prefix[:-1]] if prefix else printed
        assert metrics[f"{prefix}accuracy"] == pytest.approx(np.mean(rows)) == summary["mean_reward"]
        error = np.mean(rows, axis=1).std(ddof=1) / len(rows) ** 0.5
        assert metrics[f"{prefix}standard_error"] == pytest.approx(error) == summary["standard_error"]
        for k in (1, 2, 3):
            draws = [any(draw) for row in rows for draw in itertools.combinations(row, k)]
            assert metrics[f"{prefix}pass@{k}"] == pytest.approx(statistics.mean(draws)) == summary[f"pass@{k}"]


def test_pass_at_k_is_right_on_average_over_all_that_could_be_sampled():
    chance = 0.3
    expected = dict.fromkeys((1, 2, 4, 5), 0)
    for rewards in itertools.product((0, 1), repeat=5):
        metrics = Scoring().metrics(groups_of(rewards))
        for k in expected:
            expected[k] += math.prod(chance if each else 1 - chance for each in rewards) * metrics[f"pass@{k}"]
    assert expected == pytest.approx({k: 1 - (1 - chance) ** k for k in expected})


def test_a_repeated_prompt_counts_once_with_all_its_samples():
    repeated = Scoring(source_row=lambda row: row % 2).metrics(groups_of([1], [0], [1], [1]))
    assert (repeated["num_rows"], repeated["pass@2"]) == (2, 1)
    assert repeated["standard_error"] == pytest.approx(0.25)


def test_partial_credit_need_not_count_as_a_pass():
    metrics = Scoring(pass_above=0.5).metrics(groups_of([0.2, 0.5], [0.2, 1.2]))
    assert (metrics["pass@1"], metrics["pass@2"], metrics["pass_k"]) == (0.25, 0.5, 0.5)


def test_a_score_that_failures_leave_no_ground_for_is_left_out():
    groups = groups_of([1, None], dataset="a") + groups_of([None, None], dataset="b", first=1)
    metrics = Scoring().metrics(groups)
    assert not {"standard_error", "pass@2", "b/accuracy", "b/pass@1"} & set(metrics)
    assert (metrics["pass@1"], metrics["b/num_failed"]) == (1, 2)
    assert summarise(groups)["datasets"]["b"]["mean_reward"] is None


def test_a_part_is_averaged_where_it_applies_and_a_dataset_over_its_own_rows():
    sums = groups_of([1, 0], dataset="sums", rewards={"right": 1, "brief": 0.5})
    words = groups_of([3, None], dataset="words", first=1, rewards={"brief": 2})
    metrics = train_metrics(sums + words, [], 1)
    assert (metrics["rewards/right"], metrics["rewards/brief"]) == (1, 1)
    assert (metrics["sums/reward/mean"], metrics["words/reward/mean"]) == (0.5, 3)
    assert Scoring().metrics(sums + words)["words/rewards/brief"] == 2


def test_a_dataset_never_shares_a_metric_with_a_part_or_with_another_datasets_agent():
    named_as_parts = groups_of([1], dataset="rewards", rewards={"accuracy": 7})
    metrics = Scoring().metrics(named_as_parts)
    assert (metrics["rewards/accuracy"], metrics["datasets/rewards/accuracy"]) == (7, 1)

    own = groups_of([1], dataset="math", agent="math")
    assert "datasets/math/reward/mean" not in train_metrics(own, [], 1)
    metrics = train_metrics(own + groups_of([0], dataset="more", first=1, agent="math"), [], 1)
    assert (metrics["math/reward/mean"], metrics["datasets/math/reward/mean"]) == (0.5, 1)


@pytest.mark.parametrize("name", ["sums/pass@2", "val:sums/pass@2", "validation/sums/pass@2"])
def test_the_target_is_reached_at_its_threshold(name):
    grpo = make_config({"grpo.stop_at_validation_metric": name, "grpo.stop_at_validation_threshold": 0}).grpo
    reached = [has_reached_target(grpo, {"validation/sums/pass@2": value}) for value in (-0.1, 0, 0.1)]
    assert reached == [False, True, True]
    assert not has_reached_target(grpo, {"validation/accuracy": 1})


@pytest.mark.parametrize(("rows", "warns"), [(8, True), (9, False), (1000, False), ("null", False)])
def test_a_limit_on_the_rows_that_leaves_a_dataset_out_draws_a_warning(caplog, rows, warns):
    config = load_config("tutorial", [f"grpo.max_val_samples={rows}"])
    warn_of_unplayed_datasets(config.grpo, load_prompts(config.data, config.env)[1])
    assert ("the first rows end before" in caplog.text) == warns


def test_a_dataset_that_is_left_out_between_two_of_one_name_draws_the_warning(caplog, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"prompt": "?"}\n' * 20)
    train = {
        "data_path": [{"data_path": str(tmp_path / f"{name}.jsonl")} for name in "ab"],
        "split_validation_size": 0.25,
    }
    validation = {"data_path": str(tmp_path / "a.jsonl"), "name": "a"}
    config = make_config({"data.train": train, "data.validation": validation, "grpo.max_val_samples": 5})
    warn_of_unplayed_datasets(config.grpo, load_prompts(config.data)[1])
    assert "the first rows end before b," in caplog.text
