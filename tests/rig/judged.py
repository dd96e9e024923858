"""Rewards that ask the judge, and a run in which one of Gym's own servers does."""

import json
import zlib

QUESTION = [{"role": "user", "content": "Is it good?"}]


async def verdict(text, row, judge):
    """The reward varies with the reply, so that the policy's weights move."""
    reply = await judge.chat.completions.create(model="judge", messages=QUESTION, max_tokens=6)
    return {"reward": zlib.crc32(text.encode()) % 100 / 100, "verdict": "said: " + reply.choices[0].message.content}


def gym_settings(server, judge, config=None):
    """For an `Experiment` on the server's example rows."""
    return {
        "env": "nemo_gym",
        "env.reward": None,
        "env.max_retries": 0,
        "env.nemo_gym.config_paths": json.dumps([f"resources_servers/{server}/configs/{config or server}.yaml"]),
        "data.train.data_path": f"resources_servers/{server}/data/example.jsonl",
        "grpo.max_num_epochs": 3,
        "judge.model_name": judge,
        "judge.max_new_tokens": 16,
        "policy.max_total_sequence_length": 512,
        "checkpointing.enabled": False,
    }


def check_three_judged_steps(run):
    """Of `equivalence_llm_judge`, which returns each reply of its judge."""
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    episodes = run.episodes()
    assert episodes and all(episode["reward"] is not None for episode in episodes)
    for episode in episodes:
        [evaluation] = episode["info"]["judge_evaluations"]
        assert evaluation["response"]["model"] == "judge"
        assert 0 < evaluation["response"]["usage"]["output_tokens"] <= 16
        assert len(episode["segments"]) == 1
