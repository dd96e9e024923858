"""Agents in their real processes, behind the real gateway and runner, with a scripted engine."""

import asyncio
import os
import textwrap
from collections import Counter
from contextlib import AsyncExitStack

import psutil
import pytest

from nemo_rl.environments.python import agent_pool
from nemo_rl.environments.python.agent_environment import AgentEnvironment
from nemo_rl.errors import InputError
from nemo_rl.job import _raise_descriptor_limit
from nemo_rl.rollout.penalties import Penalties
from nemo_rl.rollout.runner import RolloutRunner
from nemo_rl.types import Prompt
from tests.rig.configs import make_children, make_config
from tests.rig.scripted import scripted_judge, serve, spell
from tests.unit.test_reward_pool import has_ended, until

HEADER = """\
import asyncio, multiprocessing, openai, os, signal, subprocess, sys, time
async def ask(client, text="Hi"):
    reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}])
    return reply.choices[0].message.content
def note(*words):
    with open(os.path.join(os.path.dirname(__file__), "notes"), "a") as file:
        print(*words, file=file)
"""


class Agents:
    def __init__(self, runner, engine, notes):
        self.runner = runner
        self.engine = engine
        self._notes = notes

    async def play(self, *rows):
        groups = [self.runner.play(Prompt(n, row, {"input": []}), n, 1) for n, row in enumerate(rows)]
        return [episode for [episode] in await asyncio.gather(*groups)]

    @property
    def notes(self):
        return self._notes.read_text().split() if self._notes.exists() else []


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Starts the function `play` of some source, as on one core and with no retries."""
    monkeypatch.setattr(agent_pool, "count_cores", lambda: 1)
    before = set(psutil.Process().children(recursive=True))
    async with AsyncExitStack() as stack:

        async def start(source, settings=None, judge=None, **env):
            (tmp_path / "agent.py").write_text(HEADER + textwrap.dedent(source).lstrip("\n"))
            env = {"agent": f"{tmp_path}/agent.py:play", "max_retries": 0, **env}
            config = make_config({"env": env, "logger.log_dir": str(tmp_path)})
            served = await stack.enter_async_context(serve(settings, judge=judge))
            chat = asyncio.Future()
            chat.set_result(served.chat)
            suppliers = {"judge": served.judge_keys.issue} if judge else {}
            environment = AgentEnvironment(config.env, served.gateway.url, chat, make_children(config), suppliers)
            stack.push_async_callback(environment.close)
            await environment.start()
            penalties = Penalties(config.reward_penalties, config.env.nemo_gym, config.grpo, served.chat.format.codec)
            runner = RolloutRunner(environment, penalties, config.env, config.grpo, config.policy.max_new_tokens)
            return Agents(runner, served.engine, tmp_path / "notes")

        yield start
    assert set(psutil.Process().children(recursive=True)) <= before


async def test_each_mistake_fails_its_own_rollout_with_its_own_error(start, tmp_path):
    agents = await start("""
        async def play(client, row):
            if row["do"] == "no call":
                return 1
            if row["do"] == "bad call":
                try:
                    await client.chat.completions.create(model="any", messages=[{"role": "nobody", "content": "?"}])
                except openai.BadRequestError:
                    return 0
            text = await ask(client)
            if row["do"] == "exit":
                sys.exit(3)
            return {"text": text, "nan": float("nan"), "well": len(text)}[row["do"]]
    """)
    actions = ("well", "raise", "no call", "bad call", "text", "nan", "exit")
    well, raised, no_call, bad_call, text, nan, exited = await agents.play(*({"do": do} for do in actions))
    [segment] = well.segments
    assert (well.status, well.reward, list(segment.token_ids[segment.sampled])) == ("ok", 2, spell("ok"))
    assert raised.error.startswith(f"{tmp_path}/agent.py:19, in play: `return") and "KeyError: 'raise'" in raised.error
    assert "returned without a reply from the model" in no_call.error
    assert "got no reply from the model: InvalidRequestError: messages.0.role" in bad_call.error
    assert text.error == "the agent returned 'ok', not a number"
    assert nan.error == "the reward is nan"
    assert "SystemExit: 3" in exited.error


@pytest.mark.slow
async def test_an_agent_that_hits_a_limit_still_returns_its_reward(start):
    source = """
        async def play(client, row):
            for turn in range(9):
                try:
                    await ask(client, "x" * row["lengths"][turn])
                except openai.BadRequestError as error:
                    if row.get("raise") or error.code != "context_length_exceeded":
                        raise
                    return turn
    """
    agents = await start(source, {"grpo.max_rollout_turns": 3, "policy.max_total_sequence_length": 64})
    rows = [{"lengths": [1, 2, 3, 4]}, {"lengths": [1, 99]}, {"lengths": [99]}, {"lengths": [99], "raise": True}]
    no_turn, no_room, *never_fits = await agents.play(*rows)
    assert (no_turn.status, no_turn.reward, no_turn.turns) == ("truncated", 3, 3)
    assert (no_room.status, no_room.reward, no_room.turns) == ("truncated", 1, 1)
    assert [episode.left_out for episode in never_fits] == ["no_room", "no_room"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [("async def play(client): ...", r"called as \(client, row\)"), ("import missing", "agent.py:8.*missing")],
)
async def test_an_agent_that_cannot_be_loaded_is_refused(start, source, message):
    with pytest.raises(InputError, match=f"env.agent: cannot load .*{message}"):
        await start(source)


@pytest.mark.slow
async def test_plain_functions_run_side_by_side_with_clients_of_their_own(start, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.invalid")
    agents = await start("""
        import threading
        all_here = threading.Barrier(4)
        def play(client, row):
            all_here.wait(60)
            note(os.environ["no_proxy"], os.environ["OPENAI_AGENTS_DISABLE_TRACING"])
            own = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
            own.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
            return row["n"]
    """)
    assert [episode.reward for episode in await agents.play(*({"n": n} for n in range(4)))] == [0, 1, 2, 3]
    assert set(agents.notes) == {"example.invalid,127.0.0.1", "1"}


PROGRAMS = """
    async def play(client, row):
        await ask(client)
        child = await asyncio.create_subprocess_exec("sleep", "600", start_new_session=True)
        in_background = "setsid sleep 600 > /dev/null & echo $!"
        orphan = await asyncio.to_thread(subprocess.check_output, in_background, shell=True, env={})
        note(child.pid, int(orphan))
        if row["do"] == "raise":
            raise ValueError("no luck")
        if row["do"] == "hang":
            await asyncio.sleep(600)
        if row["do"] == "block":
            time.sleep(600)
        if row["do"] == "die":
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            fork.start()
            note(fork.pid)
            os.kill(os.getpid(), signal.SIGKILL)
        while row["do"] == "stay" and not os.path.exists(row["until"]):
            await asyncio.sleep(0.05)
        return 1
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("do", "error"),
    [
        ("hang", "rollout_timeout_s=6. It was waiting at {}/agent.py:17, in play: `await asyncio.sleep(600)`"),
        ("block", "rollout_timeout_s=6. It blocks its process"),
        ("die", "the agent's process died"),
    ],
    ids=["hang", "block", "die"],
)
async def test_an_agent_that_never_returns_leaves_no_process(start, tmp_path, do, error):
    agents = await start(PROGRAMS, rollout_timeout_s=6)
    [episode] = await agents.play({"do": do})
    assert error.format(tmp_path) in episode.error
    assert len(agents.notes) >= 2
    await until(lambda: all(has_ended(int(pid)) for pid in agents.notes))


