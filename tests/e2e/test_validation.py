"""Validation and the early stop, in whole runs of a tiny model."""

import json

import pytest
import torch

from nemo_rl.commands.evaluate import evaluate
from nemo_rl.config.secrets import Redactor
from tests.rig import oracle
from tests.rig.launch import Experiment, read_lines
from tests.rig.runs import reported

pytestmark = pytest.mark.slow

ASYNC = {"grpo.async_grpo.enabled": True, "loss_fn.use_importance_sampling_correction": True}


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
