"""A real Gym verifier's `reward_components` are weighted, logged, and compared one by one."""

import zlib

import pytest

from tests.rig import oracle
from tests.rig.launch import NOISE_GYM, Experiment


@pytest.mark.slow
async def test_gyms_components_reach_the_metrics_the_records_and_gdpo(tmp_path, tiny_model):
    settings = {"env.reward_weights.less": 3, "grpo.adv_estimator.name": "gdpo", "grpo.max_num_steps": 1}
    run = await Experiment(tmp_path, tiny_model, NOISE_GYM | settings, [{"prompt": "Hi", "do": "parts"}] * 2).run()
    episodes = run.episodes()
    for episode in episodes:
        noise = zlib.crc32(episode["text"].encode()) % 1000 / 1000
        assert episode["rewards"] == pytest.approx({"more": noise + 1, "less": -1})
        assert episode["reward"] == pytest.approx(noise - 2)
    wanted = oracle.gdpo_advantages([[each["rewards"] for each in group] for group in run.groups()], {"less": 3})
    assert [episode["advantage"] for episode in episodes] == pytest.approx(wanted)
    assert run.metrics[-1]["train/rewards/less"] == -1
