"""Several decoding steps for each pass of vLLM's scheduler, whose Python would outlast a small model's GPU work.

The bases are not public in vLLM. Its V2 model runner keeps each sequence's last token and length on the GPU, so the
worker can repeat a step by itself, in cache slots that the scheduler has set aside.
"""

from dataclasses import dataclass, field, replace
from queue import Queue
from typing import Any, Protocol
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu_worker import Worker

from nemo_rl.engines.vllm_repeat import Repeater
from nemo_rl.engines.vllm_rules import RuleScheduler, completes_stop
from nemo_rl.kernels.draw import draw

_STEPS = 32
_MOST_STEPS = 256  # while no request waits, and the worker sees every stop
_FEWEST_STEPS_AFTER_ARRIVAL = 8  # More requests may be on their way.
_MOST_STOPPED = 32  # sequences, or a quarter of the batch. Carrying that many along costs less than a new batch.


@dataclass
class Burst(SchedulerOutput):
    """An ordinary step, and the decoding steps that follow it. The lists are ordered as `num_scheduled_tokens`."""

    lengths: list[int] = field(default_factory=list)  # of each sequence, before the burst
    allowances: list[int] = field(default_factory=list)  # the most tokens that each may sample
    stop_ids: list[int] = field(default_factory=list)
    fewest_steps: int = _STEPS  # After these it may end for the sake of what waits for it.


class BurstScheduler(RuleScheduler):
    """For requests that all want logprobs, and that have the same stop tokens."""

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        steps = self._next_steps()
        self.num_lookahead_tokens = steps - 1
        step = super().schedule(throttle_prefills)
        requests = [self.requests[name] for name in step.num_scheduled_tokens]
        prompts_left = step.total_num_scheduled_tokens == self.max_num_scheduled_tokens
        if not requests or prompts_left or any(request.is_prefill_chunk for request in requests):
            return step
        if step.has_structured_output_requests:  # A grammar must see each token before the next is sampled.
            return step
        return Burst(
            **vars(step),
            lengths=[request.num_tokens for request in requests],
            allowances=[
                min(steps, request.max_tokens - request.num_output_tokens, self.max_model_len - request.num_tokens)
                for request in requests
            ],
            stop_ids=requests[0].sampling_params.stop_token_ids,
            fewest_steps=_FEWEST_STEPS_AFTER_ARRIVAL if step.scheduled_new_reqs else _STEPS,
        )

    def _next_steps(self) -> int:
        """A long burst sets aside only slots that are free, and none beyond a reply's limit."""
        if self.waiting or not self.running or any(request.stop_strings for request in self.running):
            return _STEPS
        left = min(request.max_tokens - request.num_output_tokens for request in self.running)
        room = self.kv_cache_manager.block_pool.get_num_free_blocks() // len(self.running) * self.block_size
        return max(min(left, room, _MOST_STEPS), _STEPS)

    def _update_request_with_output(self, request: Any, new_token_ids: list[int]) -> tuple[list[int], bool]:
        stop_ids = request.sampling_params.stop_token_ids
        stops_at = [new_token_ids.index(stop) for stop in stop_ids if stop in new_token_ids]
        last = min(stops_at, default=len(new_token_ids) - 1)
        if request.stop_strings:  # The worker does not know them, so it may have run past one.
            reply = list(request.output_token_ids)
            for index, token in enumerate(new_token_ids[:last]):
                reply.append(token)
                if completes_stop(request, reply):
                    last = index
                    break
        request.num_computed_tokens += last
        request.append_output_token_ids(new_token_ids[:last])
        _, stopped = super()._update_request_with_output(request, [new_token_ids[last]])
        if stopped:  # for the conversation's next turn
            self.kv_cache_manager.cache_blocks(request, request.num_computed_tokens)
        return new_token_ids[: last + 1], stopped


