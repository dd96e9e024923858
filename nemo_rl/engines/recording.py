"""A function's kernels as a CUDA graph, made while other work is on the GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Recording[T]:
    graph: torch.cuda.CUDAGraph
    result: T  # Each replay overwrites its tensors.

    @classmethod
    def of(cls, work: Callable[[], T], memory_pool: Any, most_bytes: int) -> Self:
        """Record the kernels without running them. `torch.cuda.graph` would wait for the GPU, and empty its cache.

        A pool gives nothing back. So all recordings share a block of `most_bytes`, lest each larger one add its own.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream()):
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            torch.empty(most_bytes, dtype=torch.uint8, device="cuda")
            result = work()
            graph.capture_end()
        return cls(graph, result)

    def replay(self) -> T:
        self.graph.replay()
        return self.result


@cache
def _stream() -> torch.cuda.Stream:
    """Memory that one recording has given back serves only those on the same stream."""
    return torch.cuda.Stream()
