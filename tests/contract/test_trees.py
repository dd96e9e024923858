"""A group of agents whose thinking is dropped is one tree of tokens."""

import subprocess
import sys

import pytest
import torch

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.policy import attention
from tests.rig import oracle
from tests.rig.batches import distinct_tokens, for_oracle, make_agent_group
from tests.rig.families import make_case
from tests.rig.layouts import LR, assert_same_change
from tests.rig.local_ranks import ManyRanks, layout
from tests.rig.targets import Target
from tests.rig.trainer import Trainer


async def check_tree(trainer, path):
    start, wanted = oracle.load(path), oracle.load(path)
    groups = make_agent_group(start)
    metrics = await trainer.step(groups, LR, tokens=10_000)
    oracle.train(wanted, for_oracle(groups), trainer.config, torch.optim.SGD(wanted.parameters(), LR))
    assert_same_change(start, await trainer.model(), wanted, 1e-4)
    assert metrics["computed_tokens"] <= 1.1 * distinct_tokens(groups)


@pytest.mark.parametrize(("case", "copies"), [("llama", 2), pytest.param("nemotron_h", 99, marks=pytest.mark.slow)])
async def test_torch_computes_each_distinct_token_once(case, copies, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "MAX_KEY_COPIES", copies)
    path = make_case(case, tmp_path / "start")
    await check_tree(await Trainer.start(Target("torch", "torch", "cpu", "float32"), path, tmp_path), path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"), [("qwen3", layout(2, tp=2)), ("nemotron_h", layout(4, tp=2, cp=2, ep=2, recompute=True))]
)
async def test_so_does_megatron_on_several_ranks(case, settings, tmp_path):
    path = make_case(case, tmp_path / "start")
    async with ManyRanks.started(Target("megatron", "torch", "cpu", "float32"), path, tmp_path, settings) as trainer:
        await check_tree(trainer, path)


def test_an_episode_that_fits_in_a_micro_batch_is_not_parted():
    [group] = make_agent_group(None, episodes=6)
    samples = [Sample(episode.segments, number, 1.0, group=0) for number, episode in enumerate(group.episodes)]
    batches = pack(samples, Packing(400))
    assert len(batches) > 1 and sum(len(set(batch.advantages)) for batch in batches) == 6


_MEMORY = """
import resource, numpy as np, torch
from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.policy.attention import Layout, attend
from nemo_rl.types import Segment

def peak_mib(length):
    ids = [np.append(np.zeros(length // 2, int), np.full(length // 2, n)) for n in (1, 2)]
    segments = [Segment(each, each > 0, np.zeros(length, np.float32)) for each in ids]
    [batch] = pack([Sample([each], 1.0, 1.0) for each in segments], Packing(10**6))
    query, key, value = (torch.randn(len(batch.token_ids), n, 8, requires_grad=True) for n in (2, 1, 1))
    attend(query, key, value, Layout.of(batch, torch.device("cpu")), None, None).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

torch.set_num_threads(1)
before = peak_mib(64)
print(peak_mib(32768) - before)
"""


@pytest.mark.slow
def test_attention_over_32k_tokens_takes_little_memory_on_a_cpu():
    assert float(subprocess.check_output([sys.executable, "-c", _MEMORY])) < 100  # MiB; one mask would take 2,048.
