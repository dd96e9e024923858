"""Their two trainers. What belongs to a back end that does not run falls away."""

from nemo_rl.compat.lora import translate_lora
from nemo_rl.compat.tables import DTENSOR, MEGATRON, TEMPLATE
from nemo_rl.compat.translation import Translation
from nemo_rl.config.schema import MegatronConfig

_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_BALANCING = f"{MEGATRON}.moe_router_load_balancing_type"
_BALANCING_WEIGHT = f"{MEGATRON}.moe_aux_loss_coeff"
# The keys of `dtensor_cfg` that split the model, with Megatron's names for them.
_DTENSOR_LAYOUT = {
    "tensor_parallel_size": "tensor_model_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "context_parallel_size": "context_parallel_size",
    "expert_parallel_size": "expert_model_parallel_size",
}
# Their keys that save memory, with ours. One that is off leaves the choice to the plan.
_DTENSOR_SAVINGS = {
    f"{DTENSOR}.activation_checkpointing": "policy.activation_checkpointing",
    f"{DTENSOR}.cpu_offload": "policy.optimizer_cpu_offload",
}
_MEGATRON_SAVINGS = {f"{MEGATRON}.optimizer.optimizer_cpu_offload": "policy.optimizer_cpu_offload"}


def translate_trainer(recipe: Translation) -> None:
    """Translate the training back end, with its layout, its LoRA adapter, its micro-batches and the chat template."""
    written_for_megatron = recipe.take(f"{MEGATRON}.enabled")
    written_for_dtensor = recipe.take(f"{DTENSOR}.enabled")
    if written_for_megatron and written_for_dtensor:
        recipe.refuse(f"{DTENSOR}.enabled", f"{MEGATRON}.enabled is true as well; turn one off")
    backend = recipe.take("policy.backend", "megatron" if written_for_megatron else "torch")
    recipe.ours["policy.backend"] = backend
    translate_lora(recipe, f"{MEGATRON}.peft" if written_for_megatron else f"{DTENSOR}.lora_cfg", backend)
    for theirs, ours in (_MEGATRON_SAVINGS if written_for_megatron else _DTENSOR_SAVINGS).items():
        if recipe.take(theirs):
            recipe.ours[ours] = True

    if not written_for_megatron:
        recipe.drop(MEGATRON)
        _dtensor(recipe, backend)
    elif backend == "megatron":
        recipe.drop(DTENSOR)
        _megatron(recipe)
    else:
        recipe.drop(DTENSOR)
        _megatron_on_torch(recipe)

    for name in ("dynamic_batching", "sequence_packing"):
        if recipe.take(f"policy.{name}.enabled"):
            recipe.move(f"policy.{name}.train_mb_tokens", "policy.sequence_packing.train_mb_tokens")
        else:
            recipe.take(f"policy.{name}.train_mb_tokens")
    template = recipe.take(TEMPLATE, "default")
    recipe.ours[TEMPLATE] = _NO_TEMPLATE if template is None else recipe.locate_template(template)


def _megatron(recipe: Translation) -> None:
    if _asks_for_balancing(recipe) and recipe.get(_BALANCING_WEIGHT) is None:
        recipe.refuse(_BALANCING_WEIGHT, f"{_BALANCING} needs this weight; no default is taken from the model")
    for name in MegatronConfig.model_fields:
        recipe.move(f"{MEGATRON}.{name}", f"{MEGATRON}.{name}")
    recipe.take_environment_variables(MEGATRON)


def _megatron_on_torch(recipe: Translation) -> None:
    """Run a recipe for Megatron on torch. Its optimizer and schedule still count, but torch has no say in routing."""
    if _asks_for_balancing(recipe) and recipe.get(_BALANCING_WEIGHT) != 0:
        recipe.refuse(_BALANCING, f"needs policy.backend=megatron. To go without it: {_BALANCING}=none")
    bias_rate = f"{MEGATRON}.moe_router_bias_update_rate"
    if recipe.get(bias_rate):
        recipe.warn(bias_rate, "is not applied: with policy.backend=torch, a router's expert bias stays as it is")
    freeze = f"{MEGATRON}.freeze_moe_router"
    if recipe.get(freeze) and recipe.get(f"{MEGATRON}.expert_model_parallel_size") not in (None, 1):
        recipe.warn(freeze, "is not applied: policy.backend=torch does not freeze routers")
    if recipe.take(f"{MEGATRON}.activation_checkpointing"):
        recipe.ours["policy.activation_checkpointing"] = True

    kept = {name: recipe.get(f"{MEGATRON}.{name}") for name in ("optimizer", "scheduler")}
    recipe.drop(MEGATRON)
    recipe.theirs["policy"]["megatron_cfg"] = kept


def _asks_for_balancing(recipe: Translation) -> bool:
    return recipe.get(_BALANCING) not in (None, "none")


def _dtensor(recipe: Translation, backend: str) -> None:
    """DTensor's layout is never applied: the torch back end only shards, and on Megatron it may need more ranks."""
    for their_name, our_name in _DTENSOR_LAYOUT.items():
        key = f"{DTENSOR}.{their_name}"
        value = recipe.take(key)
        is_on = value is True or value not in (None, False, 1)
        if is_on and their_name != "sequence_parallel":  # That is part of tensor parallelism, which has a warning.
            advice = f"if memory runs out, set {MEGATRON}.{our_name} with policy.backend=megatron"
            recipe.warn(key, f"is not applied. Results are the same; {advice}")
    if backend == "megatron":
        recipe.drop(DTENSOR)
    recipe.take_environment_variables(DTENSOR)
