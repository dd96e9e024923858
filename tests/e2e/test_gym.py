"""Whole runs through real NeMo Gym."""

import shutil
import zlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

from nemo_rl.algorithm.tree import path_to
from nemo_rl.config.secrets import Redactor
from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.errors import InputError
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.run import Run
from nemo_rl.shipped import ROOT
from nemo_rl.types import Generation
from tests.rig import oracle
from tests.rig.families import make_case
from tests.rig.launch import NOISE_GYM, RIG, Experiment, read_lines
from tests.rig.scripted import PLAIN, spell

COUNTER = "resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"
COUNTER_AGENT = {"name": "example_session_state_mgmt_simple_agent"}
COUNTER_RUN = {
    **NOISE_GYM,
    "env.nemo_gym.config_paths": f"[{COUNTER}]",
    "policy.max_total_sequence_length": 1280,
    "policy.generation.max_new_tokens": 128,
    "policy.optimizer.name": "torch.optim.SGD",
    "policy.optimizer.kwargs.lr": 0.1,
    "grpo.num_generations_per_prompt": 6,
    "data.shuffle": False,
}
SECRET = "sk-made-up-0123456789"


class CountingEngine(TorchEngine):
    """Plays the counter environment from a script, with the model's true logprobs. It remembers what it did."""

    turns: ClassVar[list] = []

    def reply_to(self, text, seed):
        turn = text.count("<|im_start|>assistant") - 1 - text.count("Earlier")
        increment = '<tool_call>{ "arguments":{"count" : %d},\n"name":"increment_counter" }</tool_call>'
        script = [
            "<think>about</think>" + increment % (1 + seed % 2),  # "ab" is spelt in two tokens
            '<tool_call>{"name": "get_counter_value", "arguments": {}}</tool_call>',
            f"fab {seed % 97}",
        ]
        return increment % 0 if "Forever" in text else "" if "Silent" in text else script[min(turn, 2)]

    async def generate(self, request):
        ids = spell(self.reply_to(PLAIN.decode(request.prompt_ids), request.seed))[: request.max_tokens]
        with torch.no_grad():
            logits = self._model_for_scores(torch.tensor([request.prompt_ids + ids])).logits[0].log_softmax(1)
        logprobs = [float(logits[len(request.prompt_ids) - 1 + n, token]) for n, token in enumerate(ids)]
        self.turns.append((tuple(request.prompt_ids), tuple(ids)))
        return Generation(ids, logprobs)

    @cached_property
    def _model_for_scores(self):
        return oracle.load(self._spec.model.path)


def counter_row(*messages):
    tools = read_lines(ROOT / "examples/data/counter_train.jsonl")[0]["responses_create_params"]["tools"]
    items = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(messages)]
    params = {"input": items, "tools": tools}
    return {"responses_create_params": params, "initial_count": 3, "expected_count": 5, "agent_ref": COUNTER_AGENT}


def trained_turns(episode):
    """(context, reply) for each run of sampled tokens."""
    for segment in episode["segments"]:
        ids, edges = segment["token_ids"], [False, *segment["sampled"], False]
        cuts = [n for n in range(len(ids) + 1) if edges[n] != edges[n + 1]]
        yield from (
            (tuple(ids[:start]), tuple(ids[start:end])) for start, end in zip(cuts[::2], cuts[1::2], strict=True)
        )


