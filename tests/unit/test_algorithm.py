import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.algorithm.advantages import advantages
from nemo_rl.algorithm.loss import policy_loss
from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.algorithm.rewards import shape_reward
from nemo_rl.algorithm.schedule import learning_rate
from nemo_rl.config.schema import GrpoConfig, LossConfig
from nemo_rl.types import MicroBatch, Segment, TargetRun
from tests.rig import oracle
from tests.rig.configs import make_config

ESTIMATORS = [
    GrpoConfig(use_leave_one_out_baseline=a, normalize_rewards=b) for a in (False, True) for b in (False, True)
]


@pytest.mark.parametrize(
    ("rewards", "leave_one_out", "first", "last"),
    [
        ([1, 0, 0, 0], True, 1.0, -0.577349),
        ([1, 0, 0, 0], False, 1.499997, -0.499999),
        ([1, 1, 0, 0], True, 1.154699, -1.154699),
        ([1, 1, 0, 0], False, 0.866024, -0.866024),
        ([1] + [0] * 15, True, 1.0, -0.258198),
        ([1] + [0] * 15, False, 3.749985, -0.249999),
        ([1, 1] + [0] * 14, True, 3.61477, -0.378931),
    ],
)
def test_advantages_are_those_that_nemo_rl_users_know(rewards, leave_one_out, first, last):
    got = advantages(rewards, GrpoConfig(use_leave_one_out_baseline=leave_one_out))
    assert (got[0], got[-1]) == pytest.approx((first, last), abs=1e-5)


@pytest.mark.parametrize("config", ESTIMATORS)
@given(st.lists(st.sampled_from([0.0, 0.1, 0.7, 1.0, -3.3]), min_size=2, max_size=9))
def test_advantages_equal_the_oracles(config, rewards):
    wanted = oracle.advantages(rewards, config.use_leave_one_out_baseline, config.normalize_rewards)
    assert advantages(rewards, config) == pytest.approx(wanted, abs=1e-9)


@pytest.mark.parametrize("config", ESTIMATORS)
def test_degenerate_groups_stay_small_or_exactly_zero(config):
    assert advantages([0.7] * 8, config) == [0.0] * 8 and advantages([0.7], config) == [0.0]
    assert max(map(abs, advantages([1, 0.7, 0.7, 0.7], config))) < 10


@pytest.mark.parametrize(
    ("settings", "reward", "length", "truncated", "wanted"),
    [
        ({}, 5, 100, True, 5),
        ({"scaling.enabled": True, "scaling.source_max": 4, "scaling.target_min": -1}, 3, 1, False, 0.5),
        ({"scaling.enabled": True, "scaling.target_max": 2}, 7, 1, False, 2),
        ({"shaping.enabled": True, "shaping.overlong_buffer_length": 20}, 1, 80, False, 1),
        ({"shaping.enabled": True, "shaping.overlong_buffer_length": 20}, 1, 85, False, 0.75),
        (
            {"shaping.enabled": True, "shaping.overlong_buffer_length": 20, "shaping.max_response_length": 60},
            1,
            100,
            0,
            -2,
        ),
        ({"shaping.enabled": True, "shaping.stop_properly_penalty_coef": 0.25}, 2, 100, True, 0.5),
        ({"shaping.enabled": True, "shaping.stop_properly_penalty_coef": 0.25}, 2, 100, False, 2),
    ],
)
def test_rewards_are_scaled_and_shaped(settings, reward, length, truncated, wanted):
    config = make_config({f"grpo.reward_{key}": value for key, value in settings.items()})
    assert shape_reward(reward, length, truncated, config.grpo, max_new_tokens=100) == pytest.approx(wanted)


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_schedules_equal_torchs_own(style):
    schedule = {"lr_warmup_iters": 4, "lr_warmup_init": 0.2, "lr_decay_style": style, "min_lr": 0.1}
    config = make_config({"policy.optimizer.kwargs.lr": 1.0, "policy.scheduler": schedule})
    sgd, kinds = torch.optim.SGD([torch.zeros(1)], 1.0), torch.optim.lr_scheduler
    decay = (
        kinds.CosineAnnealingLR(sgd, 8, 0.1)
        if style == "cosine"
        else kinds.LinearLR(sgd, 1, 0.1 if style == "linear" else 1, 8)
    )
    theirs = kinds.SequentialLR(sgd, [kinds.LinearLR(sgd, 0.2, 1, 4), decay], [4])
    for step in range(1, 13):
        assert learning_rate(step, 12, config.policy) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()


