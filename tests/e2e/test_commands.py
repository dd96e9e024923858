"""The command line and the Python API, as a user meets them."""

import itertools
import json
import statistics
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial

import pytest
import yaml

import nemo_rl
from nemo_rl.commands.check import check
from nemo_rl.commands.evaluate import evaluate, summarise
from nemo_rl.commands.real_model import start_real_model
from nemo_rl.config.compose import load_config
from nemo_rl.config.secrets import Redactor
from nemo_rl.config.sweep import load_sweep
from nemo_rl.shipped import recipe_names
from nemo_rl.types import Episode, Group
from tests.rig.configs import make_children
from tests.rig.launch import Experiment, read_lines
from tests.rig.models import make_model

HEAVY = {"torch", "transformers", "ray", "vllm", "megatron"}


def command(*arguments, cwd=None):
    """Also returns the packages that it imported."""
    line = [sys.executable, "-X", "importtime", "-c", "from nemo_rl.cli import main; main()", *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, cwd=cwd)
    lines = result.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    return result.returncode, result.stdout + "\n".join(x for x in lines if not x.startswith("import time:")), imported


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_is_valid(recipe):
    assert load_config(recipe, ["data.train.data_path=x"] * (recipe == "grpo")).data.train.data_path


def test_help_lists_the_recipes_and_imports_nothing_slow():
    code, text, imported = command("train", "--help")
    assert code == 0 and all(name in text for name in recipe_names()) and not imported & {*HEAVY, "hydra", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["check", "--config-only", "--config", "dapo"], 0, "valid"),
        (["check", "--config-only", "--config", "dapo", "policy.model_name=a/gpt-oss"], 0, "gpt_oss is not supported"),
        (["check", "--config-only", "grpo.sed=1"], 2, "did you mean grpo.seed"),
        (["train", "--cfg", "job", "policy.generation.gateway.token=made-up-token"], 0, "token: '***'"),
        (["convert", "--config", "dr_grpo"], 0, "constant_denominator: true"),
        (["report", "nowhere"], 2, "nowhere"),
    ],
)
def test_what_only_reads_a_config_loads_no_model_package(arguments, code, text):
    result = command(*arguments)
    assert result[0] == code and text in result[1] and not result[2] & HEAVY


def test_a_broken_data_line_exits_2_with_its_number_before_anything_starts(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    code, text, imported = command("train", "data.train.data_path=rows.jsonl", cwd=tmp_path)
    assert code == 2 and "rows.jsonl" in text and "2" in text and not imported & HEAVY
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_a_sweep_gives_each_combination_its_own_folders():
    configs = load_sweep(
        partial(load_config, "dapo"),
        ["grpo.seed=range(1,3)", "policy.optimizer.kwargs.lr=1e-5,2e-5", "grpo.val_period=3"],
    )
    values = [(c.grpo.seed, c.policy.optimizer.kwargs.lr, c.grpo.val_period) for c in configs]
    assert values == list(itertools.product([1, 2], [1e-5, 2e-5], [3]))
    assert len({c.logger.log_dir for c in configs}) == len({c.checkpointing.checkpoint_dir for c in configs}) == 4


@pytest.mark.slow
def test_multirun_trains_each_and_the_report_shows_them(tmp_path, tiny_model):
    run = Experiment(tmp_path, tiny_model, {"grpo.seed": "1,2"})
    assert command("train", "--multirun", "--config", "grpo", *run.overrides())[0] == 0
    folders = sorted(run.logs.iterdir())
    assert [yaml.safe_load((folder / "config.yaml").read_text())["grpo"]["seed"] for folder in folders] == [1, 2]
    assert all(len(read_lines(folder / "metrics.jsonl")) == 3 for folder in folders)
    assert command("report", *folders, cwd=tmp_path)[0] == 0 and (tmp_path / "report.html").stat().st_size > 10_000


def api_recipe(folder, model):
    (folder / "rows.csv").write_text("Prompt,weight\n" + "".join(f"Row {n},{n}\n" for n in range(4)))
    return {
        "data": {"train": {"data_path": folder / "rows.csv"}},
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 2},
        "policy": {"model_name": model, "generation": {"max_new_tokens": 4}, "optimizer": {"kwargs": {"lr": 1e-5}}},
        "cluster": {"gpus_per_node": 0},
    }


