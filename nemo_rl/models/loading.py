"""Reads a model's pretrained weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from nemo_rl.checkpoint.pieces import Box, Piece
from nemo_rl.checkpoint.shards import Shards
from nemo_rl.config.schema import PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.models.families import family_of
from nemo_rl.models.hf_config import read_config
from nemo_rl.models.names import StoredNames, tensors_of
from nemo_rl.types import ModelInfo

log = logging.getLogger(__name__)

_UNTIED = (
    "policy.model_name: its config ties the head to the embedding, but its files have a head of their own. "
    "Set policy.hf_config_overrides.tie_word_embeddings=false"
)


def load_model(model: ModelInfo, config: PolicyConfig, dtype: torch.dtype, attention: str | None = None) -> Any:
    """Load it with transformers, in evaluation mode, which turns dropout off."""
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model.path,
        config=read_config(model.path, config),
        dtype=dtype,
        attn_implementation=attention or _own_attention(model),
        trust_remote_code=config.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"policy.model_name: its files lack {', '.join(missing[:5])}")
    return _adjusted(loaded, model)


def unloaded_model(model: ModelInfo, config: PolicyConfig, dtype: torch.dtype, attention: str | None = None) -> Any:
    """Return what `load_model` does, but with no memory for the tensors that a checkpoint has."""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(
            read_config(model.path, config),
            dtype=dtype,
            attn_implementation=attention or _own_attention(model),
            trust_remote_code=config.trust_remote_code,
        )
    for name, tensor in tensors_of(empty).items():
        if any(fnmatchcase(name, f"*{part}*") for part in empty._keep_in_fp32_modules_strict or ()):
            tensor.data = tensor.data.float()
    # As in `from_pretrained`, the model itself computes the buffers that are not stored, such as rotary frequencies.
    for name, buffer in list(empty.named_non_persistent_buffers()):
        module, _, last = name.rpartition(".")
        setattr(empty.get_submodule(module), last, torch.empty_like(buffer, device="cpu"))
    empty.initialize_weights()
    return _adjusted(empty, model)


def _own_attention(model: ModelInfo) -> str | None:
    """Only a model's own attention has all its features: PyTorch's lacks a soft cap, for one."""
    family = family_of(model.family)
    return "eager" if family.plain_reason or family.own_cache else None


def _adjusted(loaded: Any, model: ModelInfo) -> Any:
    if adjust := family_of(model.family).adjust:
        adjust(loaded)
    return loaded.eval()


def stored_names(model: ModelInfo, config: PolicyConfig) -> StoredNames:
    return StoredNames(read_config(model.path, config), config.trust_remote_code)


def stored_weights(model: ModelInfo, config: PolicyConfig, names: StoredNames) -> Mapping[str, Tensor]:
    """Return the tensors of `names.stored`, to be read piece by piece.

    Files that are pickled, or that have the names of an older transformers, are loaded whole by transformers.
    """
    files = Shards(Path(model.path, "model"))
    for name, blocks in names.blocks.items():  # `save_pretrained` can also write the names that a model has in memory.
        if name in files and files.shape(name) == names.own[name].shape:
            files.add_parts(name, blocks)
    if all(name in files and files.shape(name) == each.shape for name, each in names.stored.items()):
        return files
    log.warning("policy.model_name: its files have an older format, so each rank loads them whole at the start.")
    tensors = tensors_of(load_model(model, config, torch.float32))
    if "lm_head.weight" in tensors.keys() - names.own.keys():
        raise InputError(_UNTIED)
    return dict(names.to_stored((name, tensors[name].detach()) for name in names.own))


def require_tied_head(model: ModelInfo, names: StoredNames) -> None:
    """Refuse files with a head that the config ties to the embedding, unless it is a copy of that."""
    files = Shards(Path(model.path, "model"))
    head = next((name for name in files if name.endswith("lm_head.weight")), None)
    is_tied = not any(name.endswith("lm_head.weight") for name in names.stored)
    if not (is_tied and head and names.embedding and names.embedding in files):
        return
    for box in Box.whole(head, files.shape(head)).chunks():
        pair = torch.empty(2, len(box.rows), len(box.columns), device="cpu")
        files.read_into(Piece(box, pair[0]))
        files.read_into(Piece(replace(box, name=names.embedding), pair[1]))
        if not torch.equal(pair[0], pair[1]):
            raise InputError(_UNTIED)
