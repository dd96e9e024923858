"""Whole runs on several datasets, each with its own weight and environment."""

import json
from collections import Counter

import pytest
import torch

from nemo_rl.checkpoint.store import saved_steps
from nemo_rl.commands.check import check
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import InputError
from tests.rig import oracle
from tests.rig.launch import NOISE_GYM, REWARDS, Experiment

CODE = """
def length(text, row):
    return 100 + len(text)

async def play(client, row):
    reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": row["ask"]}])
    return -1 - len(reply.choices[0].message.content or "")
"""
CURRICULUM = {"data.curriculum.enabled": True, "data.curriculum.patience": 1, "data.curriculum.rest_passes": 2}


def listed(folder, **datasets):
    """Writes each dataset's `rows` to a file of its name, and returns the list as an override spells it."""
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(CODE)
    entries = []
    for name, keys in datasets.items():
        keys = {**keys, "data_path": folder / f"{name}.jsonl"}
        keys["data_path"].write_text("".join(json.dumps(row) + "\n" for row in keys.pop("rows")))
        entries.append(",".join(f"{key}:'{value}'" for key, value in keys.items()))
    return "[" + ",".join(f"{{{entry}}}" for entry in entries) + "]"


def prompts(count, **columns):
    return [{"prompt": f"Row {n}", **columns} for n in range(count)]


def shares(run):
    return [Counter(group[0]["dataset"] for group in run.groups(line["step"])) for line in run.metrics]


async def test_each_dataset_has_its_share_and_its_reward_in_training_and_validation(tmp_path, tiny_model):
    small = {"rows": prompts(2), "reward": tmp_path / "own.py:length"}
    mix = listed(tmp_path, big={"rows": prompts(6), "weight": 2}, small=small)
    validation = listed(tmp_path, held_out={"rows": prompts(1), "name": "small"}, other={"rows": prompts(1)})
    settings = {"data.train.data_path": mix, "data.validation.data_path": validation, "grpo.val_at_end": True}
    run = Experiment(tmp_path, tiny_model, {**settings, "grpo.num_prompts_per_step": 3, "grpo.max_num_steps": 9})
    await run.run()
    assert shares(run) == [{"big": 2, "small": 1}] * 3
    for episode in run.episodes():
        assert episode["reward"] == 100 + len(episode["text"]) if episode["row"] >= 6 else episode["reward"] < 1
    assert run.metrics[-1]["validation/small/accuracy"] >= 100 > run.metrics[-1]["validation/other/accuracy"]

    with pytest.raises(InputError, match=r"data\.train\.weight: .* was trained with weights"):
        await run.run({"data.train.data_path": mix.replace("weight:'2',", "")})
    (tmp_path / "own.py").write_text(CODE.replace("100", "200"))
    with pytest.raises(InputError, match=r"data\.train\.reward: .* was trained with another one"):
        await run.run()


@pytest.mark.slow
def test_check_tries_each_dataset_on_its_own_environment(tmp_path, tiny_model, capsys):
    agent = {"rows": [{"ask": "Hi"}], "agent": tmp_path / "own.py:play"}
    broken = {"rows": prompts(1, do="raise"), "reward": f"{REWARDS}:noise"}
    mix = listed(tmp_path, big={"rows": prompts(6), "weight": 2}, asks=agent, broken=broken)
    config = Experiment(
        tmp_path, tiny_model, {"data.train.data_path": mix, "checkpointing.resume_from": tmp_path}
    ).config()
    assert check(config, Redactor(config)) == 2
    output = capsys.readouterr().out
    assert "an epoch has 11 groups: big 55% (1.0 passes), asks 27% (3.0 passes), broken 18% (2.0 passes)" in output
    assert "training (asks) data: 1 rows, whose messages the agent writes" in output
    assert "row 6 (asks): the reply" in output
    assert "PROBLEM resume_from: checkpointing.resume_from: " in output
    assert "PROBLEM environment: row 7 (broken)" in output


@pytest.mark.slow
def test_a_mixed_run_with_a_curriculum_that_is_killed_and_resumed_ends_as_an_unbroken_one(tmp_path, tiny_model):
    mix = listed(
        tmp_path,
        gym={"rows": prompts(5), "weight": 1, "agent_ref": "noise_agent"},
        python={"rows": prompts(2, do="constant") + prompts(3), "weight": 2, "reward": f"{REWARDS}:noise"},
        agent={"rows": [{"ask": "Hi"}, {"ask": "Ho"}], "agent": tmp_path / "own.py:play"},
    )
    settings = {**NOISE_GYM, **CURRICULUM, "data.train.data_path": mix, "grpo.num_prompts_per_step": 4}
    settings |= {"grpo.max_num_steps": 12, "grpo.max_num_epochs": 9, "checkpointing.save_period": 2}
    # Replies that are sampled side by side round differently with their timing.
    settings |= {"env.max_concurrency": 1, "reward_penalties.penalize_empty_final_answer": True}
    whole, broken = (Experiment(tmp_path / name, tiny_model, settings) for name in ("whole", "broken"))
    with whole.start() as driver:
        assert driver.wait() == 0
    with broken.start() as driver:
        driver.until(lambda: len(broken.metrics) >= 5 and saved_steps(broken.saves), pause=0.002)
        driver.process.kill()
    assert saved_steps(broken.saves)[-1] < 12
    with broken.start() as driver:
        assert driver.wait() == 0 and "at step 0" not in driver.output

    assert shares(whole) == [{"gym": 1, "python": 2, "agent": 1}] * 12
    visits = Counter(group[0]["row"] for group in whole.groups())
    assert 1 < max(visits[5], visits[6]) < min(visits[7], visits[8], visits[9]) / 1.5
    assert all(episode["reward"] < 0 for episode in whole.episodes() if episode["dataset"] == "agent")
    assert all(episode["agent"] == "noise_agent" for episode in whole.episodes() if episode["dataset"] == "gym")
    assert broken.episodes() == whole.episodes()
    assert torch.equal(*(oracle.flat(oracle.load(run.saves / "step_12/model")) for run in (whole, broken)))
