"""The experts that a sampler chose, on their way through the gateway and the packing."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.errors import ComponentError
from nemo_rl.gateway.requests import read_request
from nemo_rl.rollout.segments import to_segments
from nemo_rl.training import train
from nemo_rl.types import Episode, Group, Prompt, Rollout, Segment, UpdateResult
from tests.rig.configs import make_config
from tests.rig.scripted import serve, spell, user

REPLAY = {"policy.backend": "megatron", "policy.router_replay.enabled": True}
ROLLOUT = Rollout(Prompt(0, {}, {}), group=0, seed=0)


def route_by_name(engine):
    """Has the engine give each token the "experts" (token id, position, number of the call)."""
    generate = engine.generate

    async def with_routes(request):
        reply = await generate(request)
        if request.routes_from is None:
            return reply
        ids = (request.prompt_ids + reply.token_ids)[:-1]
        rows = [[(token, position, len(engine.requests))] for position, token in enumerate(ids)]
        return replace(reply, routes=np.array(rows[request.routes_from :], np.int16))

    engine.generate = with_routes


async def converse(served, session, messages, reply, **options):
    """Plays a turn, and adds it to `messages` as Gym would."""
    served.engine.script.append(spell(reply))
    completion = await served.chat.complete(read_request({"messages": messages, **options}), session)
    turn = completion.turn
    ids = {"prompt_token_ids": turn.prompt_ids, "generation_token_ids": turn.generation.token_ids}
    messages += [{"role": "assistant", "content": completion.text, **ids}, user("More")]
    return turn


async def test_each_token_keeps_the_route_of_the_call_that_first_computed_it():
    async with serve(REPLAY) as served:
        route_by_name(served.engine)
        with served.chat.session(ROLLOUT) as session:
            messages = [user("Hi")]
            first = await converse(served, session, messages, "one")
            rewritten = await converse(served, session, [user("Something else")], "two")
            third = await converse(served, session, messages, "three")
    continued, other = to_segments([first, third, rewritten])
    for segment in (continued, other):
        assert segment.routes[:, 0, 0].tolist() == segment.token_ids[:-1].tolist()
        assert segment.routes[:, 0, 1].tolist() == list(range(len(segment.token_ids) - 1))
    computed_first = len(first.prompt_ids) + len("one")
    assert continued.routes[:, 0, 2].tolist() == [1] * computed_first + [3] * (len(continued.routes) - computed_first)
    assert set(other.routes[:, 0, 2]) == {2}
    assert [request.routes_from for request in served.engine.requests] == [0, 0, computed_first]


@pytest.mark.parametrize(("stop", "kept"), [("o", 1), (";", 4)])
async def test_a_stop_string_cuts_the_routes_with_the_reply(stop, kept):
    async with serve(REPLAY) as served:
        route_by_name(served.engine)
        with served.chat.session(ROLLOUT) as session:
            turn = await converse(served, session, [user("Hi")], "one; two", stop=[stop])
    [segment] = to_segments([turn])
    assert segment.sampled.sum() == kept
    assert segment.routes[:, 0, 0].tolist() == segment.token_ids[:-1].tolist()


async def test_an_engine_that_gives_no_routes_is_an_error_except_in_validation():
    async with serve(REPLAY) as served:
        with served.chat.session(replace(ROLLOUT, for_training=False)) as session:
            assert (await converse(served, session, [user("Hi")], "one")).routes == ()
        with served.chat.session(ROLLOUT) as session, pytest.raises(ComponentError, match="router replay"):
            await converse(served, session, [user("Hi")], "one")


@st.composite
def segments(draw):
    """A token's route is (token id, position). A segment whose reply starts with 0 has none."""
    prompt = draw(st.sampled_from([[1], [1, 2, 3], [4, 5, 6, 7]]))
    reply = draw(st.lists(st.integers(0, 3), min_size=1, max_size=6))
    ids = np.array(prompt + reply)
    routes = np.array([[(token, position)] for position, token in enumerate(ids[:-1])], np.int16)
    return Segment(
        ids, np.arange(len(ids)) >= len(prompt), np.zeros(len(ids), np.float32), routes if reply[0] else None
    )


@given(
    st.lists(segments(), min_size=1, max_size=10),
    st.builds(Packing, st.integers(1, 40), st.integers(1, 3), st.booleans()),
)
def test_packed_routes_stay_with_their_tokens(made, packing):
    samples = [Sample([segment], float(segment.routes is not None), 1.0) for segment in made]
    for batch in pack(samples, packing):
        if not any(sample.advantage for sample in samples):
            assert batch.routes is None
            continue
        assert (batch.routes.shape, batch.routes.dtype) == ((len(batch.token_ids), 1, 2), np.int16)
        free = (batch.routes == -1).all(axis=(1, 2))
        assert (batch.routes[~free, 0] == np.stack([batch.token_ids, batch.positions], 1)[~free]).all()
        assert not free[batch.sources[batch.advantages == 1]].any()


class CountingPolicy:
    def __init__(self):
        self.targets = 0

    async def logprobs(self, batches, *, reference=False):
        return [batch.gen_logprobs for batch in batches]

    async def update(self, batches, lr, keep):
        targets = sum(len(batch.targets) for batch in batches)
        self.targets += targets
        return UpdateResult({"loss": 0.0, "router_mismatch": 0.25 * targets, "moe_aux_loss": 1.5}, 1.0)


@pytest.mark.parametrize(
    ("settings", "episodes_computed"),
    [
        ({}, 2),
        ({"moe_router_bias_update_rate": 0.001}, 4),
        ({"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.01}, 4),
    ],
)
async def test_episodes_with_no_advantage_count_in_balancing(settings, episodes_computed):
    megatron = {f"policy.megatron_cfg.{key}": value for key, value in settings.items()}
    config = make_config(REPLAY, megatron, {"policy.train_global_batch_size": 2})
    segment = Segment(np.arange(5), np.arange(5) >= 2, np.zeros(5, np.float32))
    group = Group(0, 0, 0, tuple(Episode("ok", (segment,), advantage=each) for each in (1.0, 0.0, 0.0, -1.0)))
    policy = CountingPolicy()
    metrics = await train(policy, [group], 0.1, Packing(64), config.policy, config.loss_fn)
    assert policy.targets == 3 * episodes_computed
    assert (metrics["num_updates"], metrics["router_mismatch"], metrics["moe_aux_loss"]) == (2, 0.25, 1.5)
