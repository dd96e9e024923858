"""What every `Engine` and the `WeightSync` in front of it must do. The tests of a pairing share their workers."""

import asyncio
import itertools
import re
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
import pytest
import pytest_asyncio
import torch

from nemo_rl.algorithm.packing import Packing
from nemo_rl.errors import ComponentError
from nemo_rl.models.files import ModelFiles
from nemo_rl.placement.plan import make_plan
from nemo_rl.training import train
from nemo_rl.types import Distribution, GenerationRequest, StopStrings
from nemo_rl.workers.cluster import reserve_cluster
from nemo_rl.workers.group import start_workers
from nemo_rl.workers.precedence import Precedence
from tests.rig import oracle
from tests.rig.batches import make_groups
from tests.rig.configs import make_children, make_config
from tests.rig.models import VOCAB_ROWS, make_model, make_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = list(range(3, 103))  # several blocks of any prefix cache
STOPS = [2, 5, 6, 7]


class Pair:
    def __init__(self, target, config, folder, files, workers):
        self.target = target
        self.config = config
        self.folder = folder
        self.files = files
        self.workers = workers
        self.model = oracle.load(config.policy.model_name)
        self.versions = itertools.count()
        self.seeds = itertools.count()

    async def train(self, lr):
        # Fresh tokens each time: the same ones again and again would teach the model to stop at once.
        groups = make_groups(self.model, seed=next(self.seeds))
        await train(self.workers.policy, groups, lr, Packing(256), self.config.policy, self.config.loss_fn)
        await self.workers.policy.begin_save(self.folder)
        await self.workers.policy.finish_save()
        self.files.save(self.folder / "model", "float32")
        self.model = oracle.load(self.folder / "model")

    async def move(self, lr=1.0):
        async with self.workers.weights.training():
            await self.train(lr)
            await self.workers.weights.publish(next(self.versions))

    async def sample(self, count=8, tokens=12, prompt=PROMPT, first_seed=0, **rules):
        requests = [GenerationRequest(prompt, tokens, first_seed + i, group=i % 2, **rules) for i in range(count)]
        return await asyncio.gather(*map(self.workers.engine.generate, requests))

    def gaps(self, reply, model=None, prompt=PROMPT, sampling=None):
        sampling = sampling or self.config.policy.generation
        sampled = [False] * len(prompt) + [True] * len(reply.token_ids)
        with torch.no_grad():
            settings = (sampling.temperature, sampling.top_k, sampling.top_p)
            masks = [None] * len(prompt) + reply.masks if reply.masks else None
            wanted = oracle.logprobs(model or self.model, prompt + reply.token_ids, sampled, *settings, masks)
        return np.abs(wanted.numpy() - reply.logprobs)

    def worst(self, replies, model=None, prompt=PROMPT):
        return max(self.gaps(reply, model, prompt).max() for reply in replies)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pair(pairing, tmp_path_factory):
    (target, settings), folder = pairing, tmp_path_factory.mktemp("pair")
    settings = dict(settings)
    common = {
        "policy.model_name": make_model(folder / "start", head_dim=32, hidden_size=128, initializer_range=0.05),
        "policy.max_total_sequence_length": 2048,
        "policy.max_grad_norm": 1.0,
        "policy.generation.stop_token_ids": STOPS[1:],
        "grpo.async_grpo.in_flight_weight_updates": True,
        "grpo.async_grpo.recompute_kv_cache_after_weight_updates": settings.pop("recompute", False),
        "grpo.num_prompts_per_step": 2,
        "logger.log_dir": str(folder),
    }
    config = make_config(target.settings, common, settings)
    files = ModelFiles(config.policy)
    async with AsyncExitStack() as cleanup:
        cluster = await reserve_cluster(config.cluster, config.policy, make_children(config), cleanup)
        workers = await start_workers(cluster, make_plan(config, files.info, cluster.nodes), checkpoint=None)
        pair = Pair(target, config, folder, files, workers)
        await pair.move(lr=0.0)
        yield pair


