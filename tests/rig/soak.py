"""Kills parts of one run at random moments, and then checks that no prompt was lost or repeated and no process left.

    python -m tests.rig.soak --kills 100 --seed 0 [key=value ...]

The run is async, with two ranks and an engine under Ray, a real Gym, a tiny model and a save at every step. The seed
fixes the victims and the delays, but not what the run is doing when a delay ends.
"""

import argparse
import itertools
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

import psutil
from safetensors import safe_open

from tests.rig.launch import NOISE_GYM, Experiment, read_lines, wait_until
from tests.rig.models import make_model

ROWS = 23  # Steps then straddle the epochs.
PATIENCE_S = 600
SETTINGS = {
    **NOISE_GYM,
    "env.max_retries": 5,  # Each death of a Gym server costs the rollouts under way one attempt.
    "grpo.async_grpo.enabled": True,
    "grpo.max_num_steps": 10**6,
    "grpo.max_num_epochs": 10**6,
    "grpo.num_generations_per_prompt": 2,
    "loss_fn.use_importance_sampling_correction": True,
    "policy.num_workers": 2,
    "policy.generation.max_new_tokens": 4,
    "policy.optimizer.kwargs.lr": 1e-4,  # The lag then shows less than an engine with old weights would.
    "checkpointing.save_period": 1,
    "checkpointing.keep_top_k": 2,
}
# A new start costs eight times what a new engine does, and twenty times what a new Gym server does.
VICTIMS = ["driver", "rank", *["engine", "gym", "gym"] * 4]
MOMENTS = ["save", "step", "recovery"]  # The last is while the run still starts, restarts or ends after a kill.
GYM_SERVERS = ["noise", "simple_agent", "vllm_model"]


class Kill(NamedTuple):
    victim: str
    moment: str


def plan_kills(count, draw):
    """Each kind of victim meets each kind of moment in turn, so that even four kills have every victim in a save."""
    moments = {victim: itertools.cycle(MOMENTS) for victim in VICTIMS}
    kills = [Kill(victim, next(moments[victim])) for victim in itertools.islice(itertools.cycle(VICTIMS), count)]
    draw.shuffle(kills)
    return kills


