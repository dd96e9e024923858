"""A short form of `python -m tests.rig.soak`."""

import pytest

from tests.rig.soak import Soak


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_killing_the_driver_a_rank_an_engine_and_gym_loses_no_prompt_and_leaves_no_process(tmp_path, tiny_model):
    soak = Soak(tmp_path, tiny_model, kills=5, seed=0)
    assert soak.execute() == []
    assert {kill.victim for kill in soak.done if kill.moment == "save"} == {"driver", "rank", "engine", "gym"}
