"""Times the driver's work for one large step, from finished groups until every rank has read its micro-batches.

This is a simulation. The advantages, the packing, the handles and Ray are the real ones. The episodes are random, and
a few Ray actors on this machine answer for all the ranks, which read what they are sent and train nothing.
"""

import argparse
import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil

from nemo_rl.algorithm.advantages import with_advantages
from nemo_rl.algorithm.packing import Packing
from nemo_rl.concurrency import first, in_thread
from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.placement.places import Place
from nemo_rl.processes.children import Children
from nemo_rl.processes.local_ray import LocalRay
from nemo_rl.training import train
from nemo_rl.types import Episode, Group, MicroBatch, Segment, UpdateResult
from nemo_rl.workers.handles import RankHandle
from nemo_rl.workers.ranks import Ranks
from nemo_rl.workers.ray_cluster import RayCluster, ray

GROUP_SIZE = 16
PROMPT_TOKENS = 256
MICRO_BATCH_TOKENS = 32768
ACTORS = 2
STORE_BYTES_FOR_A_TOKEN = 16


class SimulatedRanks:
    def call(self, method: str, batches: Sequence[MicroBatch], *_: object) -> UpdateResult:
        """Touch each page of the micro-batches, and report how many targets came."""
        for batch in batches:
            for array in vars(batch).values():
                if isinstance(array, np.ndarray):
                    array[::1024].sum()
        return UpdateResult({"loss": sum(len(batch.targets) for batch in batches)}, grad_norm=1.0)


@dataclass
class Strain:
    """The worst that the driver's event loop and memory have seen."""

    longest_stall_s: float = 0.0
    peak_bytes: int = 0

    async def watch(self) -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.01)
            self.longest_stall_s = max(self.longest_stall_s, time.perf_counter() - before - 0.01)
            self.peak_bytes = max(self.peak_bytes, psutil.Process().memory_info().rss)


def random_groups(episodes: int, length: int) -> list[Group]:
    random = np.random.default_rng(0)

    def episode(prompt: Any) -> Episode:
        token_ids = np.append(prompt, random.integers(150_000, size=length - len(prompt)))
        segment = Segment(token_ids, np.arange(length) >= len(prompt), np.full(length, -1, np.float32))
        return Episode("ok", (segment,), reward=random.random())

    prompts = random.integers(150_000, size=(episodes // GROUP_SIZE, PROMPT_TOKENS))
    return [Group(row, row, 0, tuple(episode(each) for _ in range(GROUP_SIZE))) for row, each in enumerate(prompts)]


@asynccontextmanager
async def simulated_ranks(config: Config, count: int, replica_ranks: int, store_bytes: int) -> AsyncIterator[Ranks]:
    children = Children(tempfile.mkdtemp(), [], Redactor(config))
    local_ray = LocalRay("ray", children, children.env)
    try:
        address = await local_ray.start(ACTORS, gpus=0, store_bytes=store_bytes)
        await in_thread(partial(ray.init, address=address, logging_level=logging.ERROR))
        actors: list[Any] = [ray.remote(SimulatedRanks).remote() for _ in range(ACTORS)]
        await asyncio.gather(*(actor.call.remote("update", []) for actor in actors))
        handles = [RankHandle(f"rank {rank}", Place(0), actors[rank % ACTORS].call.remote) for rank in range(count)]
        yield Ranks(handles, count // replica_ranks, replica_ranks, RayCluster([], [], children, 60, {}).share)
    finally:
        ray.shutdown()
        await local_ray.close()


async def measure(arguments: argparse.Namespace) -> None:
    config = Config()
    tokens = arguments.episodes * arguments.length
    packing = Packing(MICRO_BATCH_TOKENS, dp_size=arguments.ranks // arguments.replica_ranks)
    store_bytes = max(tokens * STORE_BYTES_FOR_A_TOKEN, 2**27)
    async with simulated_ranks(config, arguments.ranks, arguments.replica_ranks, store_bytes) as ranks:
        finished = random_groups(arguments.episodes, arguments.length)

        async def step() -> dict[str, float]:
            groups = [with_advantages(group, config.grpo) for group in finished]
            return await train(ranks, groups, 0.0, packing, config.policy, config.loss_fn)

        strain = Strain()
        bytes_before = psutil.Process().memory_info().rss
        started = time.perf_counter()
        metrics = await first(strain.watch(), step())
        seconds = time.perf_counter() - started
    if metrics["loss"] != arguments.replica_ranks * (tokens - arguments.episodes * PROMPT_TOKENS):
        raise SystemExit("The ranks did not get each sampled token once for each replica's rank.")
    added_gib = (strain.peak_bytes - bytes_before) / 2**30
    print(f"seconds={seconds:.2f} longest_stall_s={strain.longest_stall_s:.2f} added_memory_gib={added_gib:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=8192)
    parser.add_argument("--length", type=int, default=8192, help="of an episode, in tokens")
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--replica-ranks", type=int, default=8, help="ranks that get the same micro-batches")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
