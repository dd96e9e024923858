import asyncio

import aiohttp
import pytest

from nemo_rl.gateway.sessions import ROLLOUT_KEY
from nemo_rl.types import Distribution, Prompt, Rollout
from tests.rig.scripted import serve, user


async def test_the_end_of_a_rollout_aborts_its_request_even_if_the_caller_stays():
    reached, aborted = asyncio.Event(), asyncio.Event()

    async def hang():
        reached.set()
        try:
            await asyncio.Event().wait()
        finally:
            aborted.set()

    async with serve() as served, asyncio.timeout(10):
        served.engine.gate = hang
        with served.chat.session(Rollout(Prompt(0, {}, {}), 0, 0)) as session:
            body = {"messages": [user("Hi")], "metadata": {ROLLOUT_KEY: session.id}}
            call = asyncio.create_task(served.post(body))
            await reached.wait()
        await aborted.wait()
        with pytest.raises(aiohttp.ClientError):
            await call
        assert (await served.post(body))[0] == 400


@pytest.mark.parametrize(
    ("settings", "in_validation"),
    [
        ({}, Distribution(0.7, 0.9, 5)),
        ({"val_temperature": 0}, Distribution(0, 0.9, 5)),
        ({"val_top_p": 1, "val_top_k": -1}, Distribution(0.7, 1, None)),
        ({"val_temperature": 1.2, "val_top_k": 9}, Distribution(1.2, 0.9, 9)),
    ],
)
async def test_a_validation_rollout_samples_by_its_own_keys_beside_a_training_one(settings, in_validation):
    settings = {"temperature": 0.7, "top_p": 0.9, "top_k": 5} | settings
    async with serve({f"policy.generation.{name}": value for name, value in settings.items()}) as served:
        with (
            served.chat.session(Rollout(Prompt(0, {}, {}), 0, 0)) as training,
            served.chat.session(Rollout(Prompt(0, {}, {}), 0, 0, for_training=False)) as validation,
        ):
            for session in (validation, training):
                await served.post({"messages": [user("Hi")], "metadata": {ROLLOUT_KEY: session.id}})
    assert [request.distribution for request in served.engine.requests] == [in_validation, Distribution(0.7, 0.9, 5)]
