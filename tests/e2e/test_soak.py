"""A short form of `python -m tests.rig.soak`."""

import pytest

from tests.rig.soak import Soak


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_killing_the_driver_a_rank_an_engine_and_gym_loses_no_prompt_and_leaves_no_process(tmp_path, tiny_model):
    soak = Soak(tmp_path, tiny_model, kills=5, seed=0)
    assert soak.execute() == []
    assert {kill.victim for kill in soak.done if kill.moment == "save"} == {"driver", "rank", "engine", "gym"}

    rollouts = soak.run.logs / "rollouts"
    (rollouts / "step_2.jsonl").write_bytes((rollouts / "step_1.jsonl").read_bytes())
    soak.check_account()
    assert soak.faults[:2] == ["groups that were lost: [2, 3]", "groups that were repeated: [0, 1]"]
