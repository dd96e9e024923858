"""Which ways of splitting a model among ranks can work, and the nearest one to a layout that cannot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from nemo_rl.config.schema import MegatronConfig, PolicyConfig
from nemo_rl.config.schema.policy import VllmConfig
from nemo_rl.errors import InputError
from nemo_rl.types import ModelInfo

_VLLM_VOCABULARY_STEP = 64  # vLLM pads the vocabulary to a multiple of this, whatever its tensor-parallel size.

type Changes = dict[str, int | bool]  # other values for some keys


class LayoutError(InputError):
    """A parallel layout does not divide the model, or its GPUs."""


class _MegatronSizes(NamedTuple):
    """Named as the keys of `policy.megatron_cfg`."""

    tensor_model_parallel_size: int
    context_parallel_size: int
    pipeline_model_parallel_size: int
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int


class _VllmSizes(NamedTuple):
    """Named as the keys of `policy.generation.vllm_cfg`."""

    tensor_parallel_size: int
    pipeline_parallel_size: int


@dataclass(frozen=True)
class _Refusal:
    section: str
    faults: Sequence[str]
    remedy: Changes
    other_way: str = ""


def require_layouts(policy: PolicyConfig, model: ModelInfo | None, ranks: int, engine_gpus: Sequence[int]) -> None:
    """Refuse a trainer's or an engine's layout that cannot work, and name the nearest that can.

    `engine_gpus` counts the GPUs that generate on each node. Without a `model`, only the ranks and GPUs are checked.
    """
    found = [_check_trainer(policy.megatron_cfg, model, ranks)]
    if engine_gpus:
        found.append(_check_engine(policy.generation.vllm_cfg, model, engine_gpus))
    _refuse(found)


def require_judge_layout(config: VllmConfig, judge: ModelInfo, gpus: Sequence[int]) -> None:
    """Refuse likewise a judge's layout on the GPUs that generate."""
    _refuse([_check_engine(config, judge, gpus, section="judge.vllm_cfg")])


def working_layouts(policy: PolicyConfig, model: ModelInfo, ranks: int, engine_gpus: Sequence[int]) -> list[Changes]:
    """List the changes to `policy` that give a layout that can work, the nearest first."""
    parallel = policy.megatron_cfg
    vllm = policy.generation.vllm_cfg
    trainer = _MegatronSizes(*(getattr(parallel, key) for key in _MegatronSizes._fields))
    engine = _VllmSizes(vllm.tensor_parallel_size, vllm.pipeline_parallel_size)
    trainers = [trainer]
    if policy.backend == "megatron":
        sensible = (sizes for sizes in _trainer_layouts(ranks) if _is_sensible(sizes, trainer, max(engine_gpus)))
        trainers = [sizes for sizes in sensible if not any(_trainer_faults(sizes, model, ranks))]
    engines = [engine]
    if policy.generation.backend == "vllm":
        stages = range(1, engine.pipeline_parallel_size + 1)
        sizes = [_VllmSizes(tp, pp) for tp in _divisors(min(engine_gpus)) for pp in stages]
        engines = [each for each in sizes if not any(_engine_faults(each, vllm.splits_experts, model, engine_gpus))]

    def distance(pair: tuple[_MegatronSizes, _VllmSizes]) -> tuple[Fraction | int, ...]:
        tp, cp, pp, _, etp = pair[0]  # Of two that are as near, the one that sends less comes first.
        return _factor(trainer, pair[0]) * _factor(engine, pair[1]), etp, cp, tp, pp

    layouts = []
    for trains, generates in sorted(product(trainers, engines), key=distance):
        changes = _changes(trainer, trains, "megatron_cfg.") | _changes(engine, generates, "generation.vllm_cfg.")
        if trains.tensor_model_parallel_size > trainer.tensor_model_parallel_size and not parallel.sequence_parallel:
            changes["megatron_cfg.sequence_parallel"] = True
        if vllm.expert_parallel_size not in (1, generates.tensor_parallel_size):
            changes["generation.vllm_cfg.expert_parallel_size"] = generates.tensor_parallel_size
        layouts.append(changes)
    return layouts


def _is_sensible(sizes: _MegatronSizes, asked: _MegatronSizes, gpus_per_node: int) -> bool:
    """Tensor parallelism sends too much to leave a node, and experts are sliced as the rest is, or as was asked."""
    tp = sizes.tensor_model_parallel_size
    slices = (1, tp, asked.expert_tensor_parallel_size)
    return tp <= max(gpus_per_node, asked.tensor_model_parallel_size) and sizes.expert_tensor_parallel_size in slices


