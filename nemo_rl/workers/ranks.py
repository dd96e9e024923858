"""Makes one `Policy` of the training ranks."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path

from nemo_rl.checkpoint.receipts import require_whole
from nemo_rl.concurrency import in_thread, together
from nemo_rl.types import Floats, MicroBatch, UpdateResult
from nemo_rl.workers.handles import RankHandle

type Share = Callable[[Sequence[MicroBatch]], Awaitable[Sequence[MicroBatch]]]  # as `Cluster.share`


class Ranks:
    """Micro-batch i goes to all the ranks whose data-parallel rank is i modulo `dp_size`."""

    def __init__(
        self, handles: Sequence[RankHandle], dp_size: int, stage_ranks: int, share: Share | None = None
    ) -> None:
        """`stage_ranks` is the number of ranks in one pipeline stage of one replica: tensor times context size."""
        self.handles = handles
        self._dp_size = dp_size
        self._share = share
        # Megatron numbers its ranks by tensor, then context, then data, then pipeline position.
        self._dp_ranks = {handle: rank // stage_ranks % dp_size for rank, handle in enumerate(handles)}

    async def logprobs(self, batches: Sequence[MicroBatch], *, reference: bool = False) -> list[Floats]:
        dealt = await self._deal(batches)
        answers = await together(*(rank.logprobs(own, reference) for rank, own in dealt.items()))
        by_dp_rank = {
            self._dp_ranks[rank]: answer for rank, answer in zip(self.handles, answers, strict=True) if answer
        }
        return [by_dp_rank[index % self._dp_size][index // self._dp_size] for index in range(len(batches))]

    async def accumulate(self, batches: Sequence[MicroBatch], keep: float) -> Mapping[str, float]:
        dealt = await self._deal(batches)
        return _added(await together(*(rank.accumulate(own, keep) for rank, own in dealt.items())))

    async def update(self, batches: Sequence[MicroBatch], lr: float, keep: float = 0.0) -> UpdateResult:
        dealt = await self._deal(batches)
        results = await together(*(rank.update(own, lr, keep) for rank, own in dealt.items()))
        sums = _added(result.sums for result in results)
        return UpdateResult(sums, results[0].grad_norm, max(result.peak_bytes for result in results))

    async def applied_updates(self) -> int | None:
        counts = set(await together(*(rank.applied_updates() for rank in self.handles)))
        return counts.pop() if len(counts) == 1 else None

    async def begin_save(self, folder: Path) -> None:
        await together(*(rank.begin_save(folder.absolute()) for rank in self.handles))

    async def finish_save(self) -> None:
        by_rank = await together(*(rank.finish_save() for rank in self.handles))
        await in_thread(require_whole, [receipt for receipts in by_rank for receipt in receipts])

    async def _deal(self, batches: Sequence[MicroBatch]) -> dict[RankHandle, Sequence[MicroBatch]]:
        """Return each rank's micro-batches. Those of a replica are serialised once, for all of its ranks."""
        by_dp_rank = [batches[index :: self._dp_size] for index in range(self._dp_size)]
        if self._share:
            by_dp_rank = [await self._share(own) for own in by_dp_rank]
        return {rank: by_dp_rank[dp_rank] for rank, dp_rank in self._dp_ranks.items()}


def _added(by_rank: Iterable[Mapping[str, float]]) -> Mapping[str, float]:
    total: Counter[str] = Counter()
    for sums in by_rank:
        total.update(sums)
    return total
