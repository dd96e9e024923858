"""Lists of rewards, their parts and weights, and TRL's and verl's forms, through the real runner and gateway."""

import asyncio
import json
import math
import runpy
import textwrap
from contextlib import AsyncExitStack

import psutil
import pytest

from nemo_rl.algorithm.advantages import with_step_advantages
from nemo_rl.config.rules import conflicts
from nemo_rl.data.prompts import load_prompts
from nemo_rl.environments.gym.result import read_result
from nemo_rl.environments.python.environment import PythonEnvironment
from nemo_rl.errors import InputError
from nemo_rl.gateway.template import Template
from nemo_rl.rollout.penalties import Penalties
from nemo_rl.rollout.reward_weights import RewardWeights
from nemo_rl.rollout.runner import RolloutRunner, RunLength
from nemo_rl.types import Episode, Group, Prompt
from tests.rig.configs import make_children, make_config
from tests.rig.scripted import serve, spell, user

HEADER = """\
import asyncio, json, os, time
def note(value):
    with open(os.path.join(os.path.dirname(__file__), "notes"), "a") as file:
        print(json.dumps(value), file=file)
"""
# What does not depend on where a function runs is tested in the driver, and with `-m slow` in processes too.
both_places = pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])


class Rewards:
    def __init__(self, runner, engine, folder):
        self.runner = runner
        self.engine = engine
        self._notes = folder / "notes"

    async def play(self, texts, row=None, **options):
        """The episodes of a group in which the model says `texts`, and then "ok"."""
        self.engine.script.extend(map(spell, texts))
        prompt = Prompt(0, row or {}, {"input": [user("Q?")]}, dataset="sums")
        return await self.runner.play(prompt, 0, len(texts), **options)

    @property
    def notes(self):
        return [json.loads(line) for line in self._notes.read_text().splitlines()] if self._notes.exists() else []


@pytest.fixture
def in_process():
    return False


@pytest.fixture
async def start(tmp_path, in_process):
    """Starts the functions of some source that `reward` names, with no retries."""
    before = set(psutil.Process().children(recursive=True))
    async with AsyncExitStack() as stack:

        async def start(source, reward, settings=None, **env):
            (tmp_path / "mine.py").write_text(HEADER + textwrap.dedent(source).lstrip("\n"))

            def refer(name):
                return name if ":" in name else f"{tmp_path}/mine.py:{name}"

            reward = refer(reward) if isinstance(reward, str) else list(map(refer, reward))
            place = {"in_process": True} if in_process else {"max_processes": 1}
            env = {"reward": reward, "max_retries": 0, **place, **env}
            config = make_config({"env": env, "logger.log_dir": str(tmp_path)}, settings or {})
            served = await stack.enter_async_context(serve())
            chat = asyncio.Future()
            chat.set_result(served.chat)
            environment = PythonEnvironment(config.env, chat, make_children(config), {})
            stack.push_async_callback(environment.close)
            await environment.start()
            penalties = Penalties(config.reward_penalties, config.env.nemo_gym, config.grpo, served.chat.format.codec)
            runner = RolloutRunner(environment, penalties, config.env, config.grpo, 64, RunLength(40, 0.25))
            return Rewards(runner, served.engine, tmp_path)

        yield start
    assert set(psutil.Process().children(recursive=True)) <= before


RETURNS = "def first(text, row): return row['first']\nasync def second(text, row): return row['second']"


async def test_each_group_gets_its_own_prompt_which_is_rendered_once(start, monkeypatch):
    rewards, rendered, render = await start(RETURNS, "first"), [], Template.render

    def counted(template, messages, *others, **options):
        rendered.append(messages[-1]["content"])
        return render(template, messages, *others, **options)

    monkeypatch.setattr(Template, "render", counted)
    prompts = [Prompt(0, {"first": 1}, {"input": [{"role": "user", "content": text}]}) for text in ("one", "two two")]
    groups = await asyncio.gather(*(rewards.runner.play(prompt, group, 3) for group, prompt in enumerate(prompts)))
    asked = [{tuple(each.segments[0].token_ids[~each.segments[0].sampled]) for each in group} for group in groups]
    assert rendered == ["one", "two two"]
    assert len(asked[0]) == len(asked[1]) == 1 and asked[0] != asked[1]