class _Step(Protocol):
    def read(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Wait for the step, and return a token and its logprob for each sequence of its batch."""


@dataclass(frozen=True)
class _RunnersStep:
    launched: Any

    def read(self) -> tuple[NDArray[Any], NDArray[Any]]:
        sampled = self.launched.get_output().logprobs
        return sampled.logprob_token_ids[:, 0], sampled.logprobs[:, 0]


@dataclass(frozen=True)
class _Batch:
    """The sequences of one or more consecutive steps."""

    rows: NDArray[np.intp]  # their places in the burst, in the runner's order
    repeater: Repeater | None


def _draw_tokens(logits: Tensor, *owners_and_noise: Tensor, **_: Any) -> Tensor:
    return draw(logits, *owners_and_noise)[0]


class BurstWorker(Worker):
    has_vllm_attention = True  # in a step that only decodes
    inbox: Queue[Any]  # of the core, whose process this is: requests, aborts and calls that wait for the burst to end

    def find_inbox(self) -> None:
        """vLLM tells a worker nothing of its core. This learns of it once the core has started."""
        serve = EngineCoreProc.run_busy_loop

        def share_inbox_and_serve(core: EngineCoreProc) -> None:
            self.inbox = core.input_queue
            serve(core)

        EngineCoreProc.run_busy_loop = share_inbox_and_serve

    def compile_or_warm_up_model(self) -> Any:
        self.find_inbox()
        sampler.gumbel_sample = _draw_tokens  # A seed gives the same token whether or not its step is a repeated one.
        # vLLM would compile a kernel for each of its penalties and filters, of which a run uses few or none.
        with patch.object(SamplingParams, "for_sampler_warmup", lambda: SamplingParams(logprobs=0)):
            return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        self._scheduled = scheduler_output
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        if isinstance(self._scheduled, Burst):
            return self._finish_burst(self._scheduled)
        return super().sample_tokens(grammar_output)

    def _finish_burst(self, burst: Burst) -> ModelRunnerOutput:
        """Sample the step that has been executed, run those that follow it, and return the tokens of them all.

        Each starts before the last one is read, and a sequence may run past its stop, though never past its allowance.
        No more than two steps are ever under way: the runner has that many buffers for its inputs.
        """
        names = list(burst.num_scheduled_tokens)
        row_of = {name: row for row, name in enumerate(names)}
        lengths = np.array(burst.lengths)
        allowances = np.array(burst.allowances)
        width = max(burst.allowances)
        stopped = np.zeros(len(names), bool)
        counts = np.zeros(len(names), int)
        tokens = np.zeros((len(names), width), np.int64)
        logprobs = np.zeros((len(names), width), np.float32)
        batch, following = self._sample(row_of)
        for step in range(width):
            launched = following
            rows = batch.rows
            is_awaited = not self.inbox.empty() or stopped.mean() >= 1 / 4  # Those that have stopped wait too.
            is_last = is_awaited and step + 1 >= burst.fewest_steps
            allowed = (allowances[rows] > step + 1) & (not is_last)
            going = rows[allowed & ~stopped[rows]]
            if batch.repeater and allowed.all() and len(rows) - len(going) < min(len(rows) / 4, _MOST_STOPPED):
                following = batch.repeater.launch(stopped[rows])
            elif len(going):
                self._execute([names[row] for row in going.tolist()], lengths[going] + step)
                batch, following = self._sample(row_of)
            tokens[rows, step], logprobs[rows, step] = launched.read()
            counts[rows] += ~stopped[rows]
            stopped[rows] |= (tokens[rows, step, None] == burst.stop_ids).any(axis=1)
            if not len(going):
                break
        ranks = np.ones(tokens.size, np.int64)  # Nothing reads them.
        starts = list(range(0, tokens.size + 1, width))
        return ModelRunnerOutput(
            req_ids=names,
            req_id_to_index=row_of,
            sampled_token_ids=[row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)],
            logprobs=LogprobsLists(tokens.reshape(-1, 1), logprobs.reshape(-1, 1), ranks, starts),
        )

    def _sample(self, row_of: dict[str, int]) -> tuple[_Batch, _Step]:
        """Start to sample the step that has been executed."""
        names = self.model_runner.execute_model_state.input_batch.req_ids
        repeater = Repeater.of_pending_step(self.model_runner, self.has_vllm_attention)
        batch = _Batch(np.array([row_of[name] for name in names]), repeater)
        return batch, _RunnersStep(super().sample_tokens(None))

    def _execute(self, names: list[str], computed: NDArray[Any]) -> None:
        """Start one decoding step of the named requests."""
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(names, 1)
        step.total_num_scheduled_tokens = len(names)
        step.scheduled_cached_reqs = replace(
            CachedRequestData.make_empty(),
            req_ids=names,
            new_block_ids=[None] * len(names),
            num_computed_tokens=computed.tolist(),
        )
        super().execute_model(step)