def _refuse(found: Sequence[_Refusal | None]) -> None:
    if refusals := [refusal for refusal in found if refusal]:
        lines = [f"{refusal.section}: {'; '.join(refusal.faults)}." for refusal in refusals]
        overrides = [
            f"{refusal.section}.{key}={str(value).lower()}"
            for refusal in refusals
            for key, value in refusal.remedy.items()
        ]
        lines.append(f"The nearest layout that works: {' '.join(overrides)}")
        lines += [refusal.other_way for refusal in refusals if refusal.other_way]
        raise LayoutError("\n".join(lines))


def data_parallel_size(config: MegatronConfig, ranks: int) -> int:
    replica = config.tensor_model_parallel_size * config.context_parallel_size * config.pipeline_model_parallel_size
    return ranks // replica


def _check_trainer(config: MegatronConfig, model: ModelInfo | None, ranks: int) -> _Refusal | None:
    asked = _MegatronSizes(*(getattr(config, key) for key in _MegatronSizes._fields))
    faults = list(_trainer_faults(asked, model, ranks))
    if not faults:
        return None
    working = (sizes for sizes in _trainer_layouts(ranks) if not any(_trainer_faults(sizes, model, ranks)))
    return _Refusal("policy.megatron_cfg", faults, _changes_to_nearest(asked, working), _other_ranks(asked, model))


def _other_ranks(sizes: _MegatronSizes, model: ModelInfo | None) -> str:
    """Say how many ranks a layout needs, if nothing else is wrong with it."""
    tp, cp, pp, ep, etp = sizes
    fewest = math.lcm(tp * cp, ep * etp) * pp
    if any(_trainer_faults(sizes, model, fewest)):
        return ""
    return f"Or train on a multiple of {fewest} ranks: one for each GPU, or policy.num_workers on a CPU."