@pytest.mark.slow
async def test_an_agent_takes_its_own_programs_with_it_and_not_its_neighbours(start, tmp_path):
    agents = await start(PROGRAMS)
    staying = asyncio.create_task(agents.play({"do": "stay", "until": str(tmp_path / "go")}))
    await until(lambda: agents.notes)
    raised, returned = await agents.play({"do": "raise"}, {"do": "return"})
    assert "no luck" in raised.error and returned.reward == 1
    pids = list(map(int, agents.notes))
    await until(lambda: [has_ended(pid) for pid in pids] == [False] * 2 + [True] * 4)
    (tmp_path / "go").touch()
    assert (await staying)[0].reward == 1
    await until(lambda: all(map(has_ended, pids)))


UNMARKED_PROGRAMS = """
    import threading
    SHARED = subprocess.Popen(["sleep", "600"])
    def in_thread(start):
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
    def with_multiprocessing(method):
        process = multiprocessing.get_context(method).Process(target=time.sleep, args=(600,))
        process.start()
        note(process.pid)
    WAYS = {
        "system": lambda: os.system(f"setsid sleep 600 & echo $! >> {os.path.dirname(__file__)}/notes"),
        "posix_spawn": lambda: note(os.posix_spawnp("sleep", ["sleep", "600"], {})),
        "thread": lambda: in_thread(lambda: note(subprocess.Popen(["sleep", "600"], env={}).pid)),
        "fork": lambda: with_multiprocessing("fork"),
        "spawn": lambda: with_multiprocessing("spawn"),
    }
    async def play(client, row):
        await ask(client)
        if "way" in row:
            WAYS[row["way"]]()
            raise ValueError("no luck")
        while "until" in row and not os.path.exists(row["until"]):
            await asyncio.sleep(0.05)
        return SHARED.pid
"""