@both_places
async def test_one_function_returns_a_number_or_parts(start):
    rewards = await start(RETURNS, "first", reward_weights={"a": 10, "c": -1})
    for returned, reward, parts, info in [
        (0.5, 0.5, {}, {}),
        ({"a": 1, "b": True, "c": None, "why": "so"}, 11, {"a": 1, "b": 1}, {"why": "so"}),
        ({"score": 2, "a": 7, "pred": ["x"]}, 2, {"a": 7}, {"pred": ["x"]}),
        ({"reward": 3, "score": 2, "ratio": math.inf}, 3, {"score": 2}, {"ratio": math.inf}),
    ]:
        [episode] = await rewards.play(["hi"], {"first": returned})
        assert (episode.reward, episode.env_reward, episode.text) == (reward, reward, "hi")
        assert (episode.rewards, episode.info) == (parts, info)
    for returned, error in [
        (None, "the reward function returned None, not a number"),
        ({"a": 1, "b": math.nan}, "the reward's part b is nan"),
        ({"score": "1"}, "the reward function returned '1' as its score, not a number"),
        ({"why": "so"}, "the reward function returned {'why': 'so'}, which holds no number"),
    ]:
        [episode] = await rewards.play(["hi"], {"first": returned})
        assert (episode.status, episode.reward, episode.error) == ("failed", None, error)


@both_places
async def test_each_function_of_a_list_is_a_part(start, tmp_path):
    rewards = await start("note('imported')\n" + RETURNS, ["first", "second"], reward_weights={"second": 3, "a": 10})
    for first, second, reward, parts in [
        (1, 2, 7, {"first": 1, "second": 2}),
        (None, 2, 6, {"second": 2}),
        ({"score": None, "c": 1}, 0, 0, {"second": 0}),
        ({"score": 1, "acc": 5}, {"score": 2, "acc": 6}, 7, {"first": 1, "acc": 5, "second": 2, "second/acc": 6}),
        (1, {"a": 1, "b": 2}, 1 + 3 * (10 + 2), {"first": 1, "second": 3, "a": 1, "b": 2}),
        ({"second": 4}, {"second": 1, "b": 2}, 4 + 3 + 2, {"first": 4, "first/second": 4, "second": 1, "b": 2}),
    ]:
        [episode] = await rewards.play(["hi"], {"first": first, "second": second})
        assert (episode.reward, episode.rewards) == (reward, parts)
        assert sum(weight * parts[name] for name, weight in episode.part_weights.items()) == reward
    for row, error in [
        ({"first": 1}, f"the reward function second: {tmp_path}/mine.py:7, in second: "),
        ({"first": 1, "second": -math.inf}, "the reward's part second is -inf"),
        ({"first": "1", "second": 1}, "the reward function first returned '1', not a number"),
        ({"first": None, "second": None}, "no reward function applies to this row: first, second returned None"),
    ]:
        [episode] = await rewards.play(["hi"], row)
        assert (episode.status, episode.text) == ("failed", "hi") and episode.error.startswith(error)
    assert rewards.notes == ["imported"]


