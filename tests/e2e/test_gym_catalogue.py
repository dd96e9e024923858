"""The servers that docs/gym-servers.md says train do so, on the example rows that come with Gym.

All of them take many minutes and several venvs, so only a few run unless NEMO_RL_TEST_ALL_OF_GYM is set.
"""

import json
import os
import re
from itertools import batched

import pytest
import yaml

from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.environments.gym.installation import GymInstallation
from nemo_rl.environments.gym.served_model import NO_MODEL
from nemo_rl.gateway.server import Gateway
from nemo_rl.gateway.sessions import ROLLOUT_KEY
from nemo_rl.shipped import ROOT
from nemo_rl.types import Generation
from tests.rig.configs import make_children, make_config
from tests.rig.launch import Experiment, read_lines
from tests.rig.models import make_model
from tests.rig.scripted import PLAIN, spell

PAGE = (ROOT / "docs/gym-servers.md").read_text()
CONFIGS = dict(re.findall(r"^\| `(\w+)` \| `(\w+\.yaml)` \|", PAGE, re.MULTILINE))
JUDGED = [server for server in CONFIGS if f"| `{server}` |" in PAGE.partition("## These train with a judge")[2]]
ONE_FOR_EACH_AGENT = ("blackjack", "example_tool_call_multireward", "swe_pivot")
ALL = [*batched([server for server in CONFIGS if server not in JUDGED], 5), *batched(JUDGED, 5)]
BATCHES = ALL if os.environ.get("NEMO_RL_TEST_ALL_OF_GYM") else [ONE_FOR_EACH_AGENT]
WORTH_JUDGING = "## Solution\n```sql\nSELECT 1;\n```\n## Self Evaluation\n\\boxed{1}"  # Some ask no judge about less.
CONTEXT = 65536  # The tokenizer spends a token on each byte.


class GuessingEngine(TorchEngine):
    """Calls the first tool that it is offered in half of its replies, and otherwise makes a move or guesses."""

    async def generate(self, request):
        prompt = PLAIN.decode(request.prompt_ids)
        tool = re.search(r'"name": ?"([\w.-]+)"', prompt.partition("these tools:")[2])
        guesses = re.findall(r"<action>\w+</action>", prompt) or [r"Answer: \boxed{A}", "B"]
        if "Self Evaluation" in prompt or "evaluate the quality of a solution" in prompt or "SQL" in prompt:
            guesses = [WORTH_JUDGING]
        guess = guesses[request.seed // 2 % len(guesses)]
        call = tool and f'<tool_call>{{"name": "{tool[1]}", "arguments": {{}}}}</tool_call>'
        ids = spell(call if call and request.seed % 2 else guess)[: request.max_tokens]
        return Generation(ids, [-5.0] * len(ids))


async def gym_folder():
    config = make_config({"env.name": "nemo_gym"})
    return await GymInstallation(config.env.nemo_gym, NO_MODEL, make_children(config)).folder()


@pytest.mark.slow
async def test_the_manual_lists_each_of_gyms_servers_once():
    servers = [path.name for path in (await gym_folder() / "resources_servers").glob("[!_]*/")]
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted(servers)
    assert f"{len(CONFIGS) - len(JUDGED)} of the {len(servers)}" in PAGE and f"{len(JUDGED)} more" in PAGE


@pytest.mark.slow
@pytest.mark.parametrize("servers", list(BATCHES), ids="-".join)
async def test_every_example_row_is_played_and_scored(tmp_path, monkeypatch, servers):
    monkeypatch.setattr("nemo_rl.engines.torch_engine.TorchEngine", GuessingEngine)
    gym = await gym_folder()
    configs = [f"resources_servers/{server}/configs/{CONFIGS[server]}" for server in servers]
    rows = []
    for server, config in zip(servers, configs, strict=True):
        sections = yaml.safe_load((gym / config).read_text())
        agent = next(name for name, section in sections.items() if "responses_api_agents" in (section or ()))
        examples = read_lines(gym / "resources_servers" / server / "data/example.jsonl")
        rows += [{**row, "agent_ref": {"name": agent}} for row in examples]
    settings = {
        "env": "nemo_gym",
        "env.reward": None,
        "env.nemo_gym.config_paths": json.dumps(configs),
        "env.max_retries": 0,
        "policy.max_total_sequence_length": CONTEXT,
        "policy.generation.max_new_tokens": 128,
        "grpo.num_prompts_per_step": len(rows),
        "grpo.num_generations_per_prompt": 2,
        "grpo.max_num_steps": 1,
    }
    model = make_model(tmp_path / "model", max_position_embeddings=CONTEXT)
    if set(servers) & set(JUDGED):
        settings |= {"judge.model_name": model, "judge.max_total_sequence_length": CONTEXT}

    asked = set()  # the groups of the rollouts for which the judge was asked

    def note_judge_call(gateway, http, body):
        session = gateway._chat.sessions.named(body["metadata"][ROLLOUT_KEY])
        asked.add(session.group)
        return session.judge_calls

    monkeypatch.setattr(Gateway, "_judge_calls", note_judge_call)

    run = await Experiment(tmp_path / "run", model, settings, rows).run()

    episodes = run.episodes()
    assert len(episodes) == 2 * len(rows)
    assert not {(episode["row"], episode["error"]) for episode in episodes if episode["reward"] is None}
    assert all(any(segment["sampled"]) for episode in episodes for segment in episode["segments"])
    assert len({episode["agent"] for episode in episodes if episode["segments"]}) == len(servers)
    judged_agents = {episode["agent"] for episode in episodes if episode["group"] in asked}
    assert len(judged_agents) == len(set(servers) & set(JUDGED)), judged_agents
