"""Bursts under vLLM's real scheduler, block pool and output processor. Only the GPU is simulated."""

import random
import zlib
from collections import Counter
from dataclasses import replace
from queue import Queue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_rl.models.files import ModelFiles
from nemo_rl.types import EngineSpec, GenerationRequest
from tests.rig.configs import make_config
from tests.rig.families import make_case
from tests.rig.models import make_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]
BLOCK, CONTEXT, STOPS = 16, 200, [2, 5]


def predict(context, seed, allowed=range(240)):
    """A model whose every token and logprob depends on the whole context."""
    value = zlib.crc32(repr((context, seed)).encode())
    return allowed[value % len(allowed)], -float(value % 1024)


def wanted(prompt, limit, seed):
    tokens, logprobs = [], []
    while len(tokens) < limit and len(prompt + tokens) < CONTEXT and not set(tokens) & set(STOPS):
        token, logprob = predict(prompt + tokens, seed)
        tokens, logprobs = [*tokens, token], [*logprobs, logprob]
    return tokens, logprobs, "stop" if tokens[-1] in STOPS else "length"


class Runner:
    """As the V2 runner, it keeps each sequence's length itself. Context is read back through the block table."""

    is_pooling_model = False

    def __init__(self):
        self.slots, self.sequences, self.under_way, self.steps = {}, {}, 0, 0
        self.repeats = 0
        self.masks = {}  # by request, the tokens that each step allowed

    def execute_model(self, step, _):
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.sequences[new.req_id] = SimpleNamespace(
                tokens=list(new.prefill_token_ids),
                computed=new.num_computed_tokens,
                blocks=list(new.block_ids[0]),
                seed=new.sampling_params.seed,
            )
        old = step.scheduled_cached_reqs
        for name, computed, blocks in zip(old.req_ids, old.num_computed_tokens, old.new_block_ids, strict=True):
            assert self.sequences[name].computed == computed
            self.sequences[name].blocks += blocks[0] if blocks else []
        self.work = step.num_scheduled_tokens
        self.execute_model_state = SimpleNamespace(input_batch=SimpleNamespace(req_ids=sorted(self.work)))

    def repeater(self, _):
        """In place of `Repeater.of_pending_step`."""
        from nemo_rl.engines.vllm_bursts import _RunnersStep

        work = self.work

        def launch(stopped):
            assert self.work is work
            self.repeats += 1
            for name in np.array(sorted(work))[stopped]:  # The cache gets junk in place of its last token.
                self.sequences[name].tokens[-1] = -1
            return _RunnersStep(self.sample_tokens(None))

        return SimpleNamespace(launch=launch) if set(work.values()) == {1} else None

    def sample_tokens(self, grammar):
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        self.steps, self.under_way = self.steps + 1, self.under_way + 1
        assert self.under_way <= 2
        for name, count in self.work.items():
            own = self.sequences[name]
            for position in range(own.computed, own.computed + count):
                self.slots[own.blocks[position // BLOCK], position % BLOCK] = own.tokens[position]
            own.computed += count
        names, sampled, table = sorted(self.work), [], []  # not in the scheduler's order
        allowed = {}
        for row, name in enumerate(grammar.structured_output_request_ids if grammar else ()):
            bits = np.unpackbits(grammar.grammar_bitmask[row].view(np.uint8), bitorder="little")
            allowed[name] = np.flatnonzero(bits).tolist()
            self.masks.setdefault(name, []).append(allowed[name])
        for name in names:
            own = self.sequences[name]
            context = [self.slots[own.blocks[i // BLOCK], i % BLOCK] for i in range(own.computed)]
            table.append(predict(context, own.seed, allowed.get(name, range(240))))
            sampled.append([table[-1][0]] if own.computed == len(own.tokens) else [])
            own.tokens += sampled[-1]
            assert len(own.tokens) <= CONTEXT
        columns = np.array(table)
        logprobs = LogprobsLists(columns[:, :1].astype(int), columns[:, 1:], np.ones(len(names), int))

        def get_output():
            self.under_way -= 1
            return ModelRunnerOutput(names, {name: row for row, name in enumerate(names)}, sampled, logprobs)

        return SimpleNamespace(get_output=get_output)


class Core:
    def __init__(self, model, blocks=500, sequences=32, batch_tokens=2048, scheduler=None):
        from vllm import config as c
        from vllm.utils.hashing import sha256
        from vllm.v1 import kv_cache_interface as kv
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
        from vllm.v1.engine.output_processor import OutputProcessor
        from vllm.v1.structured_output import StructuredOutputManager

        from nemo_rl.engines.vllm_bursts import BurstScheduler, BurstWorker
        from nemo_rl.engines.vllm_logprobs import collect_only_sampled_logprobs

        collect_only_sampled_logprobs()
        self.is_async = scheduler is not None and "Async" in scheduler.__name__
        limits = {"max_num_seqs": sequences, "max_num_batched_tokens": batch_tokens, "max_model_len": CONTEXT}
        config = c.VllmConfig(
            model_config=c.ModelConfig(model=model, skip_tokenizer_init=True, max_model_len=CONTEXT),
            device_config=c.DeviceConfig("cpu"),
            cache_config=c.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=c.SchedulerConfig(is_encoder_decoder=False, async_scheduling=self.is_async, **limits),
        )
        config.cache_config.num_gpu_blocks = blocks
        register_all_kvcache_specs(config)
        init_none_hash(sha256)
        layer = kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = kv.KVCacheConfig(blocks, [], [kv.KVCacheGroupSpec(["layer"], layer)])
        self.scheduler = (scheduler or BurstScheduler)(config, cache, StructuredOutputManager(config), BLOCK)
        self.worker, self.runner = BurstWorker.__new__(BurstWorker), Runner()
        vars(self.worker).update(vllm_config=config, model_runner=self.runner, profiler=None, _pp_send_work=[])
        self.worker.inbox = Queue()
        self.scheduler.use_v2_model_runner = self.worker.use_v2_model_runner = True
        self.hasher, self.front = get_request_block_hasher(BLOCK, sha256), OutputProcessor(None, log_stats=False)
        self.asked, self.replies, self.cached, self.seen = {}, {}, {}, Counter()
        self.outputs = {}

    def add(self, prompt, limit, seed):
        from nemo_rl.engines.vllm_engine import sampling_params

        spec = SimpleNamespace(config=make_config(), model=SimpleNamespace(stop_token_ids=STOPS))
        return self.submit(prompt, sampling_params(spec, GenerationRequest(prompt, limit, seed)))

    def submit(self, prompt, params):
        from vllm.v1.engine import EngineCoreRequest
        from vllm.v1.request import Request
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        name = str(len(self.asked))
        request = EngineCoreRequest(name, list(prompt), None, params, None, 0, None, None, None, external_req_id=name)
        self.asked[name] = (prompt, params.max_tokens, params.seed)
        self.front.add_request(request, None)
        request = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(request))  # as it reaches the core
        self.scheduler.add_request(Request.from_engine_core_request(request, self.hasher))
        return name

    def step(self, meanwhile=lambda: None):
        scheduled = self.scheduler.schedule()
        self.seen.update([type(scheduled).__name__, *["preempted"] * len(scheduled.preempted_req_ids)])
        self.cached |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
        self.worker.execute_model(scheduled)
        if not scheduled.num_scheduled_tokens:
            return
        result = self.worker.sample_tokens(self.scheduler.get_grammar_bitmask(scheduled))
        result = result.get_output() if isinstance(result, SimpleNamespace) else result
        meanwhile()
        self.update(scheduled, result)

    def update(self, scheduled, result):
        for message in self.scheduler.update_from_output(scheduled, result).values():
            for done in self.front.process_outputs(message.outputs).request_outputs:
                [reply] = done.outputs
                assert reply.logprobs.token_ids == reply.token_ids
                self.replies[done.request_id] = (reply.token_ids, reply.logprobs.logprobs, reply.finish_reason)
                self.outputs[done.request_id] = done

    def drain(self):
        while self.scheduler.has_requests():
            self.step()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("vllm")
    return str(make_model(tmp_path_factory.mktemp("bursts")))


@pytest.fixture(autouse=True)
def one_stage(model, monkeypatch):
    monkeypatch.setattr("vllm.v1.worker.gpu_worker.get_pp_group", lambda: SimpleNamespace(is_first_rank=True))
    monkeypatch.setattr("nemo_rl.engines.vllm_repeat.Repeater.of_pending_step", Runner.repeater)


@pytest.mark.parametrize(
    ("limits", "must_see"),
    [
        ({}, "Burst"),
        ({"blocks": 20}, "preempted"),
        ({"batch_tokens": 50}, "SchedulerOutput"),
        ({"sequences": 3}, "Burst"),
    ],
    ids=["roomy", "small cache", "chunked prompts", "queue"],
)
def test_replies_are_those_of_decoding_token_by_token(model, limits, must_see):
    from vllm.v1.request import RequestStatus

    core, rng, aborted = Core(model, **limits), random.Random(0), set()

    def abort_one():
        if core.scheduler.running and rng.random() < 0.1:
            aborted.add(name := rng.choice(core.scheduler.running).request_id)
            core.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    for _ in range(60):
        core.worker.inbox = SimpleNamespace(empty=lambda: rng.random() < 0.95)
        prompt = [rng.randrange(120) for _ in range(rng.choice([1, 15, 16, 17, 33, 60, 170, CONTEXT - 1]))]
        if core.replies and rng.random() < 0.5:  # a later turn, which finds what a burst left in the cache
            earlier = rng.choice(list(core.replies))
            prompt = (core.asked[earlier][0] + core.replies[earlier][0] + prompt[:3])[: CONTEXT - 1]
        for _ in range(3):
            core.add(prompt, rng.choice([1, 8, 9, 40, 41, 500, 500]), rng.randrange(2**60))
        for _ in range(rng.randrange(4)):
            core.step(abort_one)
        if not limits and rng.random() < 0.1:  # as a weight update may
            assert core.scheduler.reset_prefix_cache(reset_running_requests=True)
    core.drain()
    assert core.replies == {name: wanted(*asked) for name, asked in core.asked.items() if name not in aborted}
    assert aborted and core.runner.repeats and core.seen[must_see] >= 5
    assert core.scheduler.kv_cache_manager.usage == 0


def test_a_long_reply_takes_few_passes_of_the_scheduler_and_is_cached_for_the_next_turn(model):
    core = Core(model)
    seed = next(seed for seed in range(999) if len(wanted([7], 100, seed)[0]) == 100)
    first = core.add([7], 100, seed)
    core.drain()
    assert (core.seen["Burst"], core.runner.steps) == (2, 100)
    second = core.add([7, *core.replies[first][0], 9], 1, 0)
    core.drain()
    assert core.cached[second] == 100 // BLOCK * BLOCK


def add_replies(core, *lengths, limit=150):
    for index, length in enumerate(lengths):
        core.add([index], limit, next(seed for seed in range(99999) if len(wanted([index], limit, seed)[0]) == length))


def steps_of_bursts(core):
    steps = []
    while len(core.replies) < len(core.asked):
        core.step()
        steps.append(core.runner.steps - sum(steps))
    assert core.replies == {name: wanted(*asked) for name, asked in core.asked.items()}
    return steps


def test_a_burst_is_long_while_nothing_arrives_and_sets_little_aside_beyond_a_replys_limit(model):
    core = Core(model)
    add_replies(core, 150)
    assert steps_of_bursts(core) == [32, 118]
    assert len(core.runner.sequences["0"].blocks) == 150 // BLOCK + 1


def test_a_long_burst_takes_only_the_room_that_the_cache_has(model):
    core = Core(model, blocks=1 + 12)  # One is never given out. Were each to get 118 more slots, they would need 20.
    add_replies(core, 70, 70)
    assert steps_of_bursts(core) == [32, 39]
    assert not core.seen["preempted"]


def test_a_burst_is_short_if_a_message_waits_at_the_core(model, monkeypatch):
    from vllm.v1.engine.core import EngineCoreProc

    core = Core(model)
    monkeypatch.setattr(EngineCoreProc, "run_busy_loop", lambda process: process.input_queue.put("pause"))
    core.worker.find_inbox()
    process = EngineCoreProc.__new__(EngineCoreProc)
    process.input_queue = Queue()
    process.run_busy_loop()
    add_replies(core, 150)
    assert steps_of_bursts(core) == [8, 32, 32, 32, 32, 14]


def test_a_burst_ends_once_a_quarter_of_its_replies_have_stopped(model):
    core = Core(model)
    add_replies(core, 70, 80, *[150] * 6)
    assert steps_of_bursts(core) == [32, 49, 69]  # The step after the 80th had been started.


def test_a_burst_ends_once_every_reply_has_stopped(model):
    core = Core(model)
    core.add([7], 100, next(seed for seed in range(999) if len(wanted([7], 100, seed)[0]) == 11))
    core.drain()
    assert core.runner.steps == 12


@pytest.mark.parametrize(
    ("parameters", "settings", "model_trait", "bursts"),
    [
        (1e9, {}, None, True),
        (8e9, {}, None, False),
        (1e9, {"policy.generation.vllm_cfg.enforce_eager": True}, None, False),
        (1e9, {}, "is_attention_free", False),
        (1e9, {}, "is_hybrid", False),
    ],
)
def test_only_a_small_model_without_recurrent_layers_gets_bursts(
    model, monkeypatch, parameters, settings, model_trait, bursts
):
    from vllm.platforms import current_platform
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from nemo_rl.engines import vllm_engine
    from nemo_rl.engines.vllm_rules import RuleScheduler

    monkeypatch.setattr(type(current_platform), "device_type", "cpu")
    config = make_config({"policy.model_name": model}, settings)
    info = replace(ModelFiles(config.policy).info, weight_shapes={"all": (int(parameters),)})
    spec = EngineSpec(config, info, "cuda", "bfloat16", 128, 2**30, 0.1)
    made = vllm_engine.engine_args(spec).create_engine_config()
    monkeypatch.setattr(vllm_engine, "engine_args", lambda _: SimpleNamespace(create_engine_config=lambda: made))
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")  # which overrides vLLM's own exclusion of them
    if model_trait:
        monkeypatch.setattr(type(made.model_config), model_trait, True)
    chosen = vllm_engine.engine_config(spec)
    assert ("Burst" in chosen.parallel_config.worker_cls) == bursts
    scheduler = chosen.scheduler_config.get_scheduler_cls()
    assert issubclass(scheduler, RuleScheduler)
    assert issubclass(scheduler, AsyncScheduler) == chosen.scheduler_config.async_scheduling


@pytest.mark.parametrize(
    ("case", "capability", "precision", "fused"),
    [
        ("qwen3", (9, 0), "bfloat16", True),
        ("qwen3", (8, 0), "bfloat16", False),
        ("qwen3", (10, 0), "bfloat16", False),
        ("qwen3", (9, 0), "float32", False),
        ("llama", (9, 0), "bfloat16", True),
        ("qwen2", (9, 0), "bfloat16", True),
        ("qwen3_moe", (9, 0), "bfloat16", True),
        ("llama_untied_with_biases", (9, 0), "bfloat16", False),
        ("phi3", (9, 0), "bfloat16", False),
    ],
)
def test_a_model_that_decodes_on_our_kernels_is_not_compiled(case, capability, precision, fused, tmp_path, monkeypatch):
    from vllm.config import CompilationMode
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from nemo_rl.engines.vllm_engine import engine_config

    monkeypatch.setattr(type(current_platform), "device_type", "cpu")
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(*capability))
    monkeypatch.setattr("vllm.config.vllm.HAS_TRITON", True)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    config = make_config({"policy.model_name": make_case(case, tmp_path)})
    chosen = engine_config(EngineSpec(config, ModelFiles(config.policy).info, "cuda", precision, 128, 2**30, 0.1))
    assert chosen.parallel_config.worker_cls.endswith("FusedWorker" if fused else "BurstWorker")
    assert (chosen.compilation_config.mode == CompilationMode.NONE) == fused
