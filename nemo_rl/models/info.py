"""Describes a model from its config and its files, and refuses a run that it cannot do."""

import hashlib
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.shards import Shards
from nemo_rl.config.schema import MegatronConfig, PolicyConfig
from nemo_rl.errors import InputError
from nemo_rl.models import rotary
from nemo_rl.models.families import FAMILIES, family_of
from nemo_rl.models.family import HfConfig
from nemo_rl.models.hf_config import engine_overrides
from nemo_rl.models.names import StoredNames
from nemo_rl.types import Divisible, ModelInfo

log = logging.getLogger(__name__)


def describe(
    path: Path, tokenizer_path: Path, config: HfConfig, stop_token_ids: set[int], policy: PolicyConfig
) -> ModelInfo:
    text = config.get_text_config()
    _require_positions(text, policy.max_total_sequence_length)
    _refuse_eight_bit_floats(path)
    windows = _windows(text, policy.max_total_sequence_length)
    heads = getattr(text, "num_attention_heads", 1)
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    shapes = StoredNames(config, policy.trust_remote_code).shapes
    info = ModelInfo(
        path=str(path),
        fingerprint=_fingerprint(path),
        family=text.model_type,
        vocab_size=text.vocab_size,
        stop_token_ids=tuple(sorted(stop_token_ids)),
        weight_shapes=shapes,
        plain_reason=_plain_reason(config, windows, policy),
        windows=windows,
        hidden_size=text.hidden_size,
        intermediate_size=_active_width(text),
        kv_size=kv_heads * (getattr(text, "head_dim", None) or text.hidden_size // heads),
        vllm_v2=family_of(text.model_type).vllm_v2,
        engine_overrides={**family_of(text.model_type).vllm_overrides, **engine_overrides(config, policy)},
        divisible=_divisible(text, shapes),
        experts_per_token=_first_of(text, "num_experts_per_tok"),
        state_size=_first_of(text, "ssm_state_size", "mamba_d_state", "linear_key_head_dim", "state_size"),
        tokenizer_path=str(tokenizer_path),
    )
    if policy.backend == "megatron":
        _require_megatron_support(config, policy)
        _warn_of_idle_keys(info, policy.megatron_cfg)
    return info


def _divisible(text: HfConfig, shapes: Mapping[str, tuple[int, ...]]) -> Divisible:
    heads = _first_of(text, "num_attention_heads")
    down = {name: shape[-1] for name, shape in shapes.items() if name.endswith(("down_proj.weight", "w2.weight"))}
    experts = {name: found[1] for name in down if (found := re.search(r"\.experts\.(\d+)\.", name))}
    is_recurrent = any(name.endswith(".A_log") for name in shapes)
    mamba_heads = _first_of(text, "mamba_num_heads", "mamba_n_heads") if is_recurrent else 0
    return Divisible(
        attention_heads=heads,
        kv_heads=_first_of(text, "num_key_value_heads") or heads,
        mamba_heads=mamba_heads,
        mamba_groups=_first_of(text, "n_groups", "mamba_n_groups") if mamba_heads else 0,
        feed_forward_width=math.gcd(*(width for name, width in down.items() if name not in experts)),
        experts=len(set(experts.values())),
        expert_width=math.gcd(*(down[name] for name in experts)),
    )


def _first_of(text: HfConfig, *names: str) -> int:
    """Return a size that families give different names, or 0 if the model has none."""
    return next((size for name in names if (size := getattr(text, name, None))), 0)


def _require_positions(text: HfConfig, context: int) -> None:
    positions = getattr(text, "max_position_embeddings", None) or context
    positions = max(positions, rotary.yarn_positions(getattr(text, "rope_parameters", None) or {}))
    if context > positions:
        raise InputError(f"policy.max_total_sequence_length: the model has only {positions} positions")


def _refuse_eight_bit_floats(path: Path) -> None:
    """transformers can save them with no `quantization_config`, and then loads them without their scales."""
    files = Shards(path / "model")
    if quantized := next((name for name in files if files.stored_type(name).startswith("F8")), None):
        raise InputError(
            f"policy.model_name: its weights are quantized ({quantized} is in 8-bit floats), and cannot be trained. "
            "Name a bfloat16 copy; see docs/models.md"
        )


def _require_megatron_support(config: HfConfig, policy: PolicyConfig) -> None:
    if not family_of(config.model_type).megatron:
        known = ", ".join(name for name, family in FAMILIES.items() if family.megatron)
        raise InputError(f"policy.backend: megatron trains {known} models, not {config.model_type}; use torch")
    if _runs_its_own_code(config, policy):
        raise InputError(
            "policy.trust_remote_code: megatron cannot run the code that comes with the model. Use "
            f"policy.backend=torch, or turn this off to train it as a plain {config.model_type}"
        )


def _warn_of_idle_keys(info: ModelInfo, config: MegatronConfig) -> None:
    has_bias = any(name.endswith("e_score_correction_bias") for name in info.weight_shapes)
    needs = {
        "moe_router_bias_update_rate": (has_bias, "expert bias"),
        "moe_aux_loss_coeff": (info.has_experts, "experts"),
        "expert_tensor_parallel_size": (info.has_experts, "experts"),
    }
    for key in config.non_default_keys():
        is_there, part = needs.get(key, (True, ""))
        if not is_there:
            log.warning("policy.megatron_cfg.%s: no effect, since the model has no %s.", key, part)


def _plain_reason(config: HfConfig, windows: tuple[int | None, ...], policy: PolicyConfig) -> str | None:
    if reason := family_of(config.get_text_config().model_type).plain_reason:
        return reason
    if config.get_text_config() is not config:
        return "the model is multimodal"
    if _runs_its_own_code(config, policy):
        return "the model runs code of its own"
    return "the model has sliding windows" if any(windows) else None


def _runs_its_own_code(config: HfConfig, policy: PolicyConfig) -> bool:
    return policy.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def _windows(text: HfConfig, context: int) -> tuple[int | None, ...]:
    window: Any = getattr(text, "sliding_window", None)
    if not window or window >= context:
        return (None,) * text.num_hidden_layers
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _active_width(text: HfConfig) -> int:
    """Return the total width of the feed-forward layers that one token passes in one layer."""
    dense = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    each = getattr(text, "moe_intermediate_size", None) or dense
    return each * (getattr(text, "num_experts_per_tok", None) or 1)


def _fingerprint(path: Path) -> str:
    """Hash evenly spaced samples of the weight files, which is quick at any size. Checkpoints store the result.

    A folder without weights has an empty fingerprint.
    """
    files = sorted(path.glob("*.safetensors")) or sorted(path.glob("pytorch_model*.bin"))
    if not files:
        return ""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as reader:
            for sample in range(64):
                reader.seek(size * sample // 64)
                digest.update(reader.read(4096))
    return digest.hexdigest()
