"""Decides which rollouts may start, and which step trains them.

Step t's groups start once version t - 1 - lag is published, and step t trains exactly those. So admission bounds
the lag, nothing is dropped for its age, and a slow prompt is trained as surely as a quick one. Sync is a lag of 0.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Self

from nemo_rl.algorithm.advantages import has_spread, usable_rewards
from nemo_rl.concurrency import cancel, first, unless
from nemo_rl.config.schema import GrpoConfig
from nemo_rl.data.mix import Mix
from nemo_rl.rollout.failures import FailureGuard
from nemo_rl.rollout.sampler import PromptSampler
from nemo_rl.stopwatch import Stopwatch
from nemo_rl.types import Episode, Group, LeftOut

type PlayGroup = Callable[[int, int], Awaitable[tuple[Episode, ...]]]  # takes the group's id and its row
type UseGroups = Callable[[list[Group]], Awaitable[None]]
type Lull = Callable[[], Awaitable[None]]  # waits until there is time to spare


@dataclass(frozen=True)
class Batch:
    kept: list[Group]
    rejected: list[Group]  # They are logged, and were replaced as long as rows and tries were left.
    size: int  # how many groups were wanted


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A running group that may fill one place in a batch."""

    task: asyncio.Task[Group]
    tries: int  # how many groups have been tried for that place, this one included


@dataclass(frozen=True)
class _Admitted:
    """A step whose groups are running."""

    batch: asyncio.Task[Batch]
    finished: asyncio.Queue[Group]  # those that will be kept, in the order in which they ended

    async def next_finished(self, lull: Lull | None) -> list[Group]:
        """Wait for groups that have ended, and then for a `lull`. Return none once the whole batch is there."""
        found = await first(asyncio.wait([self.batch]), self.finished.get())
        if lull:
            await first(asyncio.wait([self.batch]), lull())
        if self.batch.done():
            return []
        return [found, *(self.finished.get_nowait() for _ in range(self.finished.qsize()))]


def planned_steps(config: GrpoConfig, mix: Mix, trained_steps: int, planned_rows: int) -> int:
    """Count the steps of a whole run. It ends sooner if replaced groups or a curriculum use up rows.

    The steps already trained may have had another size, so `planned_rows` says how many rows they account for.
    """
    rows_left = max(mix.places_in(config.max_num_epochs) - planned_rows, 0)
    return min(config.max_num_steps, trained_steps + math.ceil(rows_left / config.num_prompts_per_step))


