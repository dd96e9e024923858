"""`env.in_process`: a real debugger on a real terminal, and functions that share the caller's memory."""

import os
import pty
import select
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest

import nemo_rl
from nemo_rl.shipped import ROOT
from tests.rig.launch import Experiment

STOPS_ONCE = """
import asyncio, os, signal, openai
has_stopped = False
def is_first():
    global has_stopped
    was, has_stopped = has_stopped, True
    return not was
"""
REWARD = """
def score(text, row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It is on the main thread.
    value = asyncio.run(asyncio.sleep(0, 1))
    if is_first():
        breakpoint()
    return value
"""
ASYNC_AGENT = """
async def score(client, row):
    value = 1
    if is_first():
        breakpoint()
    await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": row["prompt"]}])
    return value
"""
PLAIN_AGENT = """
def score(client, row):
    value = 1
    if is_first():
        breakpoint()
    with openai.OpenAI(base_url=client.base_url, api_key=client.api_key) as own:
        own.chat.completions.create(model="policy", messages=[{"role": "user", "content": row["prompt"]}])
    return value
"""


class Terminal:
    def __init__(self, keyboard, process):
        self.process = process
        self.screen = ""
        self._keyboard = keyboard
        self._read = 0

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def expect(self, text, seconds=400):
        deadline = time.monotonic() + seconds
        while text not in self.screen[self._read :]:
            assert time.monotonic() < deadline and self._receive(), self.screen
        self._read = self.screen.index(text, self._read) + len(text)

    def wait(self):
        while self._receive() and self.process.poll() is None:
            pass
        return self.process.wait(30)

    def _receive(self):
        with suppress(OSError):  # The other end is closed.
            if select.select([self._keyboard], [], [], 0.1)[0]:
                self.screen += os.read(self._keyboard, 2**16).decode(errors="replace")
            return True
        return False


@contextmanager
def on_a_terminal(run):
    keyboard, tty = pty.openpty()
    main = "import os, runpy; os.login_tty(0); runpy.run_path('examples/run_grpo.py', run_name='__main__')"
    command = [sys.executable, "-c", main, "--config", run.recipe, *run.overrides()]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "PYTHONBREAKPOINT": ""}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=tty, stdout=tty, stderr=tty) as process:
        os.close(tty)
        try:
            yield Terminal(keyboard, process)
        finally:
            process.kill()
            os.close(keyboard)


def debugged(folder, model, source, key="env.reward"):
    (folder / "mine.py").write_text(STOPS_ONCE + source)
    limits = {"env.rollout_timeout_s": 1, "env.max_retries": 0, "grpo.max_num_steps": 1}
    return Experiment(
        folder, model, {"env.reward": None, key: f"{folder}/mine.py:score", "env.in_process": True, **limits}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "key", "replicas"),
    [
        (REWARD, "env.reward", 1),
        (REWARD, "env.reward", 2),
        (ASYNC_AGENT, "env.agent", 1),
        (PLAIN_AGENT, "env.agent", 1),
    ],
    ids=["reward", "reward beside Ray", "async agent", "plain agent"],
)
def test_a_breakpoint_stops_on_the_terminal_for_longer_than_any_limit(tmp_path, tiny_model, source, key, replicas):
    run = debugged(tmp_path, tiny_model, source, key)
    run.settings["policy.generation.num_replicas"] = replicas
    if key == "env.reward":
        run.settings["env.reward_timeout_s"] = 1
    with on_a_terminal(run) as terminal:
        terminal.expect("(Pdb)")
        time.sleep(2.5)
        terminal.type("print('pid', os.getpid(), row['prompt'][:3])\n")
        terminal.expect(f"pid {terminal.process.pid} Row")
        terminal.type("!value = 9\ncontinue\n")
        assert terminal.wait() == 0, terminal.screen
    assert sorted(episode["reward"] for episode in run.episodes()) == [1] * 7 + [9]
    assert "━" not in terminal.screen  # of the progress bar


@pytest.mark.slow
def test_quitting_the_debugger_ends_the_run(tmp_path, tiny_model):
    with on_a_terminal(debugged(tmp_path, tiny_model, REWARD.replace("is_first()", "True"))) as terminal:
        terminal.expect("(Pdb)")
        terminal.type("quit\n")
        terminal.expect("stopped from the terminal")
        assert terminal.wait() == 1 and terminal.screen.count("(Pdb)") == 1


@pytest.mark.slow
def test_ctrl_c_ends_a_function_that_never_returns(tmp_path, tiny_model):
    source = "def score(text, row):\n    print('spinning')\n    while True: pass"
    with on_a_terminal(debugged(tmp_path, tiny_model, source)) as terminal:
        terminal.expect("spinning")
        terminal.type("\x03")
        assert terminal.wait() == 130, terminal.screen


def from_python(folder, model, reward, settings):
    settings = {"env.reward": None, "grpo.max_num_steps": 2, "checkpointing.enabled": False, **settings}
    return nemo_rl.train("grpo", Experiment(folder, model, settings).overrides(), reward=reward)


def test_a_list_from_python_shares_the_callers_memory(tmp_path, tiny_model):
    seen = []
    lock = threading.Lock()  # It cannot be pickled.

    def rank(completions, trainer_state, **others):
        with lock:
            seen.append((len(completions), trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        return list(range(len(completions)))

    def constant(value, text, row):
        return value

    reward = [rank, lambda text, row: 10, lambda text, row: None, partial(constant, 2)]
    settings = {"env.in_process": True, "env.reward_weights.constant": 50, "grpo.adv_estimator.name": "gdpo"}
    result = from_python(tmp_path, tiny_model, reward, settings)
    assert seen == [(4, 0, 2, 0)] * 2 + [(4, 1, 2, pytest.approx(2 / 24))] * 2
    wanted = {"train/reward": 111.5, "train/rewards/rank": 1.5, "train/rewards/lambda": 10, "train/rewards/constant": 2}
    assert wanted.items() <= result.metrics[-1].items() and "train/rewards/lambda_2" not in result.metrics[-1]


@pytest.mark.slow
def test_a_list_from_python_is_pickled_and_may_name_functions_too(tmp_path, tiny_model, caplog):
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return {"score": ground_truth}

    reward = [lambda completions, n, **others: n, compute_score, "tests.rig.rewards:noise"]
    settings = {"data.default.output_key": "n", "data.shuffle": False, "env.reward_weights": "{nosie:2}"}
    last = from_python(tmp_path, tiny_model, reward, settings).metrics[-1]
    assert last["train/rewards/lambda"] == last["train/rewards/compute_score"] == 2.5
    assert last["train/reward"] == pytest.approx(5 + last["train/rewards/noise"])
    assert caplog.text.count("a part called nosie") == 1
    with pytest.raises(nemo_rl.InputError, match=r"reward: lambda: it is called as \(text, row\)"):
        nemo_rl.train(reward=[compute_score, lambda text: 1])


@pytest.mark.slow
def test_a_plain_function_can_wait_for_the_judge_that_the_driver_serves(tmp_path, tiny_model):
    def compare(completions, judge, **others):
        messages = [{"role": "user", "content": "Which is best?"}]
        verdict = judge.chat.completions.create(model="judge", messages=messages, max_tokens=2)
        return [verdict.usage.prompt_tokens + place for place in range(len(completions))]

    result = from_python(tmp_path, tiny_model, compare, {"env.in_process": True, "judge.model_name": tiny_model})
    assert [line["train/num_failed"] for line in result.metrics] == [0, 0]
    assert result.metrics[-1]["train/reward"] > len("Which is best?")