def test_python_trains_with_a_closure_as_the_reward(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bonus = 100
    result = nemo_rl.train(
        api_recipe(tmp_path, tiny_model), ["data.shuffle=false"], reward=lambda text, row: bonus + int(row["weight"])
    )
    assert [line["train/reward"] for line in result.metrics] == [100.5, 102.5]
    assert (result.log_dir, result.checkpoint) == (tmp_path / "logs/grpo", tmp_path / "results/grpo/step_2")
    with pytest.raises(nemo_rl.InputError, match=r"grpo\.sed"):
        nemo_rl.train("grpo", ["grpo.sed=1"])


async def test_python_trains_inside_a_running_event_loop_as_in_a_notebook(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(nemo_rl.train(api_recipe(tmp_path, tiny_model), reward=lambda text, row: len(text)).metrics) == 2


def test_the_summary_of_an_evaluation_equals_a_count_over_all_draws():
    rewards = [[1, 0, 0, 0], [0, 0, 0, 0], [1, 0.5, 0, 1]]
    groups = [Group(n, n, 0, tuple(Episode("ok", env_reward=r) for r in row)) for n, row in enumerate(rewards)]
    summary, means = summarise(groups), [0.25, 0, 0.625]
    assert summary["mean_reward"] == pytest.approx(statistics.mean(means))
    assert summary["standard_error"] == pytest.approx(statistics.stdev(means) / 3**0.5)
    for k in (1, 2, 4):
        draws = [any(draw) for row in rewards for draw in itertools.combinations(row, k)]
        assert summary[f"pass@{k}"] == pytest.approx(statistics.mean(draws))


def test_eval_scores_every_row_with_the_checkpoints_weights(tmp_path, tiny_model, capsys):
    rows = [{"prompt": f"Row {n}", "log": str(tmp_path / "seen")} for n in range(5)]
    run = Experiment(tmp_path, tiny_model, rows=rows)
    make_model(run.saves / "step_7/model", seed=5)
    config, results = run.config(), []
    for checkpoint in (None, run.saves):
        assert evaluate(config, Redactor(config), checkpoint, samples=3) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert [(each["num_samples"], each["num_rows"]) for each in results] == [(15, 5)] * 2
    assert results[1]["model"].endswith("step_7/model") and results[0]["mean_reward"] != results[1]["mean_reward"]
    assert len(read_lines(tmp_path / "seen")) == 30 and not run.metrics
    next_stage = config.changed({"checkpointing.resume_from": str(run.saves / "step_7")})
    assert evaluate(next_stage, Redactor(config), None, samples=3) == 0
    assert json.loads(capsys.readouterr().out) == results[1]


async def test_check_plays_a_later_stage_with_the_weights_that_it_starts_from(tmp_path, tiny_model):
    config = Experiment(tmp_path, tiny_model, {"checkpointing.resume_from": str(tmp_path / "step_7")}).config()
    async with AsyncExitStack() as cleanup:
        with pytest.raises(nemo_rl.InputError, match="step_7 has no model/"):
            await start_real_model(config, 0, make_children(config), cleanup)
        make_model(tmp_path / "step_7/model", seed=5)
        started = await start_real_model(config, 0, make_children(config), cleanup)
    assert started.model.files.info.path == str(tmp_path / "step_7/model")


@pytest.mark.parametrize(
    ("row", "changes", "code", "texts"),
    [
        ({}, {}, 0, ["3 rows; prompts have 21 to 21 tokens", "after a call is spliced", "earns 0.", "on the CPU"]),
        ({}, {"policy.generation.backend": "vllm", "cluster.gpus_per_node": 2}, None, ["GiB a GPU", "2 ranks"]),
        ({"do": "raise"}, {}, 2, ["PROBLEM environment: row 0", "on holiday"]),
        ({"prompt": "x" * 200}, {}, 2, ["3 leave no room in a context of 128"]),
        (
            {"responses_create_params": {"input": "Hi", "tools": [{"type": "function", "name": "f"}]}},
            {"policy.tokenizer.chat_template": "'{% for m in messages %}{{ m.content }}{% endfor %}'"},
            2,
            ["PROBLEM training data: row 0: the chat template cannot carry tools"],
        ),
    ],
)
def test_check_says_what_a_run_would_meet(tmp_path, tiny_model, capsys, row, changes, code, texts):
    run = Experiment(tmp_path, tiny_model, changes, [{"prompt": "Hi", **row}] * 3)
    result = check(run.config(), Redactor(run.config()))
    output = capsys.readouterr().out
    assert code in (result, None) and all(text in output for text in texts), output
    assert not run.logs.exists() and not run.saves.exists()


@pytest.mark.parametrize(
    ("reward", "line"),
    [
        ("nemo_rl.rewards:math_answer", "warning training answers: for 2 of 7 rows"),
        pytest.param(
            "nemo_rl.rewards:dapo_math_verify", "warning training answers: for 1 of 7", marks=pytest.mark.slow
        ),
        ("{folder}/mine.py:whole_number", "warning training answers: for 4 of the 6 rows tried"),
    ],
)
def test_check_counts_the_rows_whose_own_gold_earns_less_than_1(tmp_path, tiny_model, capsys, reward, line):
    (tmp_path / "mine.py").write_text("def whole_number(text, row):\n    return text.isdigit()\n")
    golds = ["4", r"\$7.25", "3e-5", "1 + 1 = 2\n#### 2", r"\frac{1}{2}", None, r"\boxed{}"]
    rows = [{"prompt": "Hi", "answer": gold} for gold in golds]
    run = Experiment(tmp_path, tiny_model, {"env.reward": reward.format(folder=tmp_path)}, rows)
    assert check(run.config(), Redactor(run.config()), no_weights=True) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith(line) and ".jsonl:" in last


def test_check_tries_a_gold_with_its_datasets_name(tmp_path, tiny_model, capsys):
    source = "def score(data_source, solution_str, ground_truth, extra_info):\n    return data_source == 'sums'\n"
    (tmp_path / "mine.py").write_text(source)
    settings = {"env.reward": f"{tmp_path}/mine.py:score", "data.train.name": "sums"}
    config = Experiment(tmp_path, tiny_model, settings, [{"prompt": "Hi", "answer": "4"}] * 3).config()
    assert check(config, Redactor(config), no_weights=True) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("ok") and "gold" in last
