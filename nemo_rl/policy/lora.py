"""What the back ends' adapters have in common: the layers that get one, how it starts, and peft's files."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.config.schema.policy import LoraConfig
from nemo_rl.errors import InputError

log = logging.getLogger(__name__)


class AdapterReference:
    """The reference model of a policy with adapters: the policy itself, with a few tensors as they were at the start.

    Those are the expert biases. The adapters are off, unless the run started from an earlier stage's.
    """

    def __init__(self, tensors: Iterable[Tensor], adapters_off: Callable[[], AbstractContextManager[None]]) -> None:
        """`tensors` are the model's buffers and parameters."""
        self._tensors = list(tensors)
        self._adapters_off = adapters_off
        self._swapped = _with_copies(each for each in self._tensors if not isinstance(each, nn.Parameter))

    def take_current_values(self) -> None:
        """Make the policy as it is now the reference, adapters included."""
        self._adapters_off = nullcontext
        self._swapped = _with_copies(t for t in self._tensors if t.requires_grad or not isinstance(t, nn.Parameter))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            with self._adapters_off():
                yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        """Swap values, not storage: FSDP and Megatron keep views of the parameters."""
        for tensor, other in self._swapped:
            own = tensor.clone()
            tensor.copy_(other)
            other.copy_(own)


def _with_copies(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


def is_named(name: str, patterns: Sequence[str]) -> bool:
    """Whether one of the patterns is the end of a layer's name, from a dot on."""
    return any(fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)


def chosen_layers(aliases: Mapping[str, Sequence[str]], defaults: Collection[str], config: LoraConfig) -> list[str]:
    """Return the layers to adapt. `aliases` has each one that can take an adapter, with the names that select it."""

    def selected_by(patterns: Sequence[str]) -> set[str]:
        return {layer for layer, names in aliases.items() if any(is_named(name, patterns) for name in names)}

    endings = sorted({name.rpartition(".")[2] for names in aliases.values() for name in names})
    known = f"the model's layers that can take an adapter are {', '.join(endings) or 'none'}"
    if unknown := [pattern for pattern in config.target_modules if not selected_by([pattern])]:
        raise InputError(f"policy.lora_cfg.target_modules: nothing matches {unknown[0]}; {known}")
    if idle := [pattern for pattern in config.exclude_modules if not selected_by([pattern])]:
        log.warning("policy.lora_cfg.exclude_modules: %s has no effect; %s.", idle[0], known)
    targets = selected_by(config.target_modules) if config.target_modules else set(defaults)
    if chosen := sorted(targets - selected_by(config.exclude_modules)):
        return chosen
    raise InputError(f"policy.lora_cfg.target_modules: no layer is left to adapt; {known}")


def draw_first_factor(shape: Sequence[int], config: LoraConfig, generator: torch.Generator | None = None) -> Tensor:
    inputs = shape[-1]
    if config.lora_A_init == "xavier":
        return torch.empty(shape).normal_(std=math.sqrt(2 / (inputs + config.dim)), generator=generator)
    return torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


def factor_name(layer: str, factor: str) -> str:
    """Return the name in peft's files of a layer's `lora_A` or `lora_B`."""
    return f"base_model.model.{layer}.{factor}.weight"


def peft_config(policy: PolicyConfig, layers: list[str], transposed: bool = False) -> Any:
    import peft  # slow to import

    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=policy.model_name,
        r=policy.lora_cfg.dim,
        lora_alpha=policy.lora_cfg.alpha,  # type: ignore[arg-type]  # It takes a fraction too.
        target_modules=layers,
        fan_in_fan_out=transposed,
    )


def require_same_adapter(saved: Collection[str], own: Collection[str]) -> None:
    """Refuse a checkpoint's tensors if a part of them would be dropped."""
    if extra := sorted(set(saved) - set(own)):
        raise InputError(
            f"policy.lora_cfg.target_modules: the checkpoint has {extra[0]}, and this run has no such adapter. "
            "Resume with the targets and the back end that saved it"
        )