@pytest.mark.parametrize("version", ["0.4.0", pytest.param("0.7.0", marks=pytest.mark.slow)])
async def test_every_token_of_a_tool_agent_is_trained_once_in_its_own_context(
    tmp_path, tiny_model, monkeypatch, version
):
    monkeypatch.setattr("nemo_rl.engines.torch_engine.TorchEngine", CountingEngine)
    monkeypatch.setattr(CountingEngine, "turns", [])
    noise = {"prompt": "Hi", "agent_ref": {"name": "noise_agent"}}
    rows = [counter_row("Add two."), counter_row("Hello", "Earlier words", "Add two."), counter_row("Forever")]
    rows += [counter_row("x" * 650), counter_row("x" * 2000), counter_row("Silent")]
    rows += [{**noise, "do": "mask", "share": 0.5}, {**noise, "do": "raise"}]
    settings = {
        **NOISE_GYM,
        "env.nemo_gym.version": version,
        "env.nemo_gym.config_paths": f"[noise.yaml,{COUNTER}]",
        "policy.max_total_sequence_length": 1280,
        "policy.generation.max_new_tokens": 128,
        "policy.optimizer.name": "torch.optim.SGD",
        "policy.optimizer.kwargs.lr": 0.1,
        "grpo.num_prompts_per_step": len(rows),
        "grpo.num_generations_per_prompt": 6,
        "grpo.max_rollout_turns": 4,
        "env.max_retries": 0,
        "data.shuffle": False,
    }
    run = await Experiment(tmp_path, tiny_model, settings, rows).run()
    plain, with_history, forever, crowded, overlong, silent, masked, failing = run.groups()

    played = Counter(CountingEngine.turns)
    recorded = Counter(turn for episode in run.episodes() for turn in trained_turns(episode))
    assert not recorded - played and (played - recorded).total() == len(failing)
    for episode in plain + with_history:
        [segment], turns = episode["segments"], list(trained_turns(episode))
        assert episode["status"] == "ok" and len(turns) == 3
        assert f'"count":{5 if episode["reward"] else 4}' in PLAIN.decode(segment["token_ids"])
        assert episode["reward"] == ('"count" : 2' in PLAIN.decode(turns[0][1]))
    for group, turns in ((forever, {4}), (crowded, {1, 2})):
        assert all(e["status"] == "truncated" and e["reward"] is not None for e in group)
        assert {len(list(trained_turns(episode))) for episode in group} <= turns
    assert all((e["left_out"], e["reward"], e["segments"]) == ("no_room", None, []) for e in overlong)
    assert all(e["status"] == "ok" and [reply for _, reply in trained_turns(e)] == [(2,)] for e in silent)
    assert all((e["status"] == "filtered") == (e["advantage"] is None) for e in masked)
    assert all((e["status"], e["left_out"]) == ("filtered", "masked") for e in masked if e["reward"] < 0.5)
    assert all(e["status"] == "failed" and "on holiday" in e["error"] for e in failing)

    [metrics] = run.metrics
    assert metrics["train/token_mult_prob_error"] < 1.0001 and metrics["train/noise_agent/digits/mean"] == 3
    assert 0 < metrics[f"train/{COUNTER_AGENT['name']}/reward/mean"] < 1
    start, wanted = oracle.load(tiny_model), oracle.load(tiny_model)
    episodes = [(e["segments"], e["advantage"]) for e in run.episodes() if e["advantage"] is not None and e["segments"]]
    oracle.train(wanted, episodes, run.config(), torch.optim.SGD(wanted.parameters(), 0.1))
    assert oracle.relative_error(start, oracle.load(run.saves / "step_1/model"), wanted) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4.0", "0.7.0"])
async def test_a_rows_tools_variables_and_prefill_reach_the_prompt_through_gym(tmp_path, tiny_model, version):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }}" + (ROOT / "examples/templates/chatml_tools.jinja").read_text())
    rows = [
        {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "chat_form"}}]},
        {"prompt": "Hi", "tools": [{"name": "bare_form", "parameters": {"type": "object"}}]},
        {"prompt": "Hi", "chat_template_kwargs": {"mood": "cheerful"}},
        {"prompt": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]},
    ]
    settings = {
        **NOISE_GYM,
        "env.nemo_gym.version": version,
        "policy.tokenizer.chat_template": template,
        "policy.max_total_sequence_length": 1024,
        "grpo.num_prompts_per_step": len(rows),
        "data.shuffle": False,
    }
    run = await Experiment(tmp_path, tiny_model, settings, rows).run()
    assert [group[0].get("error") for group in run.groups()] == [None] * len(rows)
    chat_form, bare_form, variables, prefill = (
        PLAIN.decode(next(trained_turns(group[0]))[0]) for group in run.groups()
    )
    assert "chat_form" in chat_form
    assert "bare_form" in bare_form
    assert variables.startswith("cheerful")
    assert prefill.endswith("assistant\nWell,")