@pytest.mark.parametrize("kind", ["k1", "k3"])
def test_the_expected_gradient_of_the_kl_term_is_that_of_the_true_kl(kind):
    torch.manual_seed(0)
    logits, reference = torch.randn(8, requires_grad=True), torch.randn(8).log_softmax(0)
    cur, index = logits.log_softmax(0), np.arange(8)
    seen = cur.detach().numpy()
    # Every one-token reply once, weighted by its probability.
    runs = tuple(TargetRun(each, 1, each, 0.0, math.exp(seen[each])) for each in index)
    batch = MicroBatch(index, index, index, index, runs, index, seen, None, reference.numpy())
    loss, _ = policy_loss(
        cur, batch, LossConfig(reference_policy_kl_penalty=1, reference_policy_kl_type=kind, kl_output_clamp_value=None)
    )
    true = (cur.exp() * (cur - reference)).sum()
    got, wanted = (torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (loss, true))
    assert loss.item() == pytest.approx(true.item(), rel=1e-5) and torch.allclose(got, wanted, atol=1e-6)


@st.composite
def segments(draw):
    prompt = draw(st.sampled_from([[1], [2], [1, 2, 3], [1, 2, 0], [1, 2, 3, 0, 1], [1, 2, 3, 4, 5, 6]]))
    sampled = [False] * len(prompt) + [True] + draw(st.lists(st.booleans(), max_size=8))
    ids = prompt + draw(
        st.lists(st.integers(0, 3), min_size=len(sampled) - len(prompt), max_size=len(sampled) - len(prompt))
    )
    return Segment(np.array(ids), np.array(sampled), -np.arange(len(ids), dtype=np.float32))


def contexts(batch):
    """What each target's source can attend to, read back from the layout alone."""
    starts = np.cumsum([0, *batch.span_lengths])
    for number, source in enumerate(batch.sources):
        span = np.searchsorted(starts, source, "right") - 1
        seen = list(range(starts[span], source + 1))
        while (span := batch.span_prefixes[span]) >= 0:
            seen[:0] = range(starts[span], starts[span + 1])
        assert batch.positions[seen].tolist() == list(range(len(seen))) and batch.gen_logprobs[number] == -len(seen)
        yield batch.advantages[number], (*batch.token_ids[seen], batch.targets[number])


@given(
    st.lists(st.lists(segments(), min_size=1, max_size=3), min_size=1, max_size=10),
    st.builds(Packing, st.integers(1, 60), st.integers(1, 3), st.booleans(), st.booleans()),
)
def test_packing_keeps_each_sampled_token_once_in_its_own_context(episodes, packing):
    batches = pack([Sample(each, number, 1.0, group=number // 4) for number, each in enumerate(episodes)], packing)
    wanted = Counter(
        (number, tuple(segment.token_ids[: end + 1]))
        for number, each in enumerate(episodes)
        for segment in each
        for end in np.flatnonzero(segment.sampled)
    )
    assert Counter(pair for batch in batches for pair in contexts(batch)) == wanted
    assert len(batches) % packing.dp_size == 0
    assert all(len(b.token_ids) <= max(packing.max_tokens, 2) or len(set(b.advantages)) == 1 for b in batches)
    assert all(len({*zip(b.episodes, b.advantages, strict=True)}) == len(set(b.episodes)) for b in batches)
    if packing.whole_episodes:
        assert sum(len(set(batch.advantages)) for batch in batches) == len(episodes)


def test_ranks_get_nearly_equal_work():
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 200).astype(int) + 2
    made = [Segment(np.full(n, i), np.arange(n) > 0, np.zeros(n, np.float32)) for i, n in enumerate(lengths)]
    batches = pack([Sample([segment], 1.0, 1.0) for segment in made], Packing(1000, dp_size=4))
    shares = [sum(len(batch.token_ids) for batch in batches[rank::4]) for rank in range(4)]
    assert max(shares) < 1.03 * min(shares) and len(batches) <= 4 * math.ceil(lengths.sum() / 4000)


@pytest.mark.parametrize(("groups", "ranks"), [(8, 16), (1, 8), (3, 16), (9, 8), (15, 16)])
def test_few_groups_are_divided_so_that_no_rank_is_idle(groups, ranks):
    replies = [np.append(np.full(10, number // 8), np.full(100, number)) for number in range(groups * 8)]
    segments = [Segment(ids, np.arange(110) >= 10, np.zeros(110, np.float32)) for ids in replies]
    batches = pack([Sample([segment], 1.0, 1.0) for segment in segments], Packing(10_000, dp_size=ranks))
    episodes = [len(batch.targets) // 100 for batch in batches]
    assert len(episodes) == ranks and sum(episodes) == groups * 8
    assert min(episodes) > 0 and max(episodes) <= 1.15 * math.ceil(groups * 8 / ranks)