def _trainer_layouts(ranks: int) -> Iterator[_MegatronSizes]:
    """Yield every layout whose sizes divide the ranks."""
    for pp in _divisors(ranks):
        pairs = [(one, other) for one in _divisors(ranks // pp) for other in _divisors(ranks // pp // one)]
        yield from (_MegatronSizes(tp, cp, pp, ep, etp) for tp, cp in pairs for ep, etp in pairs)


def _trainer_faults(sizes: _MegatronSizes, model: ModelInfo | None, ranks: int) -> Iterator[str]:
    """Experts are laid over the same ranks as attention, in groups of their own. Only the stages are common to both."""
    tp, cp, pp, ep, etp = sizes
    yield from _must_divide("tensor x context x pipeline size", tp * cp * pp, {"{} ranks": ranks})
    if ep * etp > 1:
        yield from _must_divide("expert x expert tensor x pipeline size", ep * etp * pp, {"{} ranks": ranks})
    if model is None:
        return

    counts = model.divisible
    heads = {"{} attention heads": counts.attention_heads, "{} Mamba heads": counts.mamba_heads}
    key_heads = {"{} key heads": counts.kv_heads}
    groups = {"{} Mamba groups": counts.mamba_groups}
    width = {"feed-forward width, {}": counts.feed_forward_width}
    yield from _must_divide("tensor_model_parallel_size", tp, heads | groups | width)
    yield from _must_divide_or_repeat("tensor_model_parallel_size", tp, key_heads)
    if cp > 1:  # A tensor rank's heads are dealt among its context ranks, which repeat key heads that are too few.
        yield from _must_divide("tensor x context size", tp * cp, heads)
        own = {f"{what} of a tensor-parallel rank": n // tp for what, n in (key_heads | groups).items() if n % tp == 0}
        yield from _must_divide_or_repeat("context_parallel_size", cp, own)
    if ep > 1 and not model.has_experts:
        yield f"expert_model_parallel_size is {ep}, but the model has no experts"
    yield from _must_divide("expert_model_parallel_size", ep, {"{} experts": counts.experts})
    yield from _must_divide("expert_tensor_parallel_size", etp, {"experts' width, {}": counts.expert_width})
    if pp > model.num_layers:
        yield f"pipeline_model_parallel_size is {pp}, but the model has only {model.num_layers} layers"


def _check_engine(
    config: VllmConfig, model: ModelInfo | None, gpus: Sequence[int], section: str = "policy.generation.vllm_cfg"
) -> _Refusal | None:
    asked = _VllmSizes(config.tensor_parallel_size, config.pipeline_parallel_size)
    whole_experts = config.splits_experts
    faults = []
    switches: Changes = {}
    if whole_experts and model and not model.has_experts:
        faults.append("expert parallelism is on, but the model has no experts")
        whole_experts = False
        if config.enable_expert_parallel:
            switches["enable_expert_parallel"] = False
    faults += _engine_faults(asked, whole_experts, model, gpus)
    if not faults:
        return None

    stages = range(1, asked.pipeline_parallel_size + 1)  # No more: some models, and router replay, allow only one.
    layouts = (_VllmSizes(tp, pp) for tp in _divisors(min(gpus)) for pp in stages)
    working = (sizes for sizes in layouts if not any(_engine_faults(sizes, whole_experts, model, gpus)))
    remedy = _changes_to_nearest(asked, working) | switches
    if config.expert_parallel_size > 1:  # It must stay 1 or the tensor-parallel size.
        size = remedy.get("tensor_parallel_size", asked.tensor_parallel_size) if whole_experts else 1
        if size != config.expert_parallel_size:
            remedy["expert_parallel_size"] = size
    return _Refusal(section, faults, remedy)


def _engine_faults(
    sizes: _VllmSizes, whole_experts: bool, model: ModelInfo | None, gpus: Sequence[int]
) -> Iterator[str]:
    tp, pp = sizes
    key = "tensor_parallel_size"
    for count in sorted(set(gpus)):
        name = key if pp == 1 else f"{key} x pipeline_parallel_size"
        yield from _must_divide(name, tp * pp, {"{} GPUs that generate on a node": count})
    if model is None:
        return

    counts = model.divisible
    vocabulary = math.ceil(model.vocab_size / _VLLM_VOCABULARY_STEP) * _VLLM_VOCABULARY_STEP
    split = {
        "{} attention heads": counts.attention_heads,
        "{} Mamba heads": counts.mamba_heads,
        "{} Mamba groups": 0 if counts.mamba_groups == 1 else counts.mamba_groups,  # vLLM repeats a lone group.
        "feed-forward width, {}": counts.feed_forward_width,
        "experts' width, {}": 0 if whole_experts else counts.expert_width,
        "{} rows of the padded vocabulary": vocabulary,
    }
    yield from _must_divide(key, tp, split)
    yield from _must_divide_or_repeat(key, tp, {"{} key heads": counts.kv_heads})
    if whole_experts and 0 < counts.experts < tp:
        yield f"{key} is {tp}, but the model has only {counts.experts} experts"
    if pp > model.num_layers:
        yield f"pipeline_parallel_size is {pp}, but the model has only {model.num_layers} layers"
    elif not _has_experts_in_each_stage(model, pp):
        yield f"pipeline_parallel_size is {pp}, but vLLM needs a layer of experts in each stage"


def _has_experts_in_each_stage(model: ModelInfo, stages: int) -> bool:
    """vLLM's classes for a mixture fail on a stage with none. A dense model needs none."""
    layers = model.layers_with(r"experts\.")
    return not layers or all(layers.intersection(stage) for stage in vllm_stages(model.num_layers, stages))


def vllm_stages(num_layers: int, count: int) -> list[range]:
    """Return each stage's layers, as vLLM 0.26 deals them: spare ones go to the stages just before the last."""
    each, spare = divmod(num_layers, count)
    sizes = [each] * (count - spare - 1) + [each + 1] * spare + [each]
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _must_divide(name: str, size: int, counts: dict[str, int]) -> Iterator[str]:
    """Yield a fault if `size` does not divide every count. Each key is a phrase with a place for its count."""
    if left := [what.format(count) for what, count in counts.items() if count % size]:
        yield f"{name} is {size}, and must divide the {' and the '.join(left)}"


def _must_divide_or_repeat(name: str, size: int, counts: dict[str, int]) -> Iterator[str]:
    if left := [what.format(count) for what, count in counts.items() if count % size and size % count]:
        yield f"{name} is {size}, and must be a divisor or a multiple of the {' and the '.join(left)}"


def _changes_to_nearest[S: (_MegatronSizes, _VllmSizes)](asked: S, layouts: Iterable[S]) -> Changes:
    """Find the layout whose sizes differ by the least factor in all, and return those that differ."""

    def distance(sizes: S) -> tuple[Fraction | int, int, int, S]:
        # Of two that are as near, the one with less context parallelism has fewer weights on a rank.
        return _factor(asked, sizes), len(_changes(asked, sizes)), getattr(sizes, "context_parallel_size", 0), sizes

    return _changes(asked, min(layouts, key=distance))


def _factor(asked: tuple[int, ...], sizes: tuple[int, ...]) -> Fraction | int:
    return math.prod(Fraction(max(pair), min(pair)) for pair in zip(asked, sizes, strict=True))


def _changes[S: (_MegatronSizes, _VllmSizes)](asked: S, sizes: S, prefix: str = "") -> Changes:
    return {prefix + key: new for key, old, new in zip(asked._fields, asked, sizes, strict=True) if old != new}


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
