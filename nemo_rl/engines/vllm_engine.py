"""vLLM's `AsyncLLM` as an engine. Its own HTTP server and tokenizer play no part."""

import asyncio
import os
import pickle
from dataclasses import asdict
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.config import CompilationConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs.engine import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from nemo_rl.algorithm.masks import compress_mask
from nemo_rl.concurrency import Thread
from nemo_rl.engines.vllm_logprobs import collect_only_sampled_logprobs
from nemo_rl.engines.vllm_rules import Rules
from nemo_rl.kernels import HEAD_WIDTHS, HOPPER
from nemo_rl.models.vocabulary import GrammarError, GrammarMatcher, vocabulary_of
from nemo_rl.types import Distribution, EngineSpec, Generation, GenerationRequest, Routes, TokenMask
from nemo_rl.weights.buckets import Manifest
from nemo_rl.weights.transport import Link

_SMALL_MODEL = 4e9  # parameters. A larger one's GPU work hides vLLM's own scheduling.
_FUSED = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")


def engine_args(spec: EngineSpec) -> AsyncEngineArgs:
    policy = spec.config.policy
    vllm = policy.generation.vllm_cfg
    return AsyncEngineArgs(
        model=spec.model.path,
        dtype=spec.precision,
        trust_remote_code=policy.trust_remote_code,
        # For images, vLLM would give some models a slower attention that looks both ways.
        hf_overrides={**spec.model.engine_overrides, "is_mm_prefix_lm": False},
        config_format="hf",  # Some of Mistral's models also come in a format of their own, with other names.
        load_format="hf",
        language_model_only=True,
        skip_tokenizer_init=True,
        generation_config="vllm",  # never the model's own sampling defaults
        logprobs_mode="processed_logprobs",  # the default ignores temperature, top-p and top-k
        max_model_len=policy.max_total_sequence_length,
        max_num_seqs=spec.max_sequences,
        max_cudagraph_capture_size=max(spec.max_sequences, 256),  # The default stops at 512.
        max_num_batched_tokens=max(16384, spec.max_sequences),
        tensor_parallel_size=vllm.tensor_parallel_size,
        pipeline_parallel_size=vllm.pipeline_parallel_size,
        enable_expert_parallel=vllm.splits_experts,
        distributed_executor_backend="mp" if vllm.gpus > 1 else None,
        enable_return_routed_experts=policy.router_replay.enabled,  # With it vLLM takes its V1 runner, so no bursts.
        gpu_memory_utilization=spec.memory_share,
        kv_cache_memory_bytes=spec.kv_bytes,  # Measuring would count the neighbours' memory as its own.
        enable_prefix_caching=None,  # On, except for recurrent layers, where vLLM calls it experimental.
        enable_sleep_mode=spec.sleeps,
        enforce_eager=vllm.enforce_eager,
        worker_extension_cls="nemo_rl.engines.vllm_weights.WeightLoader",
        # On some GPUs the default rearranges experts' weights after loading, and an update would scramble them.
        moe_backend="triton" if spec.model.has_experts else "auto",
        gdn_prefill_backend="triton",  # The default for gated delta nets needs CUDA's compiler at run time.
    )


def engine_config(spec: EngineSpec) -> Any:
    arguments = engine_args(spec)
    config = arguments.create_engine_config()
    model = config.model_config
    recurrent = model.is_hybrid or model.is_attention_free  # vLLM sets no room aside for their later states.
    possible = config.use_v2_model_runner and config.parallel_config.world_size == 1 and not recurrent
    if possible and spec.model.num_parameters < _SMALL_MODEL and not model.enforce_eager:
        worker = "nemo_rl.engines.vllm_bursts.BurstWorker"
        if _suits_our_kernels(spec, model):
            worker = "nemo_rl.engines.vllm_decode.FusedWorker"
            arguments.compilation_config = CompilationConfig(mode="NONE", cudagraph_mode="FULL_DECODE_ONLY")
            arguments.block_size = 32  # The GPU waits between bursts, while the scheduler hashes each new block.
            config = arguments.create_engine_config()
        config.scheduler_config.async_scheduling = False
        config.scheduler_config.scheduler_cls = "nemo_rl.engines.vllm_bursts.BurstScheduler"
        config.parallel_config.worker_cls = worker
    elif config.scheduler_config.async_scheduling:
        config.scheduler_config.scheduler_cls = "nemo_rl.engines.vllm_rules.AsyncRuleScheduler"
    else:
        config.scheduler_config.scheduler_cls = "nemo_rl.engines.vllm_rules.RuleScheduler"
    return config


def _suits_our_kernels(spec: EngineSpec, model: Any) -> bool:
    """Judge by the config, before anything is compiled. `vllm_decode.can_fuse` has the last word, on the layers."""
    config = model.hf_config
    return (
        current_platform.is_device_capability_family(10 * HOPPER)
        and model.architecture in _FUSED
        and spec.precision == "bfloat16"
        and model.get_head_size() in HEAD_WIDTHS
        and not any(spec.model.windows)
        and not (config.model_type == "llama" and config.attention_bias)
        and config.rope_parameters["rope_type"] != "longrope"
    )


