"""Weighted datasets and the curriculum, through the real sampler and scheduler."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import asdict
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.config.compose import load_config
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.config.schema.data import CurriculumConfig
from nemo_rl.data.mix import Mix
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.rollout.curriculum import Curriculum
from nemo_rl.rollout.failures import FailureGuard
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.rollout.scheduler import Scheduler, planned_steps
from nemo_rl.types import Episode, Group, SamplerState

DATASETS = st.lists(st.tuples(st.integers(1, 8), st.integers(1, 4)), min_size=2, max_size=3)  # sizes and weights
STOPS = st.sets(st.integers(1, 8))


def simulate(mix, size, rewards, *, epochs=1, curriculum=None, dynamic=False, lag=0, timing=0, stops=()):
    """Returns each step's batch. After the steps in `stops`, it resumes from the JSON that a checkpoint would hold."""
    asynchronous = {"enabled": lag > 0, "max_trajectory_age_steps": lag}
    config = GrpoConfig(num_prompts_per_step=size, use_dynamic_sampling=dynamic, async_grpo=asynchronous)
    owners = [str(dataset) for dataset, rows in enumerate(mix.sizes) for _ in range(rows)]
    clock = random.Random(timing)
    batches = []

    async def play(group_id, row, *_):
        for _ in range(clock.randrange(6)):
            await asyncio.sleep(0)
        return tuple(Episode("ok", reward=value, env_reward=value) for value in rewards(group_id, row))

    def make_sampler(dealt=0, pending=(), state=None):
        state = state and SamplerState(**state)
        counts = curriculum and Curriculum(curriculum, len(owners), saved=state.curriculum if state else "")
        return PromptSampler(mix, epochs, 7, dealt, pending, state, counts)

    async def run():
        sampler = make_sampler()
        while sampler.left:
            async with Scheduler(sampler, play, config, len(batches), dataset_of=owners.__getitem__) as scheduler:
                while not scheduler.finished:
                    scheduler.admit(len(batches))
                    batches.append(await scheduler.take())
                    if len(batches) in stops:
                        break
                saved = json.dumps([sampler.dealt, sampler.pending, asdict(sampler.state)])
            sampler = make_sampler(*json.loads(saved))

    asyncio.run(asyncio.wait_for(run(), 20))
    return batches


def mixed(group_id, row):
    return 0.0, 1.0


def sometimes_equal(group_id, row):
    return 0.0, float(random.Random(group_id).random() < 0.6)


def played(batches):
    return sorted((group for batch in batches for group in batch.kept + batch.rejected), key=lambda group: group.id)


@given(st.lists(st.sampled_from([0.05, 0.1, 0.3, 0.7, 1, 2.5, 10]), min_size=1, max_size=10), st.integers(0, 10**9))
def test_each_dataset_stays_within_two_places_of_its_share(weights, start):
    mix = Mix([1] * len(weights), weights)
    shares = [Fraction(str(weight)) / sum(Fraction(str(each)) for each in weights) for weight in weights]
    step = Counter(mix.dataset_at(place) for place in range(start, start + 32))
    for dataset, share in enumerate(shares):
        assert abs(mix.counts(start)[dataset] - share * start) < 2
        assert step[dataset] == mix.counts(start + 32)[dataset] - mix.counts(start)[dataset]


def test_decimal_weights_whose_shares_are_whole_are_met_exactly():
    mix = Mix([5, 5, 5], [0.1, 0.6, 0.3])
    for start in range(0, 1000, 10):
        assert Counter(map(mix.dataset_at, range(start, start + 10))) == {0: 1, 1: 6, 2: 3}


@settings(max_examples=25)
@given(DATASETS, st.integers(1, 2), st.booleans())
def test_each_step_follows_the_weights_until_every_row_has_been_seen(datasets, epochs, dynamic):
    sizes, weights = zip(*datasets, strict=True)
    mix = Mix(sizes, weights)
    batches = simulate(mix, sum(weights), sometimes_equal, epochs=epochs, dynamic=dynamic)
    for batch in batches[:-1]:
        assert Counter(group.dataset for group in batch.kept) == {str(n): weight for n, weight in enumerate(weights)}
    rows = [group.row for group in played(batches)]
    assert min(Counter(rows)[row] for row in range(sum(sizes))) == epochs
    assert min(Counter(rows[:-1])[row] for row in range(sum(sizes))) < epochs  # It ends as soon as it can.
    for dataset, size in enumerate(sizes):
        own = [group.row for group in played(batches) if group.dataset == str(dataset)]
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
    config = GrpoConfig(num_prompts_per_step=sum(weights), max_num_epochs=epochs)
    assert dynamic or planned_steps(config, mix, 0, 0) == len(batches)


def test_datasets_without_weights_keep_the_order_of_version_0_1_0():
    wanted = [row for epoch in range(3) for row in np.random.RandomState([7, epoch]).permutation(11)]
    assert [group.row for group in played(simulate(Mix([11]), 4, mixed, epochs=3))] == wanted


