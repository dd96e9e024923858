"""A back end's weights and optimizer state, to and from a checkpoint. docs/outputs.md has the format."""

import json
from pathlib import Path

import torch

from nemo_rl.checkpoint.shards import Shards, write_shards
from nemo_rl.config.schema.policy import OptimizerConfig
from nemo_rl.policy.backend import ADAPTER, MASTER, Backend
from nemo_rl.types import PolicySpec

_MODEL = Path("model", "model")
_ADAPTER = Path("adapter", "adapter_model")
_OPTIMIZER = Path("optimizer")
_COUNT = _OPTIMIZER / "optimizer.json"


def save(backend: Backend, spec: PolicySpec, updates: int, folder: Path) -> None:
    """Write this rank's share of the files. All ranks must call it together."""
    policy = spec.config.policy
    stems = {MASTER: _MODEL}
    if policy.lora_cfg.enabled:
        stems[ADAPTER] = _ADAPTER
    if updates:
        stems |= {state: _OPTIMIZER / state for state in policy.optimizer.state_names}
    (folder / _OPTIMIZER).mkdir(exist_ok=True)
    for state, stem in stems.items():
        write_shards(backend.export(state), folder / stem, spec.rank, spec.world_size)
    if spec.rank == 0:
        (folder / _COUNT).write_text(json.dumps({"updates": updates}))
        if policy.lora_cfg.enabled:
            backend.save_adapter_config(folder / _ADAPTER.parent)


def resume(backend: Backend, spec: PolicySpec, folder: Path) -> int:
    """Load a checkpoint, and return the number of optimizer updates behind it."""
    policy = spec.config.policy
    if policy.lora_cfg.enabled:
        backend.restore(ADAPTER, Shards(folder / _ADAPTER))
        backend.restore_buffers(Shards(folder / _MODEL))
    else:
        backend.restore(MASTER, Shards(folder / _MODEL))
    updates: int = json.loads((folder / _COUNT).read_text())["updates"]
    if updates:
        for optimizer in backend.optimizers():
            _allocate_state(optimizer, policy.optimizer, updates)
        for state in policy.optimizer.state_names:
            saved = Shards(folder / _OPTIMIZER / state)
            # SGD without momentum saved no buffer. Momentum that is turned on later starts from zero.
            if saved or state != "momentum_buffer":
                backend.restore(state, saved)
    return updates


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