@both_places
async def test_a_weight_that_does_nothing_is_reported_once_after_a_steps_rewards(start, caplog):
    step = {"grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 2}
    rewards = await start(RETURNS, ["first", "first"], step, reward_weights={"frist": 2, "first_2": 2, "acc": 2})
    row = {"first": {"score": 1, "acc": 1}}
    await rewards.play(["a"] * 5, row, stream="validation 0")
    await rewards.play(["a"] * 3, row)
    assert not caplog.messages
    await rewards.play(["a"] * 9, row)
    rewards.runner.weights.report_unused()
    [warning] = caplog.messages
    assert "a part called frist or acc. Their parts are: first, first_2. acc: only logged" in warning


@both_places
async def test_gdpo_refuses_a_reward_of_one_part(start):
    step = {"grpo.num_prompts_per_step": 1, "grpo.num_generations_per_prompt": 2, "grpo.adv_estimator.name": "gdpo"}
    rewards = await start(RETURNS, "first", step)
    with pytest.raises(InputError, match="gdpo needs a reward of two or more parts"):
        await rewards.play(["a", "b"], {"first": {"score": 1, "a": 1, "b": 1}})


@both_places
async def test_a_function_of_no_known_form_is_refused_by_name(start):
    with pytest.raises(InputError, match=r"odd: it is called as \(text, row\).*TRL's form.*verl's"):
        await start(RETURNS + "\ndef odd(reply): ...", ["first", "odd"])


@pytest.mark.slow
async def test_trls_own_functions_give_what_they_give_when_called_directly(start):
    names = ["accuracy_reward", "think_format_reward"]
    rewards = await start("", [f"trl.rewards:{name}" for name in names], reward_weights={names[1]: 0.25})
    texts = [r"<think>so</think> \boxed{\frac{1}{2}}", r"\boxed{0.5}", r"<think>no</think>\boxed{3}", "none"]
    played = [
        await rewards.play(texts, {"prompt": prompt, "solution": solution})
        for prompt, solution in [([user("Q?")], r"$\frac{1}{2}$"), ("Q?", "3"), ([user("Q?")], "no gold at all")]
    ]

    from trl.rewards import accuracy_reward, accuracy_rewards, think_format_reward

    completions = [[{"role": "assistant", "content": text}] for text in texts]
    try:
        accuracies = [accuracy_reward(completions, [gold] * 4) for gold in (r"$\frac{1}{2}$", "3", "no gold at all")]
    finally:
        accuracy_rewards._grader._process.kill()
        accuracy_rewards._grader._process.wait()
    formats = think_format_reward(completions)
    assert (accuracies, formats) == ([[1, 1, 0, 0], [0, 0, 1, 0], [None] * 4], [1, 0, 1, 0])
    for episodes, wanted in zip(played, accuracies, strict=True):
        assert [episode.rewards.get(names[0]) for episode in episodes] == wanted
        assert [episode.rewards[names[1]] for episode in episodes] == formats
        assert [episode.reward for episode in episodes] == [
            (a or 0) + f / 4 for a, f in zip(wanted, formats, strict=True)
        ]
    assert played[1][2].info["gold_parsed"] == "[3, '3']"


@both_places
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_trls_form_gets_its_whole_group_once_with_what_trl_passes(start, kind):
    source = f"""
        {kind} rank(completions, trainer_state, log_extra, log_metric, **others):
            others["tests"][0].append("spoilt")
            note([completions, others, trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch])
            log_extra("place", ["first", "second"])
            log_metric("effort", 1), log_metric("effort", 2)
            return (n for n in range(len(completions)))
    """
    rewards = await start(source, "rank", max_concurrency=1)
    for prompt, completions in [("Q?", ["a", "bc"]), ([user("Q?")], [[assistant("a")], [assistant("bc")]])]:
        episodes = await rewards.play(["a", "bc"], {"prompt": prompt, "tests": [1], "completion": "gold"}, step=6)
        others = {"prompts": [prompt] * 2, "completion_ids": [spell("a"), spell("bc")], "tests": [[1, "spoilt"], [1]]}
        assert rewards.notes[-1] == [completions, others, 6, 40, 1.5]
        assert [(each.reward, each.info["place"]) for each in episodes] == [(0, "first"), (1, "second")]
        assert episodes[0].rewards == {"effort": 1.5}
    assert len(rewards.notes) == 2


def assistant(content):
    return {"role": "assistant", "content": content}


RANKS = """
    def alone(text, row):
        return 100 / len(text)
    def rank(completions):
        note(completions)
        if "hang" in completions:
            time.sleep(60)
        if "short" in completions:
            return [1]
        assert "spoil" not in completions
        return [float("nan") if text == "nan" else sorted(completions).index(text) for text in completions]
"""
PLAIN = {"prompt": "Q?"}


@both_places
async def test_a_group_is_ranked_once_its_retries_are_over_and_without_those_that_failed(start):
    rewards = await start(RANKS, ["alone", "rank"], max_retries=1, max_concurrency=1)
    rewards.engine.script.extend(map(spell, ["z", "", "", "b", "", "c"]))  # the last two are retries
    episodes = await rewards.runner.play(Prompt(0, PLAIN, {"input": [user("Q?")]}), 0, 4)
    assert rewards.notes == [["z", "c", "b"]]
    assert [episode.reward for episode in episodes] == [102, None, 101, 100]
    assert "alone" in episodes[1].error and "ZeroDivisionError" in episodes[1].error

    [validated] = await rewards.play(["ab"], PLAIN, stream="validation 0")
    assert validated.rewards == {"alone": 50, "rank": 0}


@both_places
async def test_a_failed_call_plays_the_group_again_and_a_bad_value_fails_its_own_episode(start):
    rewards = await start(RANKS, "rank", max_retries=1)
    episodes = await rewards.play(["spoil", "a"], PLAIN)
    assert rewards.notes == [["spoil", "a"], ["ok", "ok"]] and [each.text for each in episodes] == ["ok", "ok"]
    assert len({request.seed for request in rewards.engine.requests}) == 4

    bad, good = await rewards.play(["nan", "z"], PLAIN)
    assert (bad.status, bad.error, bad.text, good.reward) == ("failed", "the reward is nan", "nan", 1)

    rewards.engine.script.extend(map(spell, ["spoil", "a"]))
    episodes = await rewards.play(["short", "a"], PLAIN)
    assert all(each.status == "failed" and "gave 1 rewards for 2 completions" in each.error for each in episodes)


async def test_a_group_that_is_late_or_cancelled_leaves_the_next_one_whole(start):
    rewards = await start(RANKS, ["rank"], reward_timeout_s=0.5)
    late = await rewards.play(["hang", "a"], PLAIN)
    assert {each.error for each in late} == {"the reward function rank was killed after env.reward_timeout_s=0.5"}
    playing = asyncio.create_task(rewards.play(["hang", "b"], PLAIN))
    while len(rewards.notes) < 2:
        await asyncio.sleep(0.01)
    playing.cancel()
    assert [each.reward for each in await rewards.play(["d", "c"], PLAIN)] == [1, 0]


VERL = """
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        note([data_source, ground_truth, extra_info])
        right = solution_str == str(ground_truth)
        return {"score": extra_info.get("bonus", 1) if right else -1, "reward": 9, "acc": right, "pred": solution_str}
"""


@both_places
async def test_verls_form_gives_what_it_gives_when_called_directly(start, tmp_path):
    rewards = await start(VERL, "compute_score")
    row = {"data_source": "gsm", "reward_model": {"ground_truth": 42}, "extra_info": {"bonus": 5}, "answer": "no"}
    episodes = await rewards.play(["42", "7"], row)
    added = {"num_turns": 2, "rollout_reward_scores": {}}
    assert rewards.notes[0] == ["gsm", 42, {"bonus": 5, **added}]
    compute_score = runpy.run_path(str(tmp_path / "mine.py"))["compute_score"]
    for episode in episodes:
        direct = compute_score("gsm", episode.text, 42, row["extra_info"])
        assert (episode.reward, episode.rewards["acc"]) == (direct["score"], direct["acc"])
        assert episode.info == {"pred": direct["pred"]}
    assert [episode.reward for episode in episodes] == [5, -1]

    await rewards.play(["a"], {"answer": "7"})
    await rewards.play(["a"], {"reward_model": '{"ground_truth": [1]}', "extra_info": None})  # as a table has it
    assert rewards.notes[-2:] == [["sums", "7", added], ["sums", [1], added]]
    [episode] = await rewards.play(["a"], {"label": "7"})
    assert episode.status == "failed" and "needs a ground_truth" in episode.error


def gyms(reward, **parts):
    return read_result({"reward": reward, "response": {"output": []}, "reward_components": parts}, "mine", False)


@pytest.mark.parametrize("settings", [{"env.reward_weights.right": 2}, {"grpo.adv_estimator.name": "gdpo"}], ids=str)
def test_components_that_add_up_only_by_chance_are_neither_weighted_nor_compared(settings):
    plain, config = make_config(), make_config(settings)
    assert RewardWeights(plain.env, plain.grpo).apply(gyms(1, right=1, tidy=1), True).reward == 1
    with pytest.raises(InputError, match="add up to the reward, but mine gave 1 for"):
        RewardWeights(config.env, config.grpo).apply(gyms(1, right=1, tidy=1), True)


def test_gdpo_refuses_a_plain_number_beside_parts():
    in_parts = Episode("ok", reward=1, rewards={"a": 1, "b": 0}, part_weights={"a": 1, "b": 1})
    group = Group(0, 7, 0, (Episode("ok", reward=-1), in_parts))
    with pytest.raises(InputError, match="in row 7 some rewards have parts"):
        with_step_advantages([group], make_config({"grpo.adv_estimator.name": "gdpo"}).grpo)


def test_in_async_the_parts_are_reviewed_once_a_whole_step_must_have_arrived():
    step = {"grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 2, "grpo.async_grpo.enabled": True}
    config = make_config(step, {"grpo.adv_estimator.name": "gdpo"})
    weights = RewardWeights(config.env, config.grpo)
    outcomes = [gyms(1)] * 4 + [gyms(1, a=1, b=0)] * 4
    assert [weights.apply(outcome, True).reward for outcome in outcomes] == [1] * 8


def test_the_parts_are_not_reviewed_until_a_light_dataset_has_had_a_turn(caplog):
    step = {"grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 2}
    config = make_config(step, {"grpo.adv_estimator.name": "gdpo", "env.reward_weights": {"a": 3}})
    with_parts, without = (RewardWeights(config.env, config.grpo, ["heavy", "light"]) for _ in range(2))
    for weights in [with_parts, without] * 20:
        weights.apply(gyms(1), True, "heavy")
    assert with_parts.apply(gyms(1, a=1, b=0), True, "light").reward == 3 and not caplog.text
    with pytest.raises(InputError, match="gdpo needs a reward of two or more parts"):
        without.apply(gyms(1), True, "light")


@both_places
async def test_an_entry_keeps_its_name_on_a_row_that_the_earlier_function_does_not_score(start):
    rewards = await start(RETURNS, ["first", "second"])
    for first in ({"x": 1}, None):
        [episode] = await rewards.play(["a"], {"first": first, "second": {"x": 5}})
        assert episode.rewards["second/x"] == 5


@both_places
async def test_the_other_forms_see_the_datasets_columns_and_its_output_key(start, tmp_path):
    rows = [{"prompt": "a", "gold": "1", "tests": "t"}, {"prompt": "b", "gold": "2", "ground_truth": "3"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data.train.data_path": str(tmp_path / "rows.jsonl"), "data.train.output_key": "gold"}
    prompts, _ = load_prompts(make_config(data).data)
    source = """
        def trl(completions, tests, **_): return [10 * (each is None) for each in tests]
        def verl(data_source, solution_str, ground_truth, extra_info): return float(ground_truth)
    """
    rewards = await start(source, ["trl", "verl"])
    [episode] = await rewards.runner.play(prompts[1], 0, 1)
    assert episode.rewards == {"trl": 10, "verl": 2}


def test_a_validation_file_does_not_fall_back_on_the_default_reward():
    train = {"data.train.data_path": [{"data_path": "a.jsonl", "reward": "mine.py:score", "name": "a"}]}
    [refusal] = conflicts(make_config(train, {"data.validation.data_path": "held_out.jsonl"}))
    assert "held_out.jsonl does not" in refusal
    assert not conflicts(make_config(train, {"data.validation.data_path": "b.jsonl", "data.validation.name": "a"}))