class Scheduler:
    """Starts the groups of coming steps, and hands them over batch by batch. Leaving its context cancels the rest."""

    def __init__(
        self,
        sampler: PromptSampler,
        play: PlayGroup,
        config: GrpoConfig,
        trained_steps: int,
        stop: asyncio.Event | None = None,
        failures: FailureGuard | None = None,
        dataset_of: Callable[[int], str] = lambda row: "",
        lull: Lull | None = None,
    ) -> None:
        """Once `stop` is set, nothing more is admitted or handed over."""
        self.sampler = sampler
        self.stopwatch = Stopwatch()  # runs from `take` until the batch is complete
        self._play = play
        self._config = config
        self._stop = stop or asyncio.Event()
        self._failures = failures or FailureGuard()
        self._dataset_of = dataset_of
        self._lull = lull
        self._version = trained_steps
        self._last_admitted_step = trained_steps
        self._admitted: deque[_Admitted] = deque()
        self._groups: set[asyncio.Task[Group]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([*(step.batch for step in self._admitted), *self._groups])

    @property
    def version(self) -> int:
        """The version that groups now start with."""
        return self._version

    @property
    def finished(self) -> bool:
        """Whether the last batch of the run has been taken."""
        return not self._admitted and not self._has_more_steps

    def admit(self, version: int) -> None:
        """Start the groups of every step that may begin now that the engines hold `version`."""
        if self._stop.is_set():
            return
        self._version = version
        while self._has_more_steps and self._last_admitted_step <= version + self._config.lag:
            self._last_admitted_step += 1
            places = range(self._config.num_prompts_per_step)
            finished: asyncio.Queue[Group] = asyncio.Queue()
            candidates = [self._start_group(finished, tries=1) for _ in places if self.sampler.left]
            batch = asyncio.create_task(self._collect(candidates, finished, self._last_admitted_step))
            self._admitted.append(_Admitted(batch, finished))

    async def take(self, meanwhile: UseGroups | None = None) -> Batch | None:
        """Wait for the next step's batch. Return None if no step has been admitted, or if the run is to stop.

        While others still run, `meanwhile` is called with groups that the batch will keep, though only in a `lull` if
        there is such a function. A stop waits for that call.
        """
        if not self._admitted:
            return None
        step = self._admitted[0]
        timing = asyncio.create_task(self._time(step))
        try:
            while meanwhile and (groups := await unless(self._stop, step.next_finished(self._lull))):
                await meanwhile(groups)
            return await unless(self._stop, self._next_batch())
        finally:
            await cancel([timing])

    @property
    def _has_more_steps(self) -> bool:
        return self._last_admitted_step < self._config.max_num_steps and self.sampler.left > 0

    async def _time(self, step: _Admitted) -> None:
        with self.stopwatch.running():
            await asyncio.wait([step.batch])

    async def _next_batch(self) -> Batch:
        batch = await self._admitted[0].batch
        self._admitted.popleft()
        self.sampler.mark_used(batch.kept + batch.rejected)
        return batch

    def _start_group(self, finished: asyncio.Queue[Group], tries: int, replacing: int | None = None) -> _Candidate:
        group_id, row = self.sampler.draw(replacing)
        task = asyncio.create_task(self._play_group(group_id, row, self._version, finished))
        self._groups.add(task)
        return _Candidate(task, tries)

    async def _play_group(self, group_id: int, row: int, version: int, finished: asyncio.Queue[Group]) -> Group:
        group = Group(group_id, row, version, await self._play(group_id, row), self._dataset_of(row))
        if self._is_trainable(group):
            finished.put_nowait(group)
        return group

    async def _collect(self, candidates: list[_Candidate], finished: asyncio.Queue[Group], step: int) -> Batch:
        """Wait for one step's groups, and replace those that cannot be trained."""
        size = len(candidates)
        kept: list[Group] = []
        rejected: list[Group] = []
        while candidates:
            candidate = await self._next_finished(candidates)
            candidates.remove(candidate)
            self._groups.remove(candidate.task)
            group = candidate.task.result()
            if self._is_trainable(group):
                kept.append(group)
                continue
            rejected.append(_as_rejected(group))
            if len(rejected) >= 2 * self._config.num_prompts_per_step:  # A broken environment need not use every try.
                self._failures.check(kept + rejected, "train", step)
            if candidate.tries < self._config.dynamic_sampling_max_gen_batches and self.sampler.left:
                candidates.append(self._start_group(finished, candidate.tries + 1, replacing=group.id))
        self._failures.check(kept + rejected, "train", step)
        return Batch(sorted(kept, key=lambda group: group.id), rejected, size)

    async def _next_finished(self, candidates: list[_Candidate]) -> _Candidate:
        # Sync takes them in order, so that timing never decides which row replaces a group.
        watched = candidates if self._config.lag else candidates[:1]
        await asyncio.wait([candidate.task for candidate in watched], return_when=asyncio.FIRST_COMPLETED)
        return next(candidate for candidate in watched if candidate.task.done())

    def _is_trainable(self, group: Group) -> bool:
        if self._config.use_dynamic_sampling:
            return has_spread(group)
        return len(usable_rewards(group)) >= 2


def _as_rejected(group: Group) -> Group:
    reason: LeftOut = "equal_rewards" if len(usable_rewards(group)) >= 2 else "too_few_episodes"
    episodes = [replace(each, status="filtered", left_out=reason) if each.usable else each for each in group.episodes]
    return replace(group, episodes=tuple(episodes))
