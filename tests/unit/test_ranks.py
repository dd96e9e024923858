"""How micro-batches are dealt to ranks, against the groups that Megatron itself makes."""

import subprocess
import sys

import pytest

from nemo_rl.shipped import ROOT
from nemo_rl.types import UpdateResult
from nemo_rl.workers.ranks import Ranks


class Rank:
    def __init__(self, reports):
        self.reports = reports

    async def logprobs(self, batches, reference):
        return [f"scored {batch}" for batch in batches] if self.reports else None

    async def update(self, batches, lr, keep):
        self.batches = list(batches)
        return UpdateResult({"loss": sum(batches)} if self.reports else {}, 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "cp", "dp", "pp"), [(1, 2, 1, 1), (1, 2, 2, 1), (2, 2, 2, 2), (2, 3, 2, 1), (1, 4, 3, 2)]
)
async def test_the_ranks_of_a_replica_get_the_same_micro_batches_and_each_batch_counts_once(tp, cp, dp, pp):
    parallel_state = pytest.importorskip("megatron.core.parallel_state")
    groups = parallel_state.RankGenerator(tp=tp, ep=1, dp=dp, pp=pp, cp=cp, order="tp-cp-ep-dp-pp")
    replicas = groups.get_ranks("tp-cp-pp")
    reporting = {replica[-tp * cp] for replica in replicas}
    handles = [Rank(rank in reporting) for rank in range(tp * cp * dp * pp)]
    ranks = Ranks(handles, dp, tp * cp)
    batches = [10**index for index in range(2 * dp)]

    assert await ranks.logprobs(batches) == [f"scored {batch}" for batch in batches]
    assert (await ranks.update(batches, 0.1)).sums == {"loss": sum(batches)}
    assert all(handles[rank].batches == handles[replica[0]].batches for replica in replicas for rank in replica)


async def test_a_replicas_micro_batches_are_shared_once_among_its_ranks():
    shared = []

    async def share(batches):
        shared.append(batches)
        return [-batch for batch in batches]

    handles = [Rank(reports=True) for _ in range(8)]
    await Ranks(handles, 2, 2, share).update([1, 2, 3, 4], 0.1)
    assert shared == [[1, 3], [2, 4]]
    assert [rank.batches for rank in handles] == ([[-1, -3]] * 2 + [[-2, -4]] * 2) * 2


@pytest.mark.slow
def test_each_token_reaches_256_simulated_ranks_through_ray():
    command = [sys.executable, ROOT / "tools/benchmark/many_ranks.py", "--episodes", "512", "--length", "1024"]
    assert "seconds=" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
