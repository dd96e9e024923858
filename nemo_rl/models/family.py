"""What a file in `families/` can say about an architecture. docs/extending.md shows how to write one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_rl.models.layers import Layer, Mamba

type HfConfig = Any  # a transformers `PreTrainedConfig`


@dataclass(frozen=True)
class Stored:
    """The modules of a checkpoint that one Megatron module holds. `*` stands for a layer's or an expert's number.

    Megatron fuses several projections into one matrix. It cuts each of them into equally many blocks of rows, and
    keeps the first block of each together, then the second, and so on.
    """

    modules: Sequence[str]
    block_per: Literal["kv_head", "rank"] = "rank"  # of tensor parallelism
    sections: Sequence[int] = ()  # the projections' row counts, if the checkpoint has them in one module already


@dataclass(frozen=True)
class MegatronSpec:
    """How Megatron builds one model, where that differs from a plain pre-norm decoder with RMSNorm and SwiGLU."""

    modules: Mapping[str, Stored]  # by Megatron's name; it may list some that this model lacks
    settings: Mapping[str, Any]  # fields of Megatron's `TransformerConfig`
    layers: Sequence[Layer] = ()  # empty if each is attention and a dense feed-forward network
    activation: str | None = None  # None for the config's `hidden_act`


@dataclass(frozen=True)
class Family:
    model_type: str  # as in config.json; of a multimodal model, its text half's
    # Why each sequence must go through the model alone. With None, a group's replies share their prompt, which is
    # exact if tokens meet only in causal attention or `mamba` layers, and the head is one matrix.
    plain_reason: str | None = None
    megatron: Callable[[HfConfig], MegatronSpec] | None = None
    mamba: Callable[[HfConfig], Mamba] | None = None  # describes its Mamba-2 layers, which we compute ourselves
    own_cache: bool = False  # Sampling keeps other things than each head's keys and values.
    adjust: Callable[[Any], None] | None = None  # changes transformers' model where it differs from vLLM's
    no_lora: Sequence[str] = ()  # the last part of the name of each linear layer that cannot take an adapter
    # vLLM gives most mixtures its V1 runner, which samples seeded requests one by one. Say if V2 is tested for this.
    vllm_v2: bool = False
    # Keys of config.json that vLLM reads and transformers does not, with the values that match transformers' code.
    vllm_overrides: Mapping[str, Any] = field(default_factory=dict)
