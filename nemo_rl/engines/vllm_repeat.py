"""Repeats a decoding step of vLLM's V2 model runner on the same sequences, with a fraction of its Python.

The runner prepares each step afresh, which takes longer than a small model's GPU work. For the same sequences, only
the positions, the cache slots and the input tokens change, and all three follow from what is on the GPU already.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.worker.gpu.input_batch import prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.logprob import _topk_log_softmax_kernel


@dataclass(frozen=True)
class RepeatedStep:
    """A step that the GPU has been given."""

    tokens: Tensor  # [sequences] on the host, once `copied` has happened
    logprobs: Tensor
    copied: torch.cuda.Event

    def read(self) -> tuple[NDArray[Any], NDArray[Any]]:
        self.copied.synchronize()
        return self.tokens.numpy(), self.logprobs.numpy()


class Repeater:
    """It holds only until the runner prepares another step."""

    def __init__(self, runner: Any, batch: Any, graph: Any) -> None:
        self._runner = runner
        self._batch = batch
        self._graph = graph
        self._block_tables = runner.block_tables.get_dummy_block_tables(batch.num_reqs_after_padding)  # as last filled
        self._ones = batch.seq_lens.new_ones(batch.num_reqs)
        self._zeros = batch.seq_lens.new_zeros(batch.num_reqs)

    @classmethod
    def of_pending_step(cls, runner: Any) -> Self | None:
        """Make one for the step that the runner has executed and not yet sampled, if a CUDA graph decoded it."""
        batch = runner.execute_model_state.input_batch
        state = runner.model_state
        has_more_inputs = type(state) is not DefaultModelState or state.rope_state or runner.supports_mm_inputs
        if has_more_inputs or batch.is_prefilling_np.any():
            return None
        graph = runner.cudagraph_manager.dispatch(batch.num_reqs, batch.num_tokens, 1, num_active_loras=0)
        return cls(runner, batch, graph) if graph.cg_mode == CUDAGraphMode.FULL else None

    @torch.inference_mode()
    def launch(self) -> RepeatedStep:
        runner = self._runner
        batch = self._batch
        count = batch.num_reqs
        self._advance_inputs()
        logits = runner.model.compute_logits(runner.cudagraph_manager.run_fullgraph(self._graph)[:count])
        tokens, logits = runner.sampler.sample(
            logits,
            batch.idx_mapping,
            batch.idx_mapping_np,
            batch.positions[:count],
            batch.input_ids[:count],
            batch.expanded_local_pos,
            return_logprobs=True,
        )
        runner.postprocess_sampled(batch.idx_mapping, tokens[:, None], self._ones, self._zeros, batch.query_start_loc)
        step = RepeatedStep(
            tokens.to("cpu", non_blocking=True),
            _logprobs(logits, tokens).to("cpu", non_blocking=True),
            torch.cuda.Event(blocking=True),
        )
        step.copied.record()
        return step

    def _advance_inputs(self) -> None:
        """Write the next step's inputs where the graph reads them."""
        runner = self._runner
        batch = self._batch
        states = runner.req_states
        buffers = runner.input_buffers
        batch.input_ids[: batch.num_reqs] = states.last_sampled_tokens.view(-1).index_select(0, batch.idx_mapping)
        computed = states.num_computed_tokens.gpu
        prepare_pos_seq_lens(batch.idx_mapping, batch.query_start_loc, computed, buffers.positions, buffers.seq_lens)
        np.asarray(batch.seq_lens_cpu_upper_bound)[: batch.num_reqs] += 1
        slots = runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
        )
        runner.model_state.prepare_attn(
            batch, CUDAGraphMode.FULL, self._block_tables, slots, runner.attn_groups, runner.kv_cache_config
        )


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """Run vLLM's own kernel with wider blocks. With its usual ones, a row of 150,000 logits takes 0.1 ms."""
    logprobs = logits.new_empty(len(tokens), dtype=torch.float32)
    _topk_log_softmax_kernel[(len(tokens),)](
        logprobs, logits, logits.stride(0), tokens, 1, logits.shape[1], BLOCK_SIZE=8192, TOPK_BLOCK_SIZE=1, num_warps=16
    )
    return logprobs