@pytest.mark.slow
async def test_a_program_ends_after_its_agent_however_it_was_started(start):
    agents = await start(UNMARKED_PROGRAMS)
    for count, way in enumerate(("system", "posix_spawn", "thread", "fork", "spawn"), 1):
        [episode] = await agents.play({"way": way})
        assert "no luck" in episode.error and len(agents.notes) == count
        await until(lambda: has_ended(int(agents.notes[-1])))


@pytest.mark.slow
async def test_neighbours_finish_first_and_a_program_from_the_import_is_no_leftover(start, tmp_path):
    agents = await start(UNMARKED_PROGRAMS)
    [first] = await agents.play({})
    await asyncio.sleep(3 * agent_pool._SWEEP_EVERY_S)
    staying = asyncio.create_task(agents.play({"until": str(tmp_path / "go")}))
    await agents.play({"way": "system"})
    await asyncio.sleep(3 * agent_pool._SWEEP_EVERY_S)
    (tmp_path / "go").touch()
    [neighbour] = await staying
    assert neighbour.reward == first.reward  # It had the same process, and was not played again.
    await until(lambda: has_ended(int(agents.notes[0])))


@pytest.mark.slow
async def test_an_agent_asks_the_judge_in_either_way_and_cannot_hide_its_failure(start):
    source = """
        async def play(client, row, judge):
            await ask(client)
            asked, model = (judge, "any") if row["by"] == "parameter" else (client, "judge")
            try:
                question = [{"role": "user", "content": "?" * row["length"]}]
                reply = await asked.chat.completions.create(model=model, messages=question)
            except openai.APIError:
                return 0
            return len(reply.choices[0].message.content)
    """
    judge, engine = scripted_judge(max_total_sequence_length=100)
    engine.script.extend([spell("three")] * 2)
    agents = await start(source, judge=judge)
    episodes = await agents.play(*({"by": by, "length": n} for n in (1, 200) for by in ("parameter", "name")))
    assert [(each.reward, each.turns, each.num_sampled) for each in episodes[:2]] == [(5, 1, len(spell("ok")))] * 2
    for episode in episodes[2:]:
        assert episode.reward is None and "judge.max_total_sequence_length=100" in episode.error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deed", "error", "max_processes"),
    [
        ("time.sleep(600)", "It blocks its process", None),
        ("os.kill(os.getpid(), signal.SIGKILL)", "process died", None),
        ("os._exit(0)", "process died", 1),
    ],
    ids=["blocks", "is killed", "exits the only process"],
)
async def test_an_agent_that_takes_its_process_down_costs_its_neighbours_no_retries(start, deed, error, max_processes):
    source = f"""
        async def play(client, row):
            await ask(client)
            note(row["n"])
            await asyncio.sleep(0.5)
            if row["n"] == 0:
                {deed}
            await asyncio.sleep(0.5)
            await ask(client, "Again")
            return row["n"]
    """
    agents = await start(source, rollout_timeout_s=10, max_processes=max_processes)
    culprit, *neighbours = await agents.play(*({"n": n} for n in range(4)))
    assert error in culprit.error
    assert [(episode.reward, episode.turns) for episode in neighbours] == [(1, 2), (2, 2), (3, 2)]
    assert Counter(agents.notes)["1"] == 2  # It was played again, and its first play left no turn.


@pytest.mark.slow
async def test_2000_agents_run_at_once_in_a_few_processes(start):
    _raise_descriptor_limit(4096)
    agents = await start("""
        async def play(client, row):
            await ask(client)
            return os.getpid()
    """)
    agents.engine.gate = asyncio.Barrier(2000).wait
    episodes = await agents.play(*[{}] * 2000)
    assert {episode.status for episode in episodes} == {"ok"}
    processes = {episode.reward for episode in episodes}
    assert len(processes) <= 16 and os.getpid() not in processes


@pytest.mark.slow
async def test_an_agent_returns_parts_and_learns_where_a_breakpoint_works(start):
    source = """
        async def play(client, row):
            await ask(client)
            if row:
                breakpoint()
            return {"right": 1, "turns": -2, "why": "so"}
    """
    agents = await start(source, reward_weights={"turns": 0.25})
    episode, stopped = await agents.play({}, {"stop": True})
    assert (episode.reward, episode.rewards) == (0.5, {"right": 1, "turns": -2})
    assert (episode.info, episode.text) == ({"why": "so"}, "ok")
    assert "a breakpoint needs env.in_process=true" in stopped.error
