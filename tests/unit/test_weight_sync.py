"""Weight sync among engines that die."""

import asyncio
from types import SimpleNamespace

from nemo_rl.placement.places import Place
from nemo_rl.weights.sync import BucketSync
from nemo_rl.workers.handles import EngineHandle, RankHandle, WorkerDiedError
from nemo_rl.workers.replicas import Replicas


async def test_rank_0_does_not_wait_for_an_engine_that_died_before_it_was_connected():
    async def dead(*_):
        raise WorkerDiedError("engine 0", "its process died")

    async def rank(method, *_):
        if method == "accept_links":  # as a collective that lacks a member
            await asyncio.Event().wait()
        return [SimpleNamespace()]

    engine = EngineHandle("engine 0", Place(0), dead)
    options = {"offload": False, "broadcast": True, "in_flight_updates": False}
    sync = BucketSync([RankHandle("rank 0", Place(0), rank)], Replicas([engine]), {}, **options)
    await asyncio.wait_for(sync.publish(1), 5)
    assert not engine.alive
