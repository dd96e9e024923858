"""Compares a run with the checkpoint that it resumes: says what has changed, and refuses what must not."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from nemo_rl.algorithm.schedule import learning_rate
from nemo_rl.checkpoint.identity import AGENT, DATASET_REWARDS, PROMPT_FILES, REWARD, file_digests, is_pickled
from nemo_rl.checkpoint.store import Checkpoint
from nemo_rl.config.schema import Config
from nemo_rl.config.schema.data import DataConfig, DatasetConfig
from nemo_rl.data.dataset import DatasetPrompts
from nemo_rl.data.in_memory import is_written_rows
from nemo_rl.data.mix import Mix
from nemo_rl.errors import InputError, abridged
from nemo_rl.rollout.scheduler import planned_steps
from nemo_rl.types import Json

log = logging.getLogger(__name__)


def print_changes(saved: Checkpoint, settings: Json, contents: Mapping[str, str]) -> None:
    """Warn of each setting that differs from the checkpoint's. `settings` is the config with its secrets masked."""
    lines = {}
    if saved.config:
        before = _comparable(saved.config.model_dump(mode="json"))
        now = _comparable(settings)
        for key in before | now:
            if before.get(key) != now.get(key):
                lines[key] = f"was {_show(before.get(key))}, is now {_show(now.get(key))}"
    else:
        log.warning("%s has no readable config.yaml, so changed settings cannot be listed.", saved.path)
    for key in _changed_contents(saved, contents):
        lines.setdefault(key, "its content has changed")
    if lines:
        listed = "".join(f"\n  {key}: {text}" for key, text in lines.items())
        log.warning("These settings differ from those that %s was trained with:%s", saved.path, listed)


def print_change_of_learning_rate(saved: Checkpoint, config: Config, mix: Mix) -> None:
    """Warn if the next step's learning rate is not what it was to be. A longer run, for one, stretches the decay."""
    if not saved.config:
        return
    progress = saved.progress

    def next_rate(config: Config) -> float:
        total_steps = planned_steps(config.grpo, mix, progress.step, progress.planned_rows)
        return learning_rate(progress.step + 1, total_steps, config.policy)

    before = next_rate(saved.config)
    now = next_rate(config)
    if not math.isclose(before, now):
        log.warning("With these settings, the learning rate of step %d is %g, not %g.", progress.step + 1, now, before)


def require_same(saved: Checkpoint, fixed: Json) -> None:
    """Refuse a change to anything in `fixed`, which is all or part of a `RunIdentity.fixed`."""
    for key, value in fixed.items():
        if saved.identity.fixed.get(key) != value:
            _refuse(saved, key)


def require_same_mix(saved: Checkpoint, mix: Mix) -> None:
    """Refuse to give joined datasets weights, or to take them away. Their values may change."""
    state = saved.progress.sampler
    if (len(state.turns) if state else 1) != len(mix.sizes):
        raise InputError(
            f"data.train.weight: {saved.path} was trained {'without' if len(mix.sizes) > 1 else 'with'} weights, which "
            "order the rows in another way. Name it as checkpointing.resume_from, with another checkpoint_dir"
        )


def require_same_prompts(saved: Checkpoint, config: Config, contents: Mapping[str, str]) -> None:
    """Refuse settings that make other prompts or answers of the same rows. Another way to say the same is fine."""
    data = config.data
    changed = _changed_contents(saved, contents)
    for name in PROMPT_FILES:
        if f"data.train.{name}" in changed:
            _refuse(saved, _where_set(saved, data, name))
    if not saved.config:
        return
    for before, now in zip(saved.config.data.train_datasets, data.train_datasets, strict=False):
        for_agent = bool(now.environment(config.env).agent)
        for name in ("input_key", "output_key"):
            as_before = now.changed({name: getattr(before, name)})
            if as_before != now and not _give_same_prompts(as_before, now, for_agent):
                _refuse(saved, _where_set(saved, data, name))


def require_same_reward(saved: Checkpoint, contents: Mapping[str, str]) -> None:
    """Refuse to pass a finished run off as the result of another reward or agent."""
    if changed := {REWARD, AGENT, DATASET_REWARDS} & set(_changed_contents(saved, contents)):
        run_key = AGENT if AGENT in contents else REWARD
        key = DATASET_REWARDS if DATASET_REWARDS in changed else run_key
        raise InputError(
            f"{key}: {saved.path} was trained with another one, and that run has ended. To train with this one, "
            "name another checkpointing.checkpoint_dir; or, to go on from there, allow more steps or epochs"
        )


def _refuse(saved: Checkpoint, key: str) -> NoReturn:
    raise InputError(
        f"{key}: {saved.path} was trained with another one. To start a new run, name another "
        "checkpointing.checkpoint_dir"
    )


def _changed_contents(saved: Checkpoint, contents: Mapping[str, str]) -> list[str]:
    """List the keys whose files differ. For a checkpoint with no digests, the files that it names are read now."""
    before = saved.identity.contents or (file_digests(saved.config) if saved.config else {})
    return [key for key, digest in contents.items() if before.get(key, digest) != digest]


def _where_set(saved: Checkpoint, data: DataConfig, name: str) -> str:
    """Return the whole key of a dataset's setting, as the user has most likely written it."""
    sections = [data.default, saved.config.data.default] if saved.config else [data.default]
    is_default = getattr(data.train, name) is None and any(getattr(section, name) for section in sections)
    return f"data.default.{name}" if is_default else f"data.train.{name}"


def _give_same_prompts(one: DatasetConfig, other: DatasetConfig, for_agent: bool) -> bool:
    try:
        ours = DatasetPrompts("data.train", one, for_agent)
        theirs = DatasetPrompts("data.train", other, for_agent)
    except InputError:
        return False
    return all(_as_text(ours, row) == _as_text(theirs, row) for row in range(len(ours)))


def _as_text(dataset: DatasetPrompts, row: int) -> str:
    prompt = dataset[row]
    return json.dumps([prompt.params, prompt.data], sort_keys=True)  # As text, a NaN equals itself.


def _comparable(settings: Json) -> Json:
    values = _by_dotted_key(settings)
    for key in (REWARD, AGENT):
        if is_pickled(values.get(key) or ""):  # Its path differs from one start to the next.
            values[key] = "a function given to nemo_rl.train"
    for key in ("data.train.data_path", "data.validation.data_path"):
        if is_written_rows(values.get(key)):
            values[key] = "rows given to nemo_rl.train"
    return values


def _by_dotted_key(tree: Json, prefix: str = "") -> Json:
    values: Json = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            values |= _by_dotted_key(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values


def _show(value: Any) -> str:
    return abridged(json.dumps(value, ensure_ascii=False), 300)
