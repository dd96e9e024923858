"""Starts the process of vLLM's core early, so that its imports overlap those of the front end.

Left alone, vLLM 0.26 imports itself three times in a row: in the front end, in a process that inspects the model's
class unless the answer is cached, and in the core. So this module does not import vLLM at the top.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cloudpickle

# These take effect only in a process that starts after vLLM has acted on them.
_NEED_A_LATE_START = ("VLLM_USE_BREAKABLE_CUDAGRAPH", "VLLM_ENABLE_CUDA_COMPATIBILITY")


class EarlyCore:
    """A process that imports vLLM, and then waits to become an engine's core."""

    def __init__(self) -> None:
        self._connection, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=[other_end], name="EngineCore")
        self.process.start()
        other_end.close()

    @contextmanager
    def offered(self) -> Iterator[None]:
        """Meanwhile vLLM uses this process in place of new ones. It ends if it has not become the core by then."""
        with (
            closing(self._connection),
            patch("vllm.model_executor.models.registry._run_in_subprocess", self._call),
            patch("vllm.v1.engine.utils.get_mp_context", self._context),
        ):
            yield

    def _call(self, function: Callable[[], Any]) -> Any:
        self._send(function, is_core=False)
        return self._connection.recv()

    def _context(self) -> Any:
        from vllm.utils.system_utils import get_mp_context

        usual = get_mp_context()  # In a Ray actor it also sets the variables by which the core starts its workers.
        return usual if any(map(os.environ.get, _NEED_A_LATE_START)) else SimpleNamespace(Process=self._as_core)

    def _as_core(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> BaseProcess:
        """Return the running process, whose `start` now hands it its work."""
        self.process.start = partial(self._send, partial(target, **kwargs), is_core=True)  # type: ignore[method-assign]
        return self.process

    def _send(self, function: Callable[[], Any], is_core: bool) -> None:
        self._connection.send((dict(os.environ), cloudpickle.dumps(function), is_core))


def _serve(connection: Connection) -> None:
    """Import what the core will, and then call the functions that arrive, of which the core is the last."""
    gc.disable()  # Collecting would slow the imports, and find next to nothing.
    import vllm.plugins
    import vllm.v1.engine.core
    import vllm.v1.worker.gpu_worker

    gc.freeze()
    gc.enable()
    while True:
        try:
            variables, pickled, is_core = connection.recv()
        except EOFError:
            return
        os.environ.update(variables)
        vllm.plugins.load_general_plugins()
        result = cloudpickle.loads(pickled)()
        if is_core:
            return
        connection.send(result)