def sampling_params(spec: EngineSpec, request: GenerationRequest) -> SamplingParams:
    sampling = request.distribution or Distribution.of_training(spec.config.policy.generation)
    # vLLM cannot be asked for no routes at all, and its core dies unless this is a token of the prompt.
    routes_from = len(request.prompt_ids) - 1 if request.routes_from is None else request.routes_from
    has_rules = request.stop or request.grammar
    return SamplingParams(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        max_tokens=request.max_tokens,
        seed=request.seed,
        stop_token_ids=list(spec.model.stop_token_ids),
        ignore_eos=True,  # Only our list ends a reply.
        logprobs=0,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
        routed_experts_prompt_start=routes_from,
        extra_args=asdict(Rules(spec.model.tokenizer_path, request.stop, request.grammar)) if has_rules else None,
    )


def replay_masks(matcher: GrammarMatcher, token_ids: list[int]) -> list[TokenMask]:
    """Compute the masks that a reply was sampled under. vLLM has no way to return them from its core process."""
    masks = []
    for token in token_ids:
        masks.append(compress_mask(matcher.allowed()))
        if not matcher.advance(token):
            raise GrammarError(matcher.error)
    return masks


def read_routes(routed_experts: NDArray[np.unsignedinteger] | None) -> Routes:
    """Convert vLLM's `routed_experts`, in which a token that was not recorded has expert 0 in every place."""
    if routed_experts is None:
        raise RuntimeError("vLLM returned no routes, which policy.router_replay.enabled needs")
    routes = routed_experts.astype(np.int16)
    if routes.shape[2] > 1:  # With one expert for each token, zeros can be the router's choice.
        unrecorded = ~routes.any(axis=(1, 2))
        if unrecorded.all():
            raise RuntimeError("vLLM does not record this model's routes, which policy.router_replay.enabled needs")
        routes[unrecorded] = -1
    return routes


class VllmEngine:
    def __init__(self, spec: EngineSpec, llm: AsyncLLM) -> None:
        self._spec = spec
        self._llm = llm
        self._request_ids = count()
        self._thread = Thread()  # for the tokenizer and for grammars
        self._version = -1  # of the weights
        self._running = 0  # requests
        self._paused = False
        self._asleep: set[str] = set()  # vLLM's names for the parts of its memory
        self._watchdog = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, spec: EngineSpec) -> Self:
        if spec.model.vllm_v2 and spec.config.policy.allows_vllm_v2:
            os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "1")
        collect_only_sampled_logprobs()
        return cls(spec, AsyncLLM.from_vllm_config(engine_config(spec), disable_log_stats=True))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self._follow_core()

    def _follow_core(self) -> None:
        """vLLM does not recover from the death of its core process. A dead replica is replaced."""
        if self._llm.errored:
            os._exit(1)

    async def generate(self, request: GenerationRequest) -> Generation:
        # Counted from here, since it may reach vLLM while the weights are being replaced.
        self._running += 1
        try:
            matcher = await self._thread.run(self._check_rules, request) if request.stop or request.grammar else None
            output = await self._sample(request)
        finally:
            self._running -= 1
            self._follow_core()
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with {output.finish_reason}")
        if output.logprobs.token_ids != output.token_ids:
            raise RuntimeError("vLLM's logprobs are not those of the tokens that it sampled")
        routes = None if request.routes_from is None else read_routes(output.routed_experts)
        masks = await self._thread.run(replay_masks, matcher, output.token_ids) if matcher else []
        return Generation(output.token_ids, output.logprobs.logprobs, routes, masks)

    def _check_rules(self, request: GenerationRequest) -> GrammarMatcher | None:
        """Do what the scheduler will do with the request's rules, where an error would end vLLM's core."""
        vocabulary = vocabulary_of(self._spec)
        return vocabulary.matcher(request.grammar) if request.grammar else None

    async def _sample(self, request: GenerationRequest) -> Any:
        # The salt keeps a new request from finding a prefix that older weights computed.
        prompt = tokens_input(request.prompt_ids, cache_salt=f"version {self._version}")
        stream = self._llm.generate(prompt, sampling_params(self._spec, request), str(next(self._request_ids)))
        [output] = [each async for each in stream][-1].outputs
        return output

    async def connect(self, links: list[Link]) -> None:
        await self._llm.collective_rpc("connect_weights", args=(pickle.dumps(links),))

    async def pause(self) -> None:
        self._paused = True
        recompute = self._spec.config.grpo.async_grpo.recompute_kv_cache_after_weight_updates
        await self._llm.pause_generation(mode="keep", clear_cache=recompute)  # The default would abort the requests.

    async def begin_update(self) -> None:
        if self._running and not self._paused:
            await self.pause()

    async def load_bucket(self, manifest: Manifest) -> None:
        await self._llm.collective_rpc("load_bucket", args=(manifest,))

    async def finish_update(self, version: int) -> None:
        missing_by_rank = await self._llm.collective_rpc("finish_buckets")
        if missing := sorted({name for names in missing_by_rank for name in names}):
            raise RuntimeError(f"the weight update left out {', '.join(missing[:5])}")
        self._version = version
        if self._paused:
            self._paused = False
            await self._llm.resume_generation()

    async def sleep(self) -> None:
        if not self._asleep:
            await self._llm.sleep(level=1)
        self._asleep = {"weights", "kv_cache"}

    async def wake(self, weights_only: bool) -> None:
        parts = self._asleep & {"weights"} if weights_only else self._asleep
        if parts:
            await self._llm.wake_up(sorted(parts))
            self._asleep = self._asleep - parts
