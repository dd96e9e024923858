"""Repeats a decoding step of vLLM's V2 model runner on the same sequences, with a fraction of its Python.

The runner prepares each step afresh, which takes longer than a small model's GPU work. For the same sequences, only
the positions, the cache slots and the input tokens change, and all three follow from what is on the GPU already.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.worker.gpu.buffer_utils import async_copy_to_gpu
from vllm.v1.worker.gpu.input_batch import prepare_pos_seq_lens
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from nemo_rl.engines.recording import Recording
from nemo_rl.kernels.draw import draw

_RECORD_AT = 8  # repeats. The burst after an arrival has fewer, and would not gain.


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

    def __init__(self, runner: Any, batch: Any, graph: Any, has_vllm_attention: bool) -> None:
        self._has_vllm_attention = has_vllm_attention
        self._runner = runner
        self._batch = batch
        self._graph = graph
        self._block_tables = runner.block_tables.get_dummy_block_tables(batch.num_reqs_after_padding)  # as last filled
        self._slots = runner.block_tables.slot_mappings[:, : batch.num_tokens_after_padding]
        self._ones = batch.seq_lens.new_ones(batch.num_reqs)
        self._zeros = batch.seq_lens.new_zeros(batch.num_reqs)
        self._is_going = torch.ones_like(self._ones, dtype=torch.bool)
        self._stopped_count = 0
        self._launches = 0
        self._recording: Recording[tuple[Tensor, Tensor]] | None = None

    @classmethod
    def of_pending_step(cls, runner: Any, has_vllm_attention: bool) -> Self | None:
        """Make one for the step that the runner has executed and not yet sampled, if a CUDA graph decoded it."""
        batch = runner.execute_model_state.input_batch
        state = runner.model_state
        has_more_inputs = type(state) is not DefaultModelState or state.rope_state or runner.supports_mm_inputs
        if has_more_inputs or batch.is_prefilling_np.any():
            return None
        graph = runner.cudagraph_manager.dispatch(batch.num_reqs, batch.num_tokens, 1, num_active_loras=0)
        return cls(runner, batch, graph, has_vllm_attention) if graph.cg_mode == CUDAGraphMode.FULL else None

    @torch.inference_mode()
    def launch(self, stopped: NDArray[np.bool_]) -> RepeatedStep:
        """What is sampled for the `stopped` sequences means nothing, and neither does what they write to the cache."""
        if not self._launches:
            self._write_inputs()
        self._launches += 1
        if self._has_vllm_attention:
            self._plan_attention()
        elif stopped.sum() > self._stopped_count:
            self._stopped_count = stopped.sum()
            async_copy_to_gpu(~stopped, out=self._is_going)
        runner = self._runner
        hidden = runner.cudagraph_manager.run_fullgraph(self._graph)[: self._batch.num_reqs]
        if self._launches == _RECORD_AT and not self._has_filters():
            logit_bytes = runner.max_num_reqs * runner.vocab_size * hidden.element_size()
            finish = partial(self._finish_step, hidden)
            self._recording = Recording.of(finish, runner.cudagraph_manager.pool, logit_bytes)
        sampled = self._recording.replay() if self._recording else self._finish_step(hidden)
        tokens, logprobs = (each.to("cpu", non_blocking=True) for each in sampled)
        step = RepeatedStep(tokens, logprobs, torch.cuda.Event(blocking=True))
        step.copied.record()
        return step

    def _has_filters(self) -> bool:
        """vLLM's top-k and top-p are not made to be recorded."""
        batch = self._batch
        filters = self._runner.sampler.sampling_states.get_top_k_top_p(batch.idx_mapping, batch.idx_mapping_np)
        return any(each is not None for each in filters)

    def _finish_step(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step's tokens and logprobs, and make ready for another."""
        runner = self._runner
        batch = self._batch
        positions = batch.positions[: batch.num_reqs]
        logits = runner.sampler.apply_sampling_params(
            runner.model.compute_logits(hidden),
            batch.idx_mapping,
            batch.idx_mapping_np,
            positions,
            batch.input_ids[: batch.num_reqs],
            batch.expanded_local_pos,
        )
        states = runner.sampler.sampling_states
        tokens, logprobs = draw(logits, batch.idx_mapping, states.temperature.gpu, states.seeds.gpu, positions)
        runner.postprocess_sampled(batch.idx_mapping, tokens[:, None], self._ones, self._zeros, batch.query_start_loc)
        self._write_inputs()
        return tokens, logprobs

    def _write_inputs(self) -> None:
        """Write the next step's inputs where the graph reads them."""
        runner = self._runner
        batch = self._batch
        states = runner.req_states
        buffers = runner.input_buffers
        batch.input_ids[: batch.num_reqs] = states.last_sampled_tokens.view(-1).index_select(0, batch.idx_mapping)
        computed = states.num_computed_tokens.gpu
        prepare_pos_seq_lens(batch.idx_mapping, batch.query_start_loc, computed, buffers.positions, buffers.seq_lens)
        if not self._has_vllm_attention:  # Ours reads nothing for a length of 0.
            buffers.seq_lens[: batch.num_reqs].mul_(self._is_going)
        runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
        )

    def _plan_attention(self) -> None:
        """vLLM does that on the host, outside its graph."""
        runner = self._runner
        batch = self._batch
        np.asarray(batch.seq_lens_cpu_upper_bound)[: batch.num_reqs] += 1
        runner.model_state.prepare_attn(
            batch, CUDAGraphMode.FULL, self._block_tables, self._slots, runner.attn_groups, runner.kv_cache_config
        )