@pytest.mark.slow
def test_a_real_run_ignores_a_folder_called_nemo_gym_keeps_secrets_and_survives_a_server(tmp_path, tiny_model):
    seen = tmp_path / "seen"
    rows = [{"prompt": f"Row {n}", "log": str(seen), "x": {"n": [n, None]}} for n in range(999)]
    rows[0]["do"] = "raise"  # The verifier then prints its config.
    settings = {
        **NOISE_GYM,
        "env.nemo_gym.overrides.noise.resources_servers.noise.judge_api_key": "${oc.env:JUDGE_KEY}",
        "env.nemo_gym.num_copies": 2,
        "cluster.pass_env": "[MY_*]",
        "grpo.max_num_steps": 999,
        "data.shuffle": False,
    }
    run, script = Experiment(tmp_path, tiny_model, settings, rows), shutil.copy(ROOT / "examples/run_grpo.py", tmp_path)
    (tmp_path / "nemo_gym").mkdir()
    (tmp_path / "nemo_gym/__init__.py").write_text("raise SystemExit('shadowed')")
    with run.start(env={"JUDGE_KEY": SECRET, "MY_SETTING": "1", "OTHER_SETTING": "1"}, command=[script]) as driver:
        driver.until(lambda: len(run.metrics) >= 2)
        family = driver.family()
        assert not any(SECRET in " ".join(process.cmdline()) for process in family)
        listeners = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
        assert listeners <= {"127.0.0.1", "::ffff:127.0.0.1"}
        [head] = [process for process in family if process.name() == "gcs_server"]
        assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists()

        driver.gym_server("noise").kill()
        driver.until(lambda: "is started again" in driver.output and driver.gym_server("noise"))
        driver.gym_server("noise").kill()  # while it starts
        driver.until(lambda: driver.output.count("is started again") == 2)
        steps = len(run.metrics)
        driver.until(lambda: len(run.metrics) > steps + 2)
        driver.process.terminate()
        assert driver.wait() == 143
    assert (run.saves / f"step_{len(run.metrics)}").is_dir()
    assert [e["row"] for e in run.episodes() if e["status"] == "failed"] == [0] * 4
    for episode in run.episodes()[4:]:
        text = PLAIN.decode([token for _, reply in trained_turns(episode) for token in reply], skip_special_tokens=True)
        assert episode["reward"] == zlib.crc32(text.encode()) % 1000 / 1000

    calls = read_lines(seen)
    assert all(call["row"]["x"] == {"n": [int(call["row"]["prompt"][4:]), None]} for call in calls)
    env = calls[0]["env"]
    assert SECRET in env["NEMO_GYM_CONFIG_DICT"] and "MY_SETTING" in env
    assert not {"JUDGE_KEY", "OTHER_SETTING"} & env.keys()
    assert Path(env["VIRTUAL_ENV"], "bin/python").exists() and env["UV_PROJECT_ENVIRONMENT"] == env["VIRTUAL_ENV"]
    written = [path for folder in (run.logs, run.saves) for path in folder.rglob("*") if path.is_file()]
    assert any(b"Calling the judge" in path.read_bytes() for path in written)
    assert SECRET not in driver.output and not any(SECRET.encode() in path.read_bytes() for path in written)
    assert "max_new_tokens: 8" in (run.logs / "config.yaml").read_text()


@pytest.mark.slow
def test_hundreds_of_rollouts_are_in_flight_at_once_under_a_low_descriptor_limit(tmp_path, tiny_model):
    settings = {**NOISE_GYM, "grpo.num_prompts_per_step": 75, "grpo.max_num_steps": 1, "env.rollout_timeout_s": 200}
    run = Experiment(tmp_path, tiny_model, settings, [{"prompt": "Hi", "do": "crowd", "crowd": 300}] * 75)
    lower = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (256, r.getrlimit(r.RLIMIT_NOFILE)[1]))"
    with run.start(command=["-c", f"{lower}; from nemo_rl.cli import main; main()", "train"]) as driver:
        assert driver.wait() == 0
    assert Counter(episode["status"] != "failed" for episode in run.episodes()) == {True: 300}


@pytest.mark.slow
async def test_our_own_multi_turn_example_plays_two_spliced_turns(tmp_path, tiny_model):
    rows = read_lines(ROOT / "examples/data/running_max_train.jsonl")[:2]
    settings = {"env": None, "env.reward": None, "policy.max_total_sequence_length": 256, "grpo.max_val_samples": 2}
    run = await Experiment(tmp_path, tiny_model, settings, rows, recipe="multi_turn").run()
    for episode in run.episodes():
        [(_, first), (context, _)] = trained_turns(episode)
        assert len(episode["segments"]) == 1 and len(first) <= 8
        assert f"that or {rows[episode['row']]['numbers'][2]}?" in PLAIN.decode(context)


@pytest.mark.parametrize(
    ("changes", "row", "message"),
    [
        ({"env.nemo_gym.config_paths": "[gone.yaml]"}, {}, "Gym refuses its config"),
        ({"env.nemo_gym.venv": RIG}, {}, r"env\.nemo_gym\.venv: there is no"),
        pytest.param({}, {"agent_ref": {"name": "nobody"}}, "nobody.* noise_agent", marks=pytest.mark.slow),
    ],
)
async def test_a_wrong_gym_setting_is_an_input_error(tmp_path, tiny_model, changes, row, message):
    with pytest.raises(InputError, match=message):
        await Experiment(tmp_path, tiny_model, {**NOISE_GYM, **changes}, [{"prompt": "Hi", **row}]).run()