async def test_logprobs_are_those_of_the_distribution_that_was_asked_for(pair):
    prompts = [PROMPT, PROMPT[:1], PROMPT[:37]]
    batches = await asyncio.gather(*(pair.sample(tokens=40, prompt=prompt) for prompt in prompts))
    for prompt, replies in zip(prompts, batches, strict=True):
        assert pair.worst(replies, prompt=prompt) < pair.target.logprob_tolerance


async def test_so_they_are_in_long_replies_whose_neighbours_stop_one_by_one(pair):
    replies = await pair.sample(count=24, tokens=150)
    assert len({len(reply.token_ids) for reply in replies}) > 8
    assert pair.worst(replies) < pair.target.logprob_tolerance


async def test_requests_in_one_batch_each_keep_their_own_distribution(pair):
    hot, narrow = Distribution(2.0), Distribution(1.0, top_p=0.95, top_k=60)
    wanted = [None, hot, narrow, Distribution(0, top_p=0.5, top_k=2)]
    *sampled, greedy = await asyncio.gather(*(pair.sample(4, tokens=40, distribution=each) for each in wanted))
    tolerance = pair.target.logprob_tolerance
    for distribution, replies in zip(wanted, sampled, strict=False):
        assert max(pair.gaps(reply, sampling=distribution).max() for reply in replies) < tolerance
        assert len({tuple(reply.token_ids) for reply in replies}) > 1
    for reply in greedy:
        assert pair.gaps(reply, sampling=Distribution()).max() < tolerance
        with torch.no_grad():
            logits = pair.model(torch.tensor([PROMPT + reply.token_ids])).logits[0, len(PROMPT) - 1 : -1]
        chosen = logits[range(len(logits)), reply.token_ids]
        assert (logits.amax(1) - chosen).max() < tolerance  # Rounding may tip a near tie.


async def test_tokens_come_as_often_as_their_logprobs_say(pair):
    replies = await pair.sample(count=1500, tokens=1, prompt=PROMPT[:4])
    counts = Counter(reply.token_ids[0] for reply in replies)
    expected = {reply.token_ids[0]: 1500 * np.exp(reply.logprobs[0]) for reply in replies}
    assert len(counts) >= 3  # The model's own generation_config.json asks for top_k=1.
    assert sum(expected.values()) > 0.9 * 1500
    assert all(abs(counts[token] - mean) < 5 * mean**0.5 + 3 for token, mean in expected.items())


async def test_a_reply_ends_with_its_stop_token_or_at_its_limit(pair):
    for reply in await pair.sample(count=32, tokens=60):
        assert not set(reply.token_ids[:-1]) & set(STOPS)
        assert reply.token_ids[-1] in STOPS or len(reply.token_ids) == 60
        assert len(reply.logprobs) == len(reply.token_ids) and max(reply.token_ids) < VOCAB_ROWS


async def test_the_engine_stops_at_the_token_that_completes_a_stop_string(pair):
    tokenizer = make_tokenizer()

    def text(ids):
        return tokenizer.decode(ids, skip_special_tokens=True)

    free = await pair.sample(count=16, tokens=60)
    stops = tuple({pairs[-1] for reply in free if (pairs := re.findall("[ -~]{2}", text(reply.token_ids[:30])))})
    replies = await pair.sample(count=16, tokens=60, stop=StopStrings(stops))
    assert not any(stop in text(reply.token_ids[:-1]) for reply in replies for stop in stops)
    stopped = [reply for reply in replies if len(reply.token_ids) < 60 and reply.token_ids[-1] not in STOPS]
    assert stopped
    assert all(any(stop in text(reply.token_ids) for stop in stops) for reply in stopped)


async def test_a_grammar_is_followed_and_its_masks_explain_the_logprobs(pair):
    tokenizer = make_tokenizer()
    letters = sorted(tokenizer.convert_tokens_to_ids(list("wxyz")))
    wanted = [tokenizer.encode("="), letters, letters, sorted(letters + STOPS), STOPS]
    replies, free = await asyncio.gather(pair.sample(count=16, grammar='start: "=" /[w-z]{2,3}/'), pair.sample())
    for reply in replies:
        assert re.fullmatch("=[w-z]{2,3}", tokenizer.decode(reply.token_ids[:-1]))
        assert [oracle.allowed_by(mask, VOCAB_ROWS) for mask in reply.masks] == wanted[: len(reply.token_ids)]
    assert not any(reply.masks for reply in free)
    assert pair.worst(replies + free) < pair.target.logprob_tolerance


