"""Whole runs with an agent: the shipped examples on their real libraries, the commands, and resuming."""

import json
import random
import sys
from collections import Counter, defaultdict
from itertools import cycle

import pytest
import torch

import nemo_rl
from nemo_rl.commands.check import check
from nemo_rl.commands.evaluate import evaluate
from nemo_rl.config.compose import load_config
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.prompts import load_prompts
from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.errors import InputError
from nemo_rl.processes.venvs import VenvSpec, ensure_venv
from nemo_rl.shipped import ROOT
from nemo_rl.types import Generation
from tests.rig import oracle
from tests.rig.configs import make_children, make_config
from tests.rig.launch import RIG, Experiment
from tests.rig.scripted import PLAIN, spell

EXAMPLES = ROOT / "examples/agents"
RUNNING_MAX = {"env.reward": None, "env.agent": f"{EXAMPLES}/running_max.py:play", "grpo.max_num_steps": 1}
NO_PROMPTS = [{"numbers": [n, 7, 4]} for n in range(3)]
# These get a venv of their own, which only the agent's processes see, so they never constrain our own packages.
LIBRARIES = VenvSpec(
    sys.executable,
    ("openai-agents==0.29.0", "langchain==1.7.1", "langchain-openai==1.8.11", "verifiers==0.3.1"),
    exclude_newer="2026-12-24T00:00:00Z",
)
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


class Sampler:
    """Stands in for a model that thinks and calls tools, which a random one does not. Its logprobs are the model's.

    Each reply has a name of its own, and an "ab" that the tokenizer would write as one token.
    """

    def __init__(self, model):
        self._model = oracle.load(model)
        self.turns = {}  # by the reply's name
        self._answers = defaultdict(lambda: cycle("35"))  # by a prompt's messages, so that a group's rewards differ

    def generate(self, request):
        draw = random.Random(request.seed)
        name = f"#{''.join(draw.choices('cdefghijk', k=6))}"
        prompt = PLAIN.decode(request.prompt_ids)
        text = f"{name} ab {next(self._answers[prompt.count('<|im_start|>')])}"
        if prompt.startswith("larger") and "<|im_start|>tool" not in prompt:
            text = f'{name} ab<tool_call>{{"name":"larger",  "arguments":{{"x":3,"y":5}}}}</tool_call>'
        ids = spell(f"<think>hm</think>{text}")
        tokens = [*request.prompt_ids, *ids]
        sampled = [False] * len(request.prompt_ids) + [True] * len(ids)
        with torch.no_grad():
            logprobs = oracle.logprobs(self._model, tokens, sampled).tolist()
        padded = [0.0] * len(request.prompt_ids) + logprobs
        self.turns[name] = {"token_ids": tokens, "sampled": sampled, "logprobs": padded, "text": text, "prompt": prompt}
        return Generation(ids, logprobs)

    def turns_of(self, episode):
        trained = PLAIN.decode([context[-1] for context in trained_tokens(episode["segments"])])
        return [turn for name, turn in self.turns.items() if name in trained]


def trained_tokens(segments):
    """Each sampled token, with all that stands before it."""
    return [tuple(s["token_ids"][: n + 1]) for s in segments for n, is_sampled in enumerate(s["sampled"]) if is_sampled]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "needs_library", "turns", "segments"),
    [
        ("openai_tools", False, 2, 1),
        ("openai_agents_sdk", True, 2, 1),
        ("langchain_agent", True, 2, 2),  # It does not send the thinking back.
        ("verifiers_env", True, 2, 2),  # The second question drops the first answer's thinking.
        ("command_line", False, 3, 3),  # Two drafts branch from one question, and then the thinking is dropped.
    ],
)
async def test_an_example_trains_the_sampled_ids_as_the_oracle_does(
    tmp_path, tiny_model, monkeypatch, example, needs_library, turns, segments
):
    for name, value in NO_TRACING.items():
        monkeypatch.setenv(name, value)
    if needs_library:
        children = make_children(make_config({"logger.log_dir": str(tmp_path)}))
        await ensure_venv(LIBRARIES, "the agents' libraries", children)
        [packages] = LIBRARIES.folder.glob("lib/python*/site-packages")
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{packages}")
    sampler = Sampler(tiny_model)

    async def generate(_, request):
        return sampler.generate(request)

    monkeypatch.setattr(TorchEngine, "generate", generate)
    settings = {
        "env.reward": None,
        "env.agent": f"{EXAMPLES}/{example}.py:play",
        "env.max_retries": 0,
        "env.max_processes": 1,
        "grpo.max_num_steps": 1,
        "grpo.num_prompts_per_step": 1,
        "grpo.num_generations_per_prompt": 5,
        "policy.tokenizer.chat_template": RIG / "templates/forgetful.jinja",
        "policy.max_total_sequence_length": 512,
        "policy.generation.max_new_tokens": 128,
        "policy.optimizer.name": "torch.optim.SGD",
        "policy.optimizer.kwargs.lr": 0.1,
    }
    run = await Experiment(tmp_path, tiny_model, settings, [{"prompt": "3 or 5?", "answer": 5}]).run()

    episodes = run.episodes()
    assert [(e["status"], len(e["segments"])) for e in episodes] == [("ok", segments)] * 5
    trained = Counter(token for episode in episodes for token in trained_tokens(episode["segments"]))
    assert trained == Counter(trained_tokens(sampler.turns.values()))
    played = [sampler.turns_of(episode) for episode in episodes]
    assert [len(each) for each in played] == [turns] * 5
    last_turns = [each[-1] for each in played]
    assert all(("<think>" in turn["prompt"]) == (segments == 1) for turn in last_turns)
    rewards = [float(turn["text"].endswith("5")) for turn in last_turns]
    assert [episode["reward"] for episode in episodes] == rewards

    wanted = oracle.load(tiny_model)
    with_advantages = list(zip(played, oracle.advantages(rewards), strict=True))
    oracle.train(wanted, with_advantages, run.config(), torch.optim.SGD(wanted.parameters(), 0.1))
    assert oracle.relative_error(oracle.load(tiny_model), oracle.load(run.saves / "step_1/model"), wanted) < 1e-3
    assert run.metrics[-1]["train/token_mult_prob_error"] < 1.0001


