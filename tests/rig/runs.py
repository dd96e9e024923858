"""Run folders made by the real scheduler and tracker, from scripted episodes and with no model."""

import base64
import gzip
import json
import re
import uuid
from pathlib import Path

import numpy as np

from nemo_rl.algorithm.advantages import with_advantages
from nemo_rl.checkpoint.store import Progress
from nemo_rl.config.secrets import Redactor
from nemo_rl.report import write_report
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.rollout.scheduler import Scheduler
from nemo_rl.tracking.metrics import prefixed, train_metrics
from nemo_rl.tracking.ownership import claim_run_folder
from nemo_rl.tracking.scores import Scoring
from nemo_rl.tracking.tracker import Tracker
from nemo_rl.types import Episode, Group, Segment
from tests.rig.configs import make_config
from tests.rig.models import make_tokenizer

TOKENIZER = make_tokenizer()
FAILED = Episode("failed", error="the judge is down")
SECONDS = {"total_step_time": 10.0, "generation": 6.0, "policy_training": 2.5, "weight_sync": 1.0}


def encode(text):
    return TOKENIZER.backend_tokenizer.encode(text).ids


def segment(*turns, logprob=-0.5):
    """Context and replies by turns, each as text or as token ids."""
    parts = [encode(turn) if isinstance(turn, str) else turn for turn in turns]
    sampled = np.array([index % 2 == 1 for index, part in enumerate(parts) for _ in part])
    return Segment(np.concatenate(parts).astype(np.int64), sampled, np.where(sampled, logprob, 0).astype(np.float32))


def episode(reward, *turns, status="ok", **fields):
    turns = turns or ("Q?", "A!")
    fields = {"env_reward": reward, "turns": len(turns) // 2, **fields}
    return Episode(status, (segment(*turns),), reward, **fields)


def right_and_wrong(row):
    return episode(1.0, f"row {row}?", "right"), episode(0.0, f"row {row}?", "wrong!")


def validate_two_datasets(step, **fields):
    """Four rows of each, with two samples. One sample of the first `step` rows is right."""

    def sample(row, is_right):
        text = f"{'right' if is_right else 'wrong'} at {step}"
        said = {"text": text, "rewards": {"right": float(is_right)}, "info": {"verdict": {"why": text}}} | fields
        return episode(float(is_right), f"held {row}?", text, **said)

    played = [(sample(row, row < step), sample(row, False)) for row in range(8)]
    return [Group(row, row, step, episodes, "sums" if row < 4 else "words") for row, episodes in enumerate(played)]


def run_config(folder, settings=None):
    base = {"logger.log_dir": str(folder), "grpo.num_prompts_per_step": 2, "grpo.num_generations_per_prompt": 2}
    return make_config(base, settings or {})


async def record_run(
    folder, steps, settings=None, *, play=right_and_wrong, rows=100, resumed=0, extra=None, validate=None
):
    """Records the steps after `resumed`, up to `steps`. `extra(step)` gives metrics, `validate(step)` groups."""
    config = run_config(folder, settings)
    grpo = config.grpo
    seed = grpo.seed if config.data.shuffle else None
    sampler = PromptSampler(rows, grpo.max_num_epochs, seed, resumed * grpo.num_prompts_per_step)
    if not resumed:
        claim_run_folder(Path(config.logger.log_dir), uuid.uuid4().hex, Progress())
    tracker = Tracker(config.logger, Redactor(config), resumed, steps, rows, sampler, TOKENIZER)

    async def group(deal, row):
        return tuple(play(row))

    async with tracker, Scheduler(sampler, group, grpo, resumed) as scheduler:
        for step in range(resumed + 1, steps + 1):
            scheduler.admit(step - 1)
            batch = await scheduler.take()
            kept = [with_advantages(each, grpo) for each in batch.kept]
            metrics = prefixed("train", train_metrics(kept, batch.rejected, step))
            metrics |= prefixed("timing/train", SECONDS) | (extra(step) if extra else {})
            if validate:
                await tracker.record_validation(step, validate(step))
                metrics |= prefixed("validation", Scoring().metrics(validate(step)))
            await tracker.record(step, metrics, kept + batch.rejected)
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def report_data(path):
    """What a report's page is given, with each step's episodes unpacked."""
    runs = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text(), re.DOTALL)[1])
    phases = [phase for run in runs for phase in (run["rollouts"], run["rollouts"]["validation"])]
    for step in (step for phase in phases for step in phase["steps"]):
        step["episodes"] = json.loads(gzip.decompress(base64.b64decode(step["packed"])))
    return runs


def reported(*runs, steps=None):
    """Writes `report.html` beside the first run, and returns its data: a list, if there are several runs."""
    page = runs[0].parent / "report.html"
    write_report(runs, page, steps)
    data = report_data(page)
    return data if len(runs) > 1 else data[0]
