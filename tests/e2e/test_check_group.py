"""`nemo-rl check` plays a group with the real model, or says why it cannot."""

import asyncio
import json
import re

import pytest

from nemo_rl.commands import real_model
from nemo_rl.commands.check import check
from nemo_rl.config.secrets import Redactor
from tests.rig import oracle
from tests.rig.launch import Experiment

SOURCE = """
def length(text, row):
    assert row["prompt"] != "fussy" or text == "The answer is 42.", "not what I expected"
    return {"score": len(text.encode()), "first": text[:1]}
def place(completions, **others):
    assert len(completions) == 4
    return range(4)
"""


@pytest.fixture
def checked(tmp_path, tiny_model, capsys):
    """Returns the exit code, and what was printed."""
    (tmp_path / "mine.py").write_text(SOURCE)

    def checked(settings=None, prompt="Hi", **options):
        reward = {"env.reward": f"[{tmp_path}/mine.py:length,{tmp_path}/mine.py:place]", "env.in_process": True}
        run = Experiment(tmp_path, tiny_model, reward | (settings or {}), [{"prompt": prompt}] * 3)
        return check(run.config(), Redactor(run.config()), **options), capsys.readouterr().out

    checked.folder = tmp_path
    return checked


async def first_group_of_a_run(folder, model):
    settings = {"env.reward": f"{folder}/mine.py:length", "data.shuffle": False, "grpo.max_num_steps": 1}
    run = await Experiment(folder, model, settings, [{"prompt": "Hi"}] * 3).run()
    return run.groups()[0]


def test_the_group_is_the_one_that_a_run_would_play(checked, tiny_model):
    code, output = checked({"env.reward_weights": "{place:0.5,plaice:1}"})
    assert code == 0, output
    assert re.search(r"environment: row 0: the reply .* earns \d+ \(length \d+, place 0\)", output)
    assert re.search(r'ok +group: 4 rollouts of row 0 \(.*data.jsonl:1\); mean reward .*\n +prompt: "Hi"', output)
    line = r'\d\. reward (\S+), advantage (\S+), length (\d+), place (\d) \(weight 0.5\), .*\n +(".*")\n +{"first"'
    rewards, advantages, lengths, _, texts = zip(*re.findall(line, output), strict=True)
    assert [float(each) for each in rewards] == [int(length) + place / 2 for place, length in enumerate(lengths)]
    assert list(map(float, advantages)) == pytest.approx(oracle.advantages(list(map(float, rewards))), abs=1e-3)
    assert "warning reward weights: env.reward_weights: none of 8 rewards had a part called plaice" in output
    assert all(line.isprintable() for line in output.split("\n"))
    played = asyncio.run(first_group_of_a_run(checked.folder, tiny_model))
    assert list(map(json.loads, texts)) == [episode["text"] for episode in played]


@pytest.mark.slow
def test_a_reward_that_fails_only_on_real_replies_is_a_problem(checked):
    code, output = checked(prompt="fussy", settings={"policy.generation.max_new_tokens": 32})
    assert code == 2 and "ok      environment: row 0" in output
    assert re.search(r"PROBLEM group: .*4 failed(.|\n)*the reward function length: .*not what I expected", output)
    assert checked({"policy.generation.max_new_tokens": 32}, prompt="fussy", no_weights=True)[0] == 0


def test_gdpo_with_a_reward_of_one_part_is_a_problem(checked):
    settings = {"grpo.adv_estimator.name": "gdpo", "env.reward": f"{checked.folder}/mine.py:length"}
    code, output = checked(settings, no_weights=True)
    assert code == 2 and "gdpo needs a reward of two or more parts" in output


@pytest.mark.parametrize(
    ("settings", "machine", "reason"),
    [
        ({"cluster.gpus_per_node": 8}, {"count_gpus": 0}, "needs 1 GPU with policy.generation.backend=torch, and this"),
        ({}, {"host_memory": 1000}, "on the CPU, the weights for"),
        ({}, {"ray_address": "127.0.0.1:1"}, "RAY_ADDRESS names a cluster"),
    ],
)
def test_a_machine_that_cannot_run_the_model_says_so_and_finds_no_problem(
    checked, monkeypatch, settings, machine, reason
):
    for name, value in machine.items():
        monkeypatch.setattr(real_model, name, lambda value=value: value)
    code, output = checked(settings)
    assert code == 0 and "ok      environment: row 0" in output
    assert re.search(f"warning group: not played with the real model: .*{reason}", output)
