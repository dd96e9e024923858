"""Real Gym with the run's judge: which servers get it, and that none can score a rollout without its answer."""

import asyncio
from dataclasses import replace

import pytest

from nemo_rl.config.tree import nest
from nemo_rl.environments.gym.installation import GymInstallation
from nemo_rl.environments.gym.served_model import NO_MODEL
from nemo_rl.errors import InputError
from nemo_rl.types import Prompt, Rollout
from tests.rig.configs import make_children, make_config
from tests.rig.hosts import trainer
from tests.rig.launch import RIG
from tests.rig.scripted import scripted_judge, user

pytestmark = pytest.mark.slow


def gym_config(folder, **gym):
    return make_config({"env.name": "nemo_gym", "env.nemo_gym": gym, "logger.log_dir": str(folder)})


@pytest.mark.parametrize("version", ["0.4.0", "0.7.0"])
async def test_a_verifier_that_hides_the_judges_failure_fails_that_rollout_alone(tmp_path, version):
    config = gym_config(tmp_path, root=str(RIG / "gym"), config_paths=["careless.yaml"], version=version)
    judge, _ = scripted_judge(max_total_sequence_length=100)
    asks = [{"input": [user("Good?")]}, {"input": [user("?" * 200)]}, {"input": [user("Good?")], "unknown": 1}]
    rollouts = [Rollout(Prompt(0, {"ask": ask}, {"input": [user("Hi")]}), 0, 0) for ask in asks]
    async with trainer(config, judge=judge) as (env, served):
        await env.start()
        async with asyncio.timeout(120):
            well, overlong, refused_by_gym = await asyncio.gather(*map(env.run, rollouts), return_exceptions=True)
    assert well.reward == len("ok") and well.turns[0] in served.engine.turns and len(well.turns) == 1
    assert "judge.max_total_sequence_length=100" in str(overlong)
    assert "a call to the judge failed: 422" in str(refused_by_gym)


async def test_a_server_gets_the_judge_unless_it_has_one(tmp_path):
    lacking = ["abstention", "arena_judge", "frontierscience_judge", "text_to_sql"]
    paths = [f"resources_servers/{name}/configs/{name}.yaml" for name in (*lacking, "aalcr", "multichallenge")]
    own = {"entrypoint": "app.py", "openai_base_url": "http://127.0.0.1:1", "openai_api_key": "", "openai_model": "m"}
    overrides = {
        "Qwen3-235B-A22B-Instruct-2507-FP8": {"responses_api_models": {"openai_model": own}},  # aalcr's
        "multichallenge.resources_servers.multichallenge.judge_model_server.name": "policy_model",
    }
    config = gym_config(tmp_path, config_paths=paths, overrides=nest(overrides))

    async def list_servers(has_judge):
        model = replace(NO_MODEL, has_judge=has_judge)
        return await GymInstallation(config.env.nemo_gym, model, make_children(config)).list_servers()

    servers = await list_servers(has_judge=True)
    assert [server.folder.name for server in servers if server.asks_our_judge] == lacking
    models = {server.name for server in servers if server.kind == "responses_api_models"}
    assert models == {"policy_model", "nemo_rl_judge", "Qwen3-235B-A22B-Instruct-2507-FP8"}
    with pytest.raises(InputError, match=r"With judge\.model_name, the run gives it one"):
        await list_servers(has_judge=False)
