"""What a training back end must provide. `PolicyWorker` does everything else."""

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.checkpoint.pieces import Piece
from nemo_rl.policy.lora import AdapterReference
from nemo_rl.types import Floats, MicroBatch, PolicySpec
from nemo_rl.weights.transport import BucketSource

type Sums = dict[str, Tensor]  # one micro-batch's loss and diagnostics

# A state is one tensor for each parameter. Beside these two, there are the optimizer's own, such as "exp_avg".
MASTER = "master"  # the float32 weights, with any adapter merged in, and the buffers
ADAPTER = "adapter"


class RankState(BucketSource, Protocol):
    """One rank's part of the weights and the optimizer's state, as pieces of a Hugging Face checkpoint's tensors.

    So either back end, under any layout, reads the other's checkpoints. All ranks must make each call together.
    """

    def stored_tensors(self, state: str) -> Mapping[str, Tensor]:
        """Return a `placeholder` for each whole tensor of `MASTER` or `ADAPTER`."""

    def export(self, state: str) -> Iterator[Piece]:
        """Yield this rank's share of one state. Each number is in just one rank's share."""

    def restore(self, state: str, source: Mapping[str, Tensor]) -> None:
        """Load what this rank holds of one state."""

    def restore_buffers(self, source: Mapping[str, Tensor]) -> None:
        """Load the buffers among a `MASTER` state. An adapter leaves the parameters alone, but an expert bias moves."""


class Backend(Protocol):
    """One rank's part of the model, the reference model and the optimizer.

    It is made with the pretrained weights, unless it is told that it `resumes` and they would all be replaced.
    """

    @property
    def state(self) -> RankState: ...

    @property
    def adapter_reference(self) -> AdapterReference | None:
        """The reference model, if the run has both one and an adapter."""

    def logprobs(self, batches: Sequence[MicroBatch], reference: bool) -> list[Floats] | None:
        """Return the targets' logprobs, or None if another rank returns them."""

    def backward(self, batches: Sequence[MicroBatch], keep: float, is_last: bool) -> list[Sums]:
        """Multiply the gradient by `keep`, and add that of the batches' summed loss. With 0, start a new gradient.

        `is_last` says that `step` comes next. Return nothing if another rank reports.
        """

    def step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Return its norm before clipping."""

    def save_adapter_config(self, folder: Path) -> None:
        """Write the file that peft needs beside an adapter's tensors."""

    def optimizers(self) -> list[torch.optim.Optimizer]: ...

    def resident(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return what holds device memory beside the optimizers' own tensors: weights, and gradient buffers."""


def join_ranks(spec: PolicySpec, store: dist.Store | None) -> None:
    """Make this process a member of torch's default process group."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    if not dist.is_initialized():
        timeout = timedelta(seconds=spec.config.cluster.worker_timeout_s)
        store = store or dist.HashStore()
        store.set_timeout(timeout)  # It has one of its own, of five minutes, which a slow load can outlast.
        dist.init_process_group(
            backend="nccl" if spec.device == "cuda" else "gloo",
            timeout=timeout,
            world_size=spec.world_size,
            rank=spec.rank,
            store=store,
        )