class Soak:
    def __init__(self, folder, model, kills, seed, settings=None):
        self.run = Experiment(folder, model, SETTINGS | (settings or {}), ROWS)
        self.done = []  # the kills so far, each with the moment that it really met
        self.faults = []
        self._draw = random.Random(seed)
        self._planned = deque(plan_kills(kills, self._draw))
        self._total = kills
        self._started = time.monotonic()
        self._start_up_s = 10.0
        self._saved_step = 0

    def execute(self):
        """Returns the faults that were found."""
        is_over = False
        while not is_over and len(self.faults) < 5:
            try:
                with self.run.start() as driver:  # Leaving it asserts that no process is left.
                    is_over = self._live(driver)
            except AssertionError as error:
                self._fault(str(error) or "a process has outlived the run")
            self._check_checkpoints()
        if is_over:
            self.check_account()
        return self.faults

    def _live(self, driver):
        """Kills until the run is dead. Returns True if it has outlived all the kills, and has been stopped instead."""
        born = time.monotonic()
        last = None
        while self._planned:
            kill = self._planned[0]
            if kill.moment == "recovery" and last is None and kill.victim in ("driver", "rank"):
                time.sleep(self._draw.uniform(0, self._start_up_s))
            elif kill.moment == "recovery" and last and last.moment != "recovery":
                time.sleep(self._draw.uniform(0, 3))
            else:
                self._wait_for_steps(driver, 2)
                if last is None:
                    self._start_up_s = time.monotonic() - born
                kill = kill._replace(moment="save" if kill.moment == "save" else "step")
            last = self._strike(driver, kill)
            if kill.victim == "rank":
                self._see_it_end(driver)
            if kill.victim in ("driver", "rank"):
                return False
        self._wait_for_steps(driver, 3)
        driver.family()
        driver.process.send_signal(signal.SIGTERM)
        assert driver.wait(PATIENCE_S) == 128 + signal.SIGTERM, "the run did not stop cleanly"
        return True

    def _see_it_end(self, driver):
        if self._planned and self._planned[0] == Kill("driver", "recovery"):
            time.sleep(self._draw.uniform(0, 0.3))
            if driver.process.poll() is None:
                self._strike(driver, self._planned[0])
                return
        wait_until(lambda: driver.process.poll() is not None, PATIENCE_S)
        assert driver.wait() == 1 and "policy rank" in driver.output, "the run did not name its dead rank"

    def _wait_for_steps(self, driver, count):
        def steps():
            return [int(step) for step in re.findall(r"^step (\d+) ", driver.output, re.MULTILINE)]

        wanted = len(steps()) + count
        self._wait(driver, lambda: len(steps()) >= wanted, pause=0.1)
        assert steps()[0] == self._saved_step + 1, f"the run went on at step {steps()[0]}, from step_{self._saved_step}"

    def _wait(self, driver, condition, pause):
        result = wait_until(lambda: condition() or driver.process.poll() is not None, PATIENCE_S, pause)
        assert driver.process.poll() is None, f"the run has ended by itself: {driver.output[-600:]}"
        return result

    def _strike(self, driver, kill):
        name = self._pick(kill.victim)
        process = _find(driver, name) or self._wait(driver, lambda: _find(driver, name), pause=0.2)
        if kill.moment == "step":
            time.sleep(self._draw.uniform(0, 1))
        elif kill.moment == "save":
            self._wait_for_save(driver)
        try:
            process.kill()
        except psutil.NoSuchProcess:  # The kill before had not taken effect when it was found.
            return self._strike(driver, kill)
        self._planned.popleft()
        self.done.append(kill)
        self._say(
            f"kill {len(self.done)}/{self._total}: {name}, in a {kill.moment}, after step {len(self.run.metrics)}"
        )
        return kill

    def _pick(self, victim):
        rank = f"policy_rank_{self._draw.randrange(2)}"
        return {"driver": "driver", "rank": rank, "engine": "engine_0", "gym": self._draw.choice(GYM_SERVERS)}[victim]

    def _wait_for_save(self, driver):
        """Returns at a random point of a save. If the save is over by then, it tries earlier in the next."""
        unfinished = self.run.saves / ".unfinished"
        delay = self._draw.uniform(0, 0.2)
        while True:
            self._wait(driver, unfinished.exists, pause=0.005)
            time.sleep(delay)
            if unfinished.exists():
                return
            delay /= 2

    def _check_checkpoints(self):
        """Each is whole and has the updates that were logged, and the latest is no older than it was."""
        steps = {int(folder.name.removeprefix("step_")): folder for folder in self.run.saves.glob("step_*")}
        if max(steps, default=0) < self._saved_step:
            self._fault(f"step_{self._saved_step} is gone, and nothing has taken its place")
        self._saved_step = max(steps, default=0)
        for step, folder in steps.items():
            try:
                for file in [folder / "model/model.safetensors", *folder.glob("optimizer/*/*.safetensors")]:
                    with safe_open(file, "pt") as tensors:
                        assert all(tensors.get_tensor(name).isfinite().all() for name in list(tensors.keys()))
                logged = sum(line["train/num_updates"] for line in self.run.metrics[:step])
                assert json.loads((folder / "optimizer/optimizer.json").read_text())["updates"] == logged
            except Exception as error:
                self._fault(f"{folder} is not sound: {error!r}")

    def check_account(self):
        """The last checkpoint says which groups were drawn. The rollouts say which were trained, and on which rows."""
        progress = json.loads((self.run.saves / f"step_{self._saved_step}/state.json").read_text())["progress"]
        steps = list(range(1, self._saved_step + 1))
        for name in ("metrics.jsonl", "prompts.jsonl"):
            if [line["step"] for line in read_lines(self.run.logs / name)] != steps:
                self._fault(f"{name} does not have each of the {len(steps)} steps once")
        groups = [group for step in steps for group in self.run.groups(step)]
        trained = [group[0] for group in groups if [each["advantage"] is None for each in group] == [False, False]]
        drawn = Counter(range(progress["dealt"]))
        accounted = Counter([episode["group"] for episode in trained] + progress["pending"])
        rows = Counter((episode["group"] // ROWS, episode["row"]) for episode in trained)
        found = {
            "groups that were lost": list(drawn - accounted),
            "groups that were repeated": list(accounted - drawn),
            "rows that came twice in an epoch": [row for row, count in rows.items() if count > 1],
            "steps that were sampled from other weights": [
                line["step"] for line in self.run.metrics if line["train/token_mult_prob_error"] > 1.5
            ],
        }
        for what, listed in found.items():
            if listed:
                self._fault(f"{what}: {listed}")
        self._say(f"{len(steps)} steps trained {len(trained)} groups, and {len(progress['pending'])} are pending")

    def _fault(self, text):
        self.faults.append(text)
        self._say(f"FAULT: {text}")

    def _say(self, text):
        print(f"{time.monotonic() - self._started:5.0f} s  {text}", flush=True)


def _find(driver, name):
    """Finds a process among the run's own. The search also tells `driver` of all that must be gone afterwards."""
    if name == "driver":
        driver.family()
        return driver.process
    return driver.gym_server(name) if name in GYM_SERVERS else driver.logging_to(f"{name}.log")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    settings = dict(override.split("=", 1) for override in arguments.overrides)
    soak = Soak(folder, make_model(folder / "model"), arguments.kills, arguments.seed, settings)
    print(f"The run, and the output of each start, are in {folder}.", flush=True)
    faults = soak.execute()
    for (victim, moment), count in sorted(Counter(soak.done).items()):
        print(f"{count:4} kills: {victim}, in a {moment}")
    if faults:
        sys.exit("FAILED:\n" + "\n".join(faults))
    print(f"PASSED: after {len(soak.done)} kills, no prompt is lost or repeated, and no process is left.")


if __name__ == "__main__":
    main()
