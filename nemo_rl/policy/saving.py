"""One rank's part of the weights and the optimizer's state, to and from a checkpoint."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from nemo_rl.checkpoint.file_layout import into_own_file, into_whole_tensors, json_file
from nemo_rl.checkpoint.shards import open_saved
from nemo_rl.checkpoint.writer import CheckpointWriter, Write
from nemo_rl.config.schema.policy import OptimizerConfig
from nemo_rl.policy.backend import ADAPTER, MASTER, Backend
from nemo_rl.types import PolicySpec

_MODEL = Path("model", "model")
_ADAPTER = Path("adapter", "adapter_model")
_OPTIMIZER = Path("optimizer")
_COUNT = _OPTIMIZER / "optimizer.json"


def begin_save(backend: Backend, spec: PolicySpec, updates: int, folder: Path, writer: CheckpointWriter) -> None:
    """Start to write this rank's part. All ranks must call it together."""
    writer.begin(_writes(backend, spec, updates, folder))
    if spec.rank == 0 and spec.config.policy.lora_cfg.enabled:
        backend.save_adapter_config(folder / _ADAPTER.parent)


def _writes(backend: Backend, spec: PolicySpec, updates: int, folder: Path) -> Iterator[Write]:
    policy = spec.config.policy
    is_first = spec.rank == 0
    stems = {MASTER: _MODEL, ADAPTER: _ADAPTER} if policy.lora_cfg.enabled else {MASTER: _MODEL}
    for state, stem in stems.items():
        tensors = backend.state.stored_tensors(state)
        yield from into_whole_tensors(folder / stem, tensors, backend.state.export(state), with_headers=is_first)
    for state in policy.optimizer.state_names if updates else ():
        yield from into_own_file(folder / _OPTIMIZER / state, spec.rank, backend.state.export(state))
    if is_first:
        yield json_file(folder / _COUNT, {"updates": updates})


def resume(backend: Backend, spec: PolicySpec, folder: Path) -> int:
    """Load this rank's part of a checkpoint, and return the number of optimizer updates behind it."""
    policy = spec.config.policy
    restore_weights(backend, spec, folder)
    updates: int = json.loads((folder / _COUNT).read_text())["updates"]
    if updates:
        for optimizer in backend.optimizers():
            _allocate_state(optimizer, policy.optimizer, updates)
        for state in policy.optimizer.state_names:
            saved = open_saved(folder / _OPTIMIZER / state)
            # SGD without momentum saved no buffer. Momentum that is turned on later starts from zero.
            if saved or state != "momentum_buffer":
                backend.state.restore(state, saved)
    return updates


def open_weights(folder: Path) -> Mapping[str, torch.Tensor]:
    return open_saved(folder / _MODEL)


def restore_weights(backend: Backend, spec: PolicySpec, folder: Path) -> None:
    if spec.config.policy.lora_cfg.enabled:
        backend.state.restore(ADAPTER, open_saved(folder / _ADAPTER))
        backend.state.restore_buffers(open_saved(folder / _MODEL))
    else:
        backend.state.restore(MASTER, open_saved(folder / _MODEL))


def _allocate_state(optimizer: torch.optim.Optimizer, config: OptimizerConfig, updates: int) -> None:
    """torch would do this only at the first step. An offloaded optimizer has its states already, on the host."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter] or {name: torch.zeros_like(parameter) for name in config.state_names}
            if "step" in state:
                state["step"].fill_(updates)
            elif config.is_adam:  # A tensor for each parameter, since torch counts each one up in place.
                state["step"] = torch.tensor(float(updates), device=parameter.device if group["fused"] else "cpu")
            optimizer.state[parameter] = state
