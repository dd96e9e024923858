"""Whole runs with a judge that the run serves."""

import json
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl.commands.check import check
from nemo_rl.commands.evaluate import evaluate
from nemo_rl.commands.prefetch import missing_offline
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import InputError
from tests.rig.configs import make_children, make_config
from tests.rig.judged import QUESTION, check_three_judged_steps, gym_settings
from tests.rig.launch import RIG, Experiment
from tests.rig.models import make_model


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("judge"), seed=5, max_position_embeddings=8192)


def judged(folder, model, judge, settings=None):
    base = {"env.reward": f"{RIG}/judged.py:verdict", "judge.model_name": judge, "env.max_retries": 0}
    return Experiment(folder, model, base | (settings or {}))


def greedy_verdict(judge):
    tokenizer = AutoTokenizer.from_pretrained(judge)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        ids = AutoModelForCausalLM.from_pretrained(judge).generate(prompt, do_sample=False, max_new_tokens=6)
    return "said: " + tokenizer.decode(ids[0, prompt.shape[1] :], skip_special_tokens=True)


async def test_the_judge_stays_as_it_was_while_the_policy_trains_and_takes_turns(tmp_path, tiny_model, judge):
    settings = {"policy.optimizer.kwargs.lr": 0.1, "policy.generation.colocated.offload": True}
    run = await judged(tmp_path, tiny_model, judge, settings).run()

    episodes = run.episodes()
    assert all(line["train/grad_norm"] > 0 for line in run.metrics)
    assert {episode["info"]["verdict"] for episode in episodes} == {greedy_verdict(judge)}
    assert greedy_verdict(judge) != greedy_verdict(tiny_model)
    assert {len(episode["segments"]) for episode in episodes} == {1}


@pytest.mark.slow
def test_eval_and_check_have_the_judge_too(tmp_path, tiny_model, judge, capsys):
    config = judged(tmp_path, tiny_model, judge, {"grpo.max_val_samples": 2}).config()
    assert evaluate(config, Redactor(config), None, 2) == 0
    assert json.loads(capsys.readouterr().out)["num_rows"] == 2
    assert check(config, Redactor(config)) == 0
    printed = capsys.readouterr().out
    assert "with a context of 4096" in printed and "earns" in printed


async def test_a_judge_on_the_hub_is_among_what_is_missing_offline(tiny_model):
    config = make_config({"policy.model_name": tiny_model, "judge.model_name": "nobody/no-judge"})
    assert await missing_offline(config, make_children(config)) == ["nobody/no-judge"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"judge.model_name": None}, "judge.model_name: the reward function has a `judge` parameter"),
        ({"judge.model_name": RIG}, "judge.model_name: cannot load"),
        ({"judge.tokenizer.chat_template": "nowhere.jinja"}, "judge.tokenizer.chat_template: "),
    ],
)
async def test_a_judge_that_cannot_be_had_is_refused_by_its_own_key(tmp_path, tiny_model, judge, changes, message):
    with pytest.raises(InputError, match=f"^{message}"):
        await judged(tmp_path, tiny_model, judge).run(changes)


@pytest.mark.slow
def test_a_judge_that_dies_is_started_again_at_no_cost_in_retries(tmp_path, tiny_model, judge):
    settings = {"policy.generation.num_replicas": 2, "grpo.max_num_steps": 10, "env.reward_timeout_s": 200}
    run = judged(tmp_path, tiny_model, judge, settings)
    with run.start() as driver:
        driver.until(lambda: run.metrics)
        os.kill(driver.logging_to("judge_0.log").pid, signal.SIGKILL)
        assert driver.wait() == 0
        assert "judge 0 died, and is started again" in driver.output
    assert {episode["info"]["verdict"] for episode in run.episodes()} == {greedy_verdict(judge)}


@pytest.mark.slow
async def test_a_gym_server_that_needs_a_judge_completes_three_steps(tmp_path, judge):
    policy = make_model(tmp_path / "policy", max_position_embeddings=512)
    settings = gym_settings("equivalence_llm_judge", judge) | {"judge.max_total_sequence_length": 8192}
    check_three_judged_steps(await Experiment(tmp_path / "run", policy, settings).run())
