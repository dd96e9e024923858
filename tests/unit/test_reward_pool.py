"""Reward functions in their real processes, with no model."""

import asyncio
import linecache
import os
import socketserver
import textwrap
import threading
import time
from contextlib import AsyncExitStack
from itertools import accumulate

import psutil
import pytest

import nemo_rl
from nemo_rl.environments.python import process_pool
from nemo_rl.environments.python.pickling import pickle_function
from nemo_rl.environments.python.reward_pool import start_reward_pool
from nemo_rl.errors import InputError, RolloutError
from nemo_rl.types import Prompt
from tests.rig.configs import make_children, make_config

CORES = 2
HEADER = "import asyncio, json, os, signal, socket, subprocess, sys, time\n"


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Starts a pool for the function `score` of some source, or for a reference."""
    monkeypatch.setattr(process_pool, "count_cores", lambda: CORES)
    before = set(psutil.Process().children(recursive=True))
    async with AsyncExitStack() as stack:

        async def start(source="", reward=f"{tmp_path}/reward.py:score", **env):
            (tmp_path / "reward.py").write_text(HEADER + textwrap.dedent(source).lstrip("\n"))
            config = make_config({"env": {"reward": reward, **env}, "logger.log_dir": str(tmp_path)})
            return await start_reward_pool(config.env, make_children(config), stack)

        yield start
    assert set(psutil.Process().children(recursive=True)) <= before


def score_all(pool, rows):
    return asyncio.gather(*(pool.score("", Prompt(0, row, {})) for row in rows), return_exceptions=True)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def most_at_once(log):
    """Of the calls that wrote `1` to `log` as they began, and `-1` as they ended."""
    return max(accumulate(map(int, log.read_text().split())))


@pytest.fixture
def echo_port():
    """A server on loopback that repeats each line after a short wait."""

    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                time.sleep(0.03)
                self.wfile.write(line)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


async def test_a_connection_that_is_opened_at_import_serves_one_call_at_a_time(start, echo_port):
    pool = await start(f"""
        JUDGE = socket.create_connection(("127.0.0.1", {echo_port})).makefile("rw")
        IMPORTED_BY = os.getpid()
        def score(text, row):
            assert os.getpid() == IMPORTED_BY
            print(row["n"], file=JUDGE, flush=True)
            return float(JUDGE.readline())
    """)
    assert await score_all(pool, [{"n": n} for n in range(48)]) == list(range(48))


async def test_an_async_client_keeps_its_event_loop(start, echo_port):
    source = f"""
        streams = None
        async def score(text, row):
            global streams
            streams = streams or await asyncio.open_connection("127.0.0.1", {echo_port})
            streams[1].write(b"%d\\n" % row["n"])
            return float(await streams[0].readline())
    """
    pool = await start(source, max_processes=1)
    assert [await pool.score("", Prompt(0, {"n": n}, {})) for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    "source",
    [
        "def score(text, row): return asyncio.run(asyncio.sleep(0, 7))",
        "def score(text, row): return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 7))",
        "score = lambda text, row: asyncio.sleep(0.001, 7)",
        "asyncio.get_event_loop().close()\nasync def score(text, row): return 7",
        "def score(text, row):\n    signal.signal(signal.SIGALRM, print)\n    return 7",
    ],
    ids=["its own loop", "our loop", "an awaitable", "a loop closed at import", "an alarm"],
)
async def test_a_function_may_use_event_loops_and_alarms_as_a_script_would(start, source):
    pool = await start(source, max_processes=1)
    assert await score_all(pool, [{}] * 3) == [7] * 3


@pytest.mark.slow
async def test_a_cheap_reward_is_served_by_the_processes_that_were_up_before(start, tmp_path):
    imports = tmp_path / "imports"
    pool = await start(f"""
        print(os.getpid(), file=open("{imports}", "a"), flush=True)
        time.sleep(0.5)
        def score(text, row): return os.getpid()
    """)
    await until(lambda: len(imports.read_text().split()) == CORES)
    pids = {pid for _ in range(3) for pid in await score_all(pool, [{}] * 512)}
    assert len(imports.read_text().split()) == CORES and pids <= set(map(int, imports.read_text().split()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_calls_that_block_overlap_far_beyond_the_cores(start, tmp_path, kind):
    pool = await start(f"""
        {kind} score(text, row):
            open(f"{tmp_path}/{{row['n']}}.call", "w").close()
            while not os.path.exists("{tmp_path}/go"):
                time.sleep(0.3)
            return row["n"]
    """)
    scores = score_all(pool, [{"n": n} for n in range(24)])
    await until(lambda: len(list(tmp_path.glob("*.call"))) == 24)
    (tmp_path / "go").touch()
    assert await scores == list(range(24))


@pytest.mark.parametrize("wait", ["ALL_HERE.wait()", "asyncio.to_thread(ALL_THREADS_HERE.wait)"])
async def test_async_calls_share_one_process(start, wait):
    source = f"""
        import threading
        ALL_HERE, ALL_THREADS_HERE = asyncio.Barrier(64), threading.Barrier(64)
        async def score(text, row):
            await {wait}
            return row["n"]
    """
    pool = await start(source, max_processes=1, reward_timeout_s=20)
    assert await score_all(pool, [{"n": n} for n in range(64)]) == list(range(64))


@pytest.mark.slow
async def test_async_calls_that_run_programs_are_not_crowded_beyond_the_cores(start, tmp_path):
    pool = await start(f"""
        async def score(text, row):
            script = "echo 1 >> {tmp_path}/log; sleep 0.1; echo -1 >> {tmp_path}/log"
            return await (await asyncio.create_subprocess_shell(script)).wait()
    """)
    assert await score_all(pool, [{}] * 20) == [0] * 20
    assert most_at_once(tmp_path / "log") <= 3 * CORES


SLEEPER = "def score(text, row):\n    time.sleep(0.1)\n    return os.getpid()"


async def test_max_processes_caps_them(start):
    pool = await start(SLEEPER, max_processes=3)
    assert len(set(await score_all(pool, [{}] * 45))) == 3


@pytest.mark.slow
async def test_heavy_imports_take_no_more_than_their_share_of_the_memory(start, monkeypatch, caplog):
    monkeypatch.setattr(process_pool, "memory_limit", lambda: 4 * 250 * 2**20)
    pool = await start(f"MODEL = b'x' * 100 * 2**20\n{SLEEPER}")
    assert len(set(await score_all(pool, [{}] * 40))) == 2
    assert "env.max_processes" in caplog.text


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")]
)
def test_the_limit_of_an_enclosing_control_group_counts(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(f"7:cpu:/other\n{membership}\n")
    assert process_pool.memory_limit(tmp_path, tmp_path / "cgroup") == psutil.virtual_memory().total
    for name, text in {file: "1000000\n", "job/step/memory.max": "max\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert process_pool.memory_limit(tmp_path, tmp_path / "cgroup") == 1_000_000


@pytest.mark.parametrize(("kind", "wait"), [("def", "time.sleep(99)"), ("async def", "await asyncio.sleep(99)")])
async def test_a_call_that_times_out_is_killed_with_its_programs(start, tmp_path, kind, wait):
    source = f"""
        {kind} score(text, row):
            if row:
                print(os.getpid(), subprocess.Popen(["sleep", "99"]).pid, file=open("{tmp_path}/pids", "w"), flush=True)
                {wait}
            return 1
    """
    pool = await start(source, reward_timeout_s=1, max_processes=1)
    late, next_one = await score_all(pool, [{"hang": True}, {}])
    assert "killed after env.reward_timeout_s=1" in str(late) and next_one == 1
    await until(lambda: all(has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("await asyncio.sleep(99)", "killed after"), ("time.sleep(99)", "killed after"), ("os._exit(1)", "process died")],
)
async def test_an_async_call_that_hangs_blocks_or_dies_costs_its_neighbours_nothing(start, fault, message):
    source = f"""
        async def score(text, row):
            await asyncio.sleep(0.1)
            if row["n"] == 1:
                {fault}
            await asyncio.sleep(0.1)
            return row["n"]
    """
    pool = await start(source, reward_timeout_s=1.5, max_processes=1)
    scores = await score_all(pool, [{"n": n} for n in range(4)])
    failure = scores.pop(1)
    assert isinstance(failure, RolloutError) and message in str(failure) and scores == [0, 2, 3]


async def test_a_cancelled_call_never_gives_its_reward_to_the_next(start):
    pool = await start("def score(text, row):\n    time.sleep(0.2)\n    return row['n']", max_processes=1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.score("", Prompt(0, {"n": 1}, {})), 0.05)
    assert await pool.score("", Prompt(0, {"n": 2}, {})) == 2


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_an_exception_shows_the_users_own_line_first(start, tmp_path, kind):
    pool = await start(f"""
        def read(text):
            return json.loads(text)
        {kind} score(text, row):
            return sys.exit(3) if row else read(text)
    """)
    failure, exited = await score_all(pool, [{}, {"exit": True}])
    own, caller, library = str(failure).splitlines()
    assert own.startswith(f"{tmp_path}/reward.py:3, in read: `return json.loads(text)` raised JSONDecodeError: ")
    assert caller == f"  called from {tmp_path}/reward.py:5, in score" and "json/decoder.py" in library
    assert str(exited).endswith("raised SystemExit: 3")


async def test_a_lambda_from_a_notebook_cell_is_quoted(start, tmp_path, monkeypatch):
    cell = "scale = 2\nreward = lambda text, row: scale * row['answer']\n"
    monkeypatch.setitem(linecache.cache, "/gone/1234.py", (len(cell), None, cell.splitlines(True), "/gone/1234.py"))
    namespace = {"__name__": "__main__"}
    exec(compile(cell, "/gone/1234.py", "exec"), namespace)
    (tmp_path / "reward.pickle").write_bytes(pickle_function(namespace["reward"], "reward"))
    pool = await start(reward=f"{tmp_path}/reward.pickle:function")
    score, failure = await score_all(pool, [{"answer": 4}, {}])
    assert score == 8 and "scale * row['answer']` raised KeyError: 'answer'" in str(failure)


def test_a_closure_that_cannot_be_pickled_is_refused_with_the_way_out():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"reward: .*lock.*Define it in a module"):
        pickle_function(lambda text, row: lock.locked(), "reward")


def test_a_lambda_with_the_wrong_parameters_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"^reward: it is called as \(text, row\), but its parameters are \(text\)"):
        nemo_rl.train(reward=lambda text: 1)
    assert not list(tmp_path.iterdir())


async def test_a_decorator_may_supply_a_parameter(start):
    pool = await start("""
        import functools
        def with_bonus(function):
            return functools.wraps(function)(lambda text, row: function(text, row, 5))
        @with_bonus
        def score(text, row, bonus): return bonus
    """)
    assert await pool.score("", Prompt(0, {}, {})) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(text): ...", r"called as \(text, row\), but its parameters are \(text\)"),
        ("async def score(text, row, *, scale): ...", "missing .*'scale'"),
        ("import contextlib\n@contextlib.contextmanager\ndef score(text): ...", r"parameters are \(text\)"),
        ("score = 3", "not a callable"),
        ("def scores(text, row): ...", "no attribute 'score'"),
        ("def score(", r"SyntaxError: .*reward\.py, line 2"),
        ("import no_such_judge", r"reward\.py:2, in <module>: `import no_such_judge` raised ModuleNotFoundError"),
        ("sys.exit(2)", "SystemExit: 2"),
        ("os._exit(1)", "died while it was imported"),
    ],
)
async def test_a_function_that_cannot_be_called_is_refused_at_start(start, source, message):
    with pytest.raises(InputError, match=rf"env\.reward: cannot load .*{message}"):
        await start(source)


async def test_a_file_that_can_be_imported_only_once_still_scores(start, tmp_path, caplog):
    pool = await start(f"""
        os.mkdir("{tmp_path}/taken")
        def score(text, row): return os._exit(1) if row else 1
    """)
    await until(lambda: "goes on with fewer" in caplog.text)
    assert await score_all(pool, [{}] * 8) == [1] * 8
    died, *later = await score_all(pool, [{"die": True}, {}, {}])
    assert "process died" in str(died) and all("loaded again: " in str(failure) for failure in later)


async def test_an_edit_of_the_file_does_not_reach_the_run_and_one_of_a_helper_is_reported(start, tmp_path, caplog):
    helper = tmp_path / "helper.py"
    helper.write_text("")
    pool = await start("import helper\ndef score(text, row): return os._exit(1) if row else 1", max_processes=1)
    (tmp_path / "reward.py").write_text("def score(text, row): return 2")
    os.utime(helper, (0, 0))
    _, in_a_new_process = await score_all(pool, [{"die": True}, {}])
    assert in_a_new_process == 1 and f"{helper} has changed" in caplog.text and "reward.py" not in caplog.text