async def test_the_last_position_of_the_context_can_be_filled(pair):
    [reply] = await pair.sample(count=1, tokens=1, prompt=[9] * 2047)
    assert len(reply.token_ids) == 1


async def test_seeds_give_distinct_replies_and_repeat_them(pair):
    replies, again = [[tuple(reply.token_ids) for reply in await pair.sample(tokens=32)] for _ in range(2)]
    others = [tuple(reply.token_ids) for reply in await pair.sample(tokens=32, first_seed=100)]
    assert len({*replies, *others}) == 16
    # In bfloat16, other neighbours in the batch can tip a draw.
    assert sum(a == b for a, b in zip(replies, again, strict=True)) >= (8 if pair.target.exact else 5)


async def test_new_requests_see_only_the_latest_weights(pair):
    for _ in range(3):
        await pair.sample()  # fills any prefix cache
        before = pair.model
        await pair.move()
        replies = await pair.sample()
        assert pair.worst(replies) < pair.target.logprob_tolerance < pair.worst(replies, before)


async def test_a_cancelled_request_is_aborted_and_harms_no_other(pair):
    doomed = asyncio.ensure_future(pair.sample(count=64, tokens=1900))
    survivors = asyncio.ensure_future(pair.sample(tokens=40))
    await pair.sample(count=1, tokens=1)
    doomed.cancel()
    assert pair.worst(await survivors) < pair.target.logprob_tolerance
    async with asyncio.timeout(5), pair.workers.engine.held(drain=True):
        assert doomed.done()


async def test_an_update_in_flight_loses_no_request(pair):
    if pair.workers.plan.offload:
        pytest.skip("engines that sleep have nothing in flight")
    before = pair.model
    await pair.train(lr=1.0)
    replies, published, tolerance = [], asyncio.Event(), pair.target.logprob_tolerance

    async def keep_busy(seed):
        while not published.is_set():
            seed += 100
            replies.extend(await pair.sample(count=1, tokens=80, first_seed=seed))

    clients = asyncio.gather(*map(keep_busy, range(16)))
    await pair.sample(count=1, tokens=3)
    await pair.workers.weights.publish(next(pair.versions))
    published.set()
    await clients
    assert all(reply.token_ids[-1] in STOPS or len(reply.token_ids) == 80 for reply in replies)
    gaps = [(pair.gaps(reply, before), pair.gaps(reply)) for reply in replies[-16:]]
    crossed = [(old, new) for old, new in gaps if old[0] < tolerance < old.max()]
    assert crossed, [len(reply.token_ids) for reply in replies]
    if pair.config.grpo.async_grpo.recompute_kv_cache_after_weight_updates:
        assert all(np.minimum(old, new).max() < tolerance for old, new in crossed)
    assert pair.worst(await pair.sample()) < tolerance


async def test_an_engine_that_has_made_way_computes_nothing_until_the_next_weights_are_out(pair):
    if pair.workers.plan.offload:
        pytest.skip("engines that sleep have nothing in flight")
    await Precedence(pair.workers.engine, in_flight_updates=True).make_way([])
    prompt = PROMPT[::-1]  # of which nothing is cached
    waiting = asyncio.ensure_future(pair.sample(prompt=prompt))
    await asyncio.wait([waiting], timeout=1)
    assert not waiting.done()
    await pair.move()
    assert pair.worst(await waiting, prompt=prompt) < pair.target.logprob_tolerance


async def test_a_tensor_that_is_withheld_stops_the_update_and_is_named(pair):
    """This leaves the workers unusable, so it comes last."""
    sync = pair.workers.weights
    [rank] = pair.workers.policy.handles
    stage_bucket = rank.stage_bucket
    withheld = []

    async def stage_all_but_one(first):
        manifest = await stage_bucket(first)
        withheld.extend(name for name, *_ in manifest[1:2])
        return manifest[:1] + manifest[2:]

    rank.stage_bucket = stage_all_but_one
    with pytest.raises(ComponentError) as failure:
        async with sync.training():
            await sync.publish(next(pair.versions))
    assert withheld[-1] in str(failure.value)