class SloppyEngine(CountingEngine):
    """Calls a tool, and then ends as the row's prompt says."""

    ENDINGS: ClassVar[dict] = {
        "Tidy": "<think>sum</think>five",
        "Echo": "<think>five</think>five",
        "Mute": "",
        "Broken": '<tool_call>{"name": </tool_call>',
        "Stray": "<think>sum</think>five</think>",
    }

    def reply_to(self, text, seed):
        if text.count("<|im_start|>assistant") == 1:
            return '<tool_call>{"name": "increment_counter", "arguments": {"count": 2}}</tool_call>'
        names = [name for name in self.ENDINGS if name in text]
        return self.ENDINGS[names[0] if seed % 2 else "Tidy"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4.0", "0.7.0"])
async def test_faults_of_form_change_rewards_and_the_advantages_of_their_turns(
    tmp_path, tiny_model, monkeypatch, version
):
    monkeypatch.setattr("nemo_rl.engines.torch_engine.TorchEngine", SloppyEngine)
    rows = [counter_row(name) for name in ("Tidy, briefly", "Echo", "Mute", "Broken", "Stray")]
    settings = {
        **COUNTER_RUN,
        "env.nemo_gym.version": version,
        "env.nemo_gym.effort_levels.low_string": "briefly",
        "env.nemo_gym.effort_levels.low_weight": 0.5,
        "env.nemo_gym.effort_levels.low_ub": 46,
        "reward_penalties.penalize_duplicated_reasoning": True,
        "reward_penalties.penalize_empty_final_answer": True,
        "grpo.invalid_tool_call_advantage": -5,
        "grpo.malformed_thinking_advantage": -2,
        "grpo.advantage_clip_low": -4,
        "grpo.use_leave_one_out_baseline": False,
        "grpo.seq_logprob_error_threshold": 2,
        "grpo.num_prompts_per_step": len(rows),
    }
    run = await Experiment(tmp_path, tiny_model, settings, rows).run()

    names = {tuple(spell(text)): name for name, text in SloppyEngine.ENDINGS.items()}
    seen, for_oracle = Counter(), []
    for row, group in enumerate(run.groups()):
        turns = [[reply for _, reply in trained_turns(episode)] for episode in group]
        endings = [names[last] for _, last in turns]
        rewards = [1.25 if row == 0 else float(ending not in ("Echo", "Mute")) for ending in endings]  # 23 tokens of 46
        assert [(episode["env_reward"], episode["reward"]) for episode in group] == [(1, each) for each in rewards]
        for episode, (call, last), advantage in zip(group, turns, oracle.advantages(rewards), strict=True):
            own = {"Broken": -4, "Stray": -2}.get(names[last], advantage)
            for_oracle.append((episode["segments"], [advantage] * len(call) + [own] * len(last)))
        seen.update(endings)
    assert set(seen) == set(SloppyEngine.ENDINGS)

    [metrics] = run.metrics
    assert metrics["train/reasoning_equal_to_final_answer_rate"] == seen["Echo"] / seen.total()
    assert metrics["train/empty_final_answer_rate"] == seen["Mute"] / seen.total()
    assert metrics["train/invalid_tool_call_rate"] == seen["Broken"] / (2 * seen.total())
    assert metrics["train/malformed_thinking_rate"] == seen["Stray"] / (2 * seen.total())
    start, wanted = oracle.load(tiny_model), oracle.load(tiny_model)
    oracle.train(wanted, for_oracle, run.config(), torch.optim.SGD(wanted.parameters(), 0.1))
    assert oracle.relative_error(start, oracle.load(run.saves / "step_1/model"), wanted) < 1e-3


class RoutingEngine(CountingEngine):
    """Gives the scripted replies the routes that the real engine finds for their tokens."""

    async def generate(self, request):
        reply = await super().generate(request)
        computed = replace(request, prompt_ids=request.prompt_ids + reply.token_ids[:-1], max_tokens=1)
        return replace(reply, routes=(await TorchEngine.generate(self, computed)).routes)


@pytest.mark.slow
async def test_the_samplers_experts_reach_the_trainer_through_gym(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl.engines.torch_engine.TorchEngine", RoutingEngine)
    batches, update = [], PolicyWorker.update

    def noting_update(worker, given, *others):
        batches.extend(given)
        return update(worker, given, *others)

    monkeypatch.setattr(PolicyWorker, "update", noting_update)
    path = make_case("dense_layer_among_experts", tmp_path / "model")
    experiment = Experiment(tmp_path, path, {**COUNTER_RUN, "grpo.num_prompts_per_step": 1}, [counter_row("Add two.")])
    config = experiment.config().changed({"policy.router_replay.enabled": True})  # Only the data's path is tested.
    assert await Run(config, Redactor(config)).execute() == 0

    model, replies = oracle.load(path), 0
    for batch in batches:
        spans = np.split(np.arange(len(batch.token_ids)), batch.span_lengths.cumsum()[:-1])
        for span, prefix in zip(spans, batch.span_prefixes, strict=True):
            tokens = np.concatenate([*(spans[each] for each in path_to(prefix, batch.span_prefixes)), span])
            assert (np.sort(batch.routes[tokens]) == oracle.routes(model, batch.token_ids[tokens].tolist())).all()
            replies += prefix >= 0
    assert replies == 6
