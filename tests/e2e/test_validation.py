"""Validation and the early stop, in whole runs of a tiny model."""

import importlib.util
import json
import sqlite3
from contextlib import closing

import pytest
import torch

from nemo_rl.commands.evaluate import evaluate
from nemo_rl.config.secrets import Redactor
from tests.rig import oracle
from tests.rig.launch import Experiment, read_lines
from tests.rig.runs import reported

pytestmark = pytest.mark.slow

ASYNC = {"grpo.async_grpo.enabled": True, "loss_fn.use_importance_sampling_correction": True}
UNRULY = """
import numpy as np

def score(text, row):
    key = "hunter2-hunter2"
    loop = {}
    loop["itself"] = loop
    odd = {"set": {1}, "bytes": b"\\xff", "object": object(), 3: float("nan"), "loop": loop, "big": [10**30]}
    huge = {"log": "x" * 10**6, "array": np.zeros(10**5), "keys": [pad * "." + f" {key}" * 10**3 for pad in range(8)]}
    return {"reward": len(text), "half": np.float32(0.5), "\\ud83d": 1, "why": f"{key} was refused", **odd, **huge}
"""


def validated(folder, model, settings):
    (folder / "held.jsonl").write_text("".join(json.dumps({"prompt": f"Held {n}"}) + "\n" for n in range(3)))
    return Experiment(folder, model, {"data.validation.data_path": folder / "held.jsonl", **settings})


def assert_greedy(records, model):
    for record in records:
        [segment] = record["segments"]
        start = segment["sampled"].index(True)
        with torch.no_grad():
            likeliest = model(torch.tensor([segment["token_ids"]])).logits[0].argmax(1)
        assert likeliest[start - 1 : -1].tolist() == segment["token_ids"][start:]


def test_greedy_validation_plays_every_sample_beside_async_training_and_eval_agrees(tmp_path, tiny_model, capsys):
    greedy = {"policy.generation.val_temperature": 0, "grpo.val_num_generations_per_prompt": 2, "grpo.val_period": 1}
    run = validated(tmp_path, tiny_model, ASYNC | greedy | {"checkpointing.save_period": 1})
    with run.start() as driver:
        assert driver.wait() == 0
    for step in (1, 2, 3):
        records = read_lines(run.logs / f"validation/step_{step}.jsonl")
        assert [record["row"] for record in records] == [0, 0, 1, 1, 2, 2]
        assert_greedy(records, oracle.load(run.saves / f"step_{step}/model"))
        assert len({record["text"] for record in run.episodes(step)}) > 2

    config = run.config()
    assert evaluate(config, Redactor(config), run.saves, samples=None) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["standard_error"] == pytest.approx(run.metrics[-1]["validation/standard_error"])
    [shown] = reported(run.logs / "eval")["rollouts"]["validation"]["steps"]
    assert [each["text"] for each in shown["episodes"]] == [record["text"] for record in records]


async def test_a_run_that_has_stopped_early_stays_stopped_until_its_threshold_rises(tmp_path, tiny_model):
    target = {"grpo.stop_at_validation_metric": "accuracy", "grpo.stop_at_validation_threshold": 0.001}
    run = validated(tmp_path, tiny_model, ASYNC | target | {"grpo.val_period": 2, "grpo.max_num_steps": 5})
    for _ in range(2):
        await run.run()
        assert [line["step"] for line in run.metrics] == [1, 2]
        assert [path.name for path in run.saves.glob("step_*")] == ["step_2"]
    await run.run({"grpo.stop_at_validation_threshold": 2})
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5]


async def test_a_model_that_is_good_enough_is_not_trained_and_a_misspelt_metric_is_named(tmp_path, tiny_model, caplog):
    target = {"grpo.stop_at_validation_metric": "accuracy", "grpo.stop_at_validation_threshold": 0}
    run = await validated(tmp_path, tiny_model, target | {"grpo.val_at_start": True, "grpo.max_num_steps": 1}).run()
    assert [line["step"] for line in run.metrics] == [0]
    await run.run({"grpo.stop_at_validation_metric": "acuracy"})
    assert [line["step"] for line in run.metrics] == [0, 1]
    assert "there is no validation/acuracy, so the run goes on. There are accuracy" in caplog.text


def test_whatever_a_verifier_returns_is_written_without_secrets_and_reaches_mlflow(tmp_path, tiny_model):
    if not importlib.util.find_spec("mlflow"):
        pytest.skip("the extra mlflow is not installed")
    (tmp_path / "unruly.py").write_text(UNRULY)
    settings = {"env.reward": f"{tmp_path}/unruly.py:score", "logger.mlflow_enabled": True, "grpo.val_at_end": True}
    run = validated(tmp_path, tiny_model, settings)
    with run.start(env={"MY_API_KEY": "hunter2-hunter2", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}) as driver:
        assert driver.wait() == 0
    assert "MLflow did not" not in driver.output and driver.output.count("The model is in") == 1
    for name in ("rollouts", "validation"):
        written = (run.logs / name / "step_3.jsonl").read_text()
        record = json.loads(written.splitlines()[0])
        assert (record["status"] != "failed", record["info"]["why"]) == (True, "*** was refused")
        assert "hunter" not in written and len(json.dumps(record)) < 100_000
    assert reported(run.logs)["damaged_lines"] == []
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        steps = database.execute("select step from metrics where key = 'train/rewards/half' order by step").fetchall()
    assert steps == [(1,), (2,), (3,)]
