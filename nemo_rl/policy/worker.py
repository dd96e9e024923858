"""One training rank: everything about it that does not depend on the back end."""

import asyncio
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.checkpoint.receipts import Receipt
from nemo_rl.checkpoint.writer import CheckpointWriter
from nemo_rl.policy import saving
from nemo_rl.policy.backend import Backend, Sums
from nemo_rl.policy.offload import Offloader
from nemo_rl.types import Floats, MicroBatch, PolicySpec, Segment, UpdateResult
from nemo_rl.weights.buckets import Manifest
from nemo_rl.weights.transport import Link, Sender


class PolicyWorker:
    """All ranks must be given the same calls in the same order, since most of them contain collectives."""

    def __init__(self, spec: PolicySpec, store: dist.Store | None, checkpoint: Path | None) -> None:
        """Load the model, or resume from `checkpoint`. `store` is where the ranks meet; a lone rank needs none."""
        self._spec = spec
        self._on_gpu = spec.device == "cuda"
        if self._on_gpu and spec.memory_bytes:
            _limit_gpu_memory(spec.memory_bytes)
        # The sender's buffer comes first, because sharing an expandable segment needs rights that containers lack.
        self._sender = Sender(spec.model, getattr(torch, spec.precision), torch.device(spec.device))
        if self._on_gpu:
            _use_expandable_segments()
        checkpoint = checkpoint or spec.origin
        self._backend = _load_backend(spec, store, resumes=checkpoint is not None)
        if spec.origin and self._backend.adapter_reference:
            saving.restore_weights(self._backend, spec, spec.origin)
            self._backend.adapter_reference.take_current_values()
        self._updates = saving.resume(self._backend, spec, checkpoint) if checkpoint else 0
        self._updates_at_start = self._updates
        self._is_intact = True
        self._offloader = Offloader()
        self._writer = CheckpointWriter(spec.saves_in_background)
        if spec.compiled:  # Compile while the engines are still starting. This gradient is never applied.
            self._backend.backward([_warm_up_batch(spec)], keep=0.0, is_last=True)

    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats] | None:
        """Return the targets' logprobs, or None if another rank returns them."""
        if reference and self._spec.config.policy.lora_cfg.enabled:  # That swaps values into the live tensors.
            self._writer.wait_for_snapshot()
        with self._running_the_model():
            return self._backend.logprobs(batches, reference)

    def accumulate(self, batches: Sequence[MicroBatch], keep: float) -> dict[str, float]:
        """Multiply the gradient by `keep`, add that of the batches' summed loss, and return their sums."""
        with self._running_the_model():
            return _totals(self._backend.backward(batches, keep, is_last=False))

    def update(self, batches: Sequence[MicroBatch], lr: float, keep: float = 0.0) -> UpdateResult:
        """Do as `accumulate` does, and make one optimizer step."""
        with self._running_the_model():
            sums = self._backend.backward(batches, keep, is_last=True)
        self._writer.wait_for_snapshot()
        self._is_intact = False
        grad_norm = self._backend.step(lr)
        self._is_intact = True
        if math.isfinite(grad_norm):
            self._updates += 1
        peak_bytes = torch.cuda.max_memory_allocated() if self._on_gpu else 0
        return UpdateResult(_totals(sums), grad_norm, peak_bytes)

    def applied_updates(self) -> int | None:
        """Count the updates that have changed the weights in this process. None means that they must not be saved."""
        return self._updates - self._updates_at_start if self._is_intact else None

    def begin_save(self, folder: Path) -> None:
        """Start to write this rank's part of a checkpoint."""
        saving.begin_save(self._backend, self._spec, self._updates, folder, self._writer)

    async def finish_save(self) -> list[Receipt]:
        """Wait until that part is on the disk. Other calls go on meanwhile."""
        assert self._writer.written
        return await asyncio.wrap_future(self._writer.written)

    def offer_links(self, count: int, broadcast: bool) -> list[Link]:
        """Return a link to this rank's weights for each of `count` engines."""
        return self._sender.offer(count, self._spec.address if broadcast else None)

    def accept_links(self) -> None:
        """Wait for the engines to join a broadcast."""
        self._sender.accept()

    def stage_bucket(self, first: bool) -> Manifest:
        """Pack the next bucket of weights, and return what is in it: nothing, once all have gone."""
        return self._sender.stage(self._backend.state, first)

    def send_bucket(self) -> Manifest | None:
        """Send the bucket that was packed last, and pack the next one beside it. None means that it has no room."""
        return self._sender.send(self._backend.state)

    def offload(self, gradients_only: bool = False) -> None:
        """Give up GPU memory until `onload`."""
        if not self._on_gpu:
            return
        weights, gradient_buffers = self._backend.resident()
        self._offloader.discard(gradient_buffers)
        if not (gradients_only or self._spec.stays_on_gpu):
            self._offloader.move_to_host(weights)
            for optimizer in self._backend.optimizers():
                self._offloader.move_to_host(each for group in optimizer.param_groups for each in group["params"])
                self._offloader.move_to_host(each for state in optimizer.state.values() for each in state.values())
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self._offloader.restore()

    @contextmanager
    def _running_the_model(self) -> Iterator[None]:
        """A lone rank survives a pass that fails, as for lack of memory. Several are left amid their collectives."""
        self._is_intact = self._spec.world_size == 1
        yield
        self._is_intact = True


def _load_backend(spec: PolicySpec, store: dist.Store | None, resumes: bool) -> Backend:
    if spec.config.policy.backend == "megatron":  # It may not be installed, and both are slow to import.
        from nemo_rl.policy.megatron.backend import MegatronBackend

        return MegatronBackend(spec, store, resumes)
    from nemo_rl.policy.torch.backend import TorchBackend

    return TorchBackend(spec, store, resumes)


def _limit_gpu_memory(limit_bytes: int) -> None:
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(limit_bytes / total, 1.0))


def _use_expandable_segments() -> None:
    """Micro-batches differ in size, and fixed segments would fill the engines' room with fragments."""
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def _warm_up_batch(spec: PolicySpec) -> MicroBatch:
    """Three replies to one prompt. The sizes differ from each other, or torch would compile for their being equal."""
    length = min(spec.config.policy.max_total_sequence_length, 203)
    segment = Segment(
        token_ids=np.arange(length) % spec.model.vocab_size,
        sampled=np.arange(length) >= (length + 1) // 3,
        logprobs=np.zeros(length, np.float32),
    )
    samples = [Sample([segment], advantage=1.0, weight=1.0) for _ in range(3)]
    [batch] = pack(samples, Packing(4096, share_prompts=spec.model.plain_reason is None))
    return replace(batch, ref_logprobs=batch.gen_logprobs)


def _totals(sums: Sequence[Sums]) -> dict[str, float]:
    """Add up the micro-batches' sums, with one copy from the device."""
    values = [value for each in sums for value in each.values()]
    numbers = torch.stack(values).tolist() if values else []
    totals: dict[str, float] = defaultdict(float)
    for name, number in zip((name for each in sums for name in each), numbers, strict=True):
        totals[name] += number
    return dict(totals)