@pytest.mark.slow
def test_check_and_eval_play_an_agent_on_rows_with_no_prompt(tmp_path, tiny_model, capsys):
    rows = [{"numbers": [42, 7, 50]}, *NO_PROMPTS]
    run = Experiment(tmp_path, tiny_model, {**RUNNING_MAX, "policy.max_total_sequence_length": 256}, rows)
    config = run.config({"policy.generation.max_new_tokens": 32})
    assert check(config, Redactor(config)) == 0
    assert 'the reply "The answer is 42." earns 0.5, in 2 turns' in capsys.readouterr().out
    assert evaluate(config, Redactor(config), None, 2) == 0
    assert json.loads(capsys.readouterr().out)["num_rows"] == 4

    (tmp_path / "data.jsonl").write_text('{"digits": [1, 2]}')
    assert check(config, Redactor(config)) == 2
    assert "KeyError: 'numbers'" in capsys.readouterr().out


@pytest.mark.slow
async def test_a_finished_run_is_not_passed_off_as_another_agents(tmp_path, tiny_model):
    file = tmp_path / "agent.py"
    source = (EXAMPLES / "running_max.py").read_text()
    file.write_text(source)
    rows = [{**row, "prompt": "Hi"} for row in NO_PROMPTS]
    settings = {**RUNNING_MAX, "env.agent": f"{file}:play", "policy.max_total_sequence_length": 256}
    run = await Experiment(tmp_path, tiny_model, settings, rows).run()
    file.write_text(f"# A comment changes nothing.\n{source}")
    await run.run()
    with pytest.raises(InputError, match=r"env\.reward: .* was trained with another one"):
        await run.run({"env.agent": None})
    file.write_text(source.replace("larger:", "smaller:"))
    with pytest.raises(InputError, match=r"env\.agent: .* was trained with another one"):
        await run.run()


@pytest.mark.slow
def test_train_takes_an_agent(tmp_path, tiny_model):
    def agent_for(reward):
        async def play(client, row):
            await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
            return reward

        return play

    overrides = Experiment(tmp_path, tiny_model, {"grpo.max_num_steps": 1}, NO_PROMPTS).overrides()
    assert nemo_rl.train("grpo", overrides, agent=agent_for(0.25)).metrics[-1]["train/reward"] == 0.25
    assert nemo_rl.train("grpo", overrides, agent=agent_for(0.25)).checkpoint.name == "step_1"
    with pytest.raises(InputError, match=r"env\.agent: .* was trained with another one"):
        nemo_rl.train("grpo", overrides, agent=agent_for(0.5))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.reward=a.py:score", "env.reward: cannot be combined with env.agent"),
        ("data.default.system_prompt_file=a.txt", "system_prompt_file cannot be combined with env.agent"),
        ("env.agent=a.py", "env.agent: write FILE.py:FUNCTION"),
    ],
)
def test_what_an_agent_would_ignore_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_config("agent", [override])


def test_a_table_for_an_agent_needs_no_prompt_column(tmp_path):
    (tmp_path / "rows.csv").write_text("\nCity;Gold\nOslo, Norway;7\n")
    data = {"data.train.data_path": str(tmp_path / "rows.csv"), "data.train.output_key": "gold"}
    config = make_config(data, {"env.agent": "agent.py:play"})
    [prompt], _ = load_prompts(config.data, config.env)
    assert prompt.data == {"city": "Oslo, Norway", "gold": "7", "answer": "7"}
