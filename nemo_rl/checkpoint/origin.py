"""`checkpointing.resume_from`: the checkpoint of an earlier stage, from which a new run starts."""

import hashlib
from pathlib import Path

from nemo_rl.checkpoint.store import Checkpoint, read_checkpoint, saved_steps
from nemo_rl.config.schema import Config, PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.types import Json

_KEY = "checkpointing.resume_from"
_ONLY_WEIGHTS = "To take its weights alone, name its model/ as policy.model_name instead"


def find_origin(config: Config, resumed: Checkpoint | None, fixed: Json) -> Checkpoint | None:
    """Read the checkpoint that the run starts or started from, and refuse one that does not belong to it.

    A run that has `resumed` from its own checkpoint needs it only as the KL reference. `fixed` is its identity's.
    """
    written = config.checkpointing.resume_from
    recorded = resumed.identity.contents.get(_KEY) if resumed else None
    if recorded and not (written and Path(written).exists()):
        if config.loss_fn.reference_policy_kl_penalty:
            raise InputError(f"{_KEY}: must still name the checkpoint that this run started from, its KL reference")
        return None
    if not written:
        return None
    origin = _read(Path(written), Path(config.checkpointing.checkpoint_dir) if config.checkpointing.enabled else None)
    if resumed and recorded != _digest(origin):
        raise InputError(
            f"{_KEY}: {resumed.path} is of a run that did not start from {origin.path}. To start a new run, name "
            "another checkpointing.checkpoint_dir"
        )
    for key in ("policy.optimizer.name", "policy.lora_cfg"):
        if origin.identity.fixed.get(key) != fixed[key]:
            raise InputError(f"{key}: {origin.path} ({_KEY}) was trained with another one. {_ONLY_WEIGHTS}")
    return origin


def record_of_origin(origin: Checkpoint | None, resumed: Checkpoint | None) -> dict[str, str]:
    """Give the entry of `RunIdentity.contents` that says where a run started. It outlives that checkpoint."""
    if origin:
        return {_KEY: _digest(origin)}
    return {key: digest for key, digest in resumed.identity.contents.items() if key == _KEY} if resumed else {}


def require_model_of(origin: Checkpoint, policy: PolicyConfig, fingerprint: str) -> None:
    """Refuse a model other than the origin's. Its own `model/` will do too, unless an adapter is merged into it."""
    is_its_own = Path(policy.model_name).resolve() == (origin.path / "model").resolve() and not policy.lora_cfg.enabled
    if not is_its_own and origin.identity.fixed.get("policy.model_name") != fingerprint:
        wanted = origin.config.policy.model_name if origin.config else "the one that it was trained from"
        raise InputError(f"policy.model_name: {origin.path} ({_KEY}) was trained from another model; name {wanted}")


def _read(path: Path, checkpoint_dir: Path | None) -> Checkpoint:
    if steps := saved_steps(path):
        raise InputError(f"{_KEY}: {path} holds several checkpoints; name one, such as {path / f'step_{steps[-1]}'}")
    if path.name in ("model", "adapter"):
        raise InputError(f"{_KEY}: name the step_N/ itself, {path.parent}")
    if checkpoint_dir and path.resolve().parent == checkpoint_dir.resolve():
        raise InputError(f"{_KEY}: {path} is in checkpointing.checkpoint_dir; give the new run a folder of its own")
    return read_checkpoint(path, _KEY)


def _digest(checkpoint: Checkpoint) -> str:
    """Its metrics have timings, which tell apart two checkpoints of one step of one run."""
    progress = checkpoint.progress
    return hashlib.sha256(repr((checkpoint.identity.id, progress.step, progress.metrics)).encode()).hexdigest()