@settings(max_examples=25)
@given(DATASETS, STOPS, st.booleans(), st.booleans())
def test_in_sync_neither_timing_nor_a_resume_changes_a_mix_with_a_curriculum(datasets, stops, dynamic, weighted):
    sizes, weights = zip(*datasets, strict=True)
    mix = Mix(sizes, weights) if weighted else Mix([sum(sizes)])
    keys = {"epochs": 3, "curriculum": CurriculumConfig(patience=1, rest_passes=1), "dynamic": dynamic}
    unbroken = simulate(mix, 4, sometimes_equal, **keys)
    broken = simulate(mix, 4, sometimes_equal, **keys, timing=1, stops=stops)
    assert [[(g.id, g.row) for g in batch.kept] for batch in broken] == [
        [(g.id, g.row) for g in batch.kept] for batch in unbroken
    ]
    assert all(batch.size for batch in unbroken)


@settings(max_examples=25)
@given(DATASETS, STOPS)
def test_an_async_mix_that_is_resumed_loses_no_group_and_repeats_none(datasets, stops):
    mix = Mix(*zip(*datasets, strict=True))
    unbroken = played(simulate(mix, 3, mixed, lag=2))
    broken = played(simulate(mix, 3, mixed, lag=2, timing=1, stops=stops))
    assert [(group.id, group.row) for group in broken] == list(enumerate(group.row for group in unbroken))


@pytest.mark.parametrize(("solved_reward", "noisy_row"), [(None, 12), (0.5, 4)])
def test_a_row_that_is_always_or_never_solved_rests_and_is_tried_again(solved_reward, noisy_row):
    visits = Counter()

    def rewards(group_id, row):
        visits[row] += 1
        learnt_late = (0.0, float(visits[row] > 2))
        return [(0.0, 1.0), (1.0, 1.0), (0.0, 0.0), learnt_late, (0.8, 0.9)][row]

    curriculum = CurriculumConfig(patience=2, rest_passes=3, solved_reward=solved_reward)
    simulate(Mix([5]), 1, rewards, epochs=12, curriculum=curriculum)
    # Rows 1 and 2 are played in passes 1, 2, 6 and 10. Row 3 is in 1 and 2, and in all from 6 on.
    assert visits == {0: 12, 1: 4, 2: 4, 3: 9, 4: noisy_row}


def test_a_small_dataset_whose_reward_is_broken_ends_the_run_and_its_bad_rows_do_not():
    def check_steps(is_bad):
        guard = FailureGuard()
        for step in range(1, 100):
            healthy = [Group(4 * step + n, n, 0, (Episode("ok"),), "big") for n in range(3)]
            episode = Episode("failed", error="no compiler") if is_bad(step) else Episode("ok")
            guard.check([*healthy, Group(4 * step + 3, 10 + step, 0, (episode,), "code")], "train", step)

    check_steps(lambda step: step % 5)
    with pytest.raises(ComponentError, match=r"of the dataset code in step 10 failed.*no compiler"):
        check_steps(lambda step: True)


def datasets_of(*entries, overrides=()):
    return load_config("grpo", [f"data.train.data_path=[{','.join(entries)}]", *overrides])


def test_a_dataset_without_a_name_takes_its_files():
    paths = ["sums.jsonl", "proofs/*.parquet", "a/test.csv", "b/test.csv"]
    config = datasets_of(*(f"{{data_path:'{path}'}}" for path in paths), "{data_path:c.csv,name:2024}")
    assert [dataset.name for dataset in config.data.train_datasets] == ["sums", "proofs", "test_2", "test_3", "2024"]


def test_choosing_an_environment_keeps_the_gym_that_a_dataset_names():
    datasets = "data.train.data_path=[{data_path:a.csv},{data_path:b.csv,agent_ref:{name:solver}}]"
    config = load_config("quickstart", [datasets, "env=python"])
    assert [env.name for env in config.environments] == ["python", "nemo_gym"]
    assert config.env.nemo_gym == load_config("quickstart").env.nemo_gym


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name:a", "2 datasets are named a"),
        ("name:'a/b'", r"data_path\.1\.name: String should match"),
        ("weight:0", r"data_path\.1\.weight: Input should be greater than 0"),
        ("reward:'a.py:f',agent:'a.py:g'", r"data_path\.1: has reward and agent"),
        ("reward:['a.py:f',b.py]", r"data_path\.1\.reward: write FILE\.py:FUNCTION"),
        ("agent:'a.py:f',input_key:q", "input_key cannot be combined with its agent"),
        ("agent_ref:solver", "env.nemo_gym.config_paths: name at least one"),
    ],
)
def test_a_dataset_that_cannot_be_played_as_written_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        datasets_of("{data_path:x.csv,name:a}", f"{{data_path:y.csv,{keys}}}")
