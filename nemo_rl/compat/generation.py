"""Their engines, and the GPUs that those get. vLLM takes the place of any engine that we lack."""

from typing import NamedTuple

from nemo_rl.compat.tables import GENERATION, MEGATRON, TEMPLATE, THINK_PARSERS, TOOL_PARSERS, VLLM
from nemo_rl.compat.translation import Translation

_SERVING = f"{VLLM}.http_server_serving_chat_kwargs"
_COLOCATED = f"{GENERATION}.colocated"
_KWARGS = f"{GENERATION}.vllm_kwargs"


class _EngineKeys(NamedTuple):
    """Where one of their engines has the two settings that vLLM takes over from it."""

    context: str
    tensor_parallel_size: str


_VLLM_KEYS = _EngineKeys(f"{VLLM}.max_model_len", f"{VLLM}.tensor_parallel_size")
_OTHER_ENGINES = {
    "sglang": _EngineKeys(f"{GENERATION}.sglang_cfg.context_length", f"{GENERATION}.sglang_cfg.tp_size"),
    "trtllm": _EngineKeys(f"{GENERATION}.trtllm_cfg.max_model_len", f"{GENERATION}.trtllm_cfg.tensor_parallel_size"),
    "megatron": _EngineKeys(
        f"{GENERATION}.mcore_generation_config.max_model_len", f"{MEGATRON}.tensor_model_parallel_size"
    ),
    "dynamo": _VLLM_KEYS,
}


def translate_generation(recipe: Translation, uses_gym: bool) -> None:
    """Translate the engine, its sampling and its context."""
    key = f"{GENERATION}.backend"
    theirs = recipe.take(key, "vllm")
    recipe.command_line.pop(key, None)  # `theirs` has the override, and the schema would refuse another engine.
    recipe.ours[key] = "torch" if theirs == "torch" else "vllm"
    if theirs in _OTHER_ENGINES:
        recipe.warn(key, f"vLLM takes the place of {theirs}, with the settings of {VLLM}")
    elif theirs not in ("vllm", "torch"):
        recipe.refuse(key, f"{theirs} is not supported; set {key}=vllm")
    engine_keys = _OTHER_ENGINES.get(theirs, _VLLM_KEYS)

    _validation_sampling(recipe)
    _context(recipe, engine_limit=recipe.get(engine_keys.context))
    if uses_gym:  # They too clear the stops for Gym.
        recipe.take(f"{GENERATION}.stop_token_ids")
        recipe.take(f"{GENERATION}.stop_strings")
        _serving(recipe)
    else:
        recipe.take(_SERVING)
    if theirs == "torch":
        recipe.drop(VLLM)
        recipe.take(_KWARGS)
        return
    _engine_layout(recipe, engine_size=recipe.get(engine_keys.tensor_parallel_size) or 1)
    _engine_precision(recipe)
    if recipe.get(f"{_KWARGS}.hf_overrides") == recipe.get("policy.hf_config_overrides"):  # Our engines get those.
        recipe.take(f"{_KWARGS}.hf_overrides")
    recipe.take_environment_variables(VLLM)


def _engine_layout(recipe: Translation, engine_size: int) -> None:
    """Translate how a replica is split. `engine_size` is the tensor-parallel size of the engine that they named."""
    size_key = f"{VLLM}.tensor_parallel_size"
    size = recipe.take(size_key) or 1
    if size_key not in recipe.command_line:
        size = max(size, engine_size)
    recipe.ours[size_key] = size

    recipe.move(f"{_KWARGS}.enable_expert_parallel", f"{VLLM}.enable_expert_parallel")
    key = f"{VLLM}.expert_parallel_size"
    expert_size = recipe.take(key) or 1
    if expert_size > 1:
        recipe.ours[key] = size
    if expert_size not in (1, size) and key not in recipe.command_line:
        recipe.warn(key, f"is {size} here, not {expert_size}: experts are split within a replica, over {size_key} GPUs")


def _validation_sampling(recipe: Translation) -> None:
    """Keep what differs from training. Their null `val_top_k` means no limit, where ours follows `top_k`."""
    for name, default in {"temperature": 1.0, "top_p": 1.0, "top_k": None}.items():
        key = f"{GENERATION}.val_{name}"
        in_training = recipe.get(f"{GENERATION}.{name}", default)
        in_validation = recipe.take(key, in_training)
        if in_validation != in_training:
            recipe.ours[key] = 0 if name == "top_k" and in_validation is None else in_validation


def _engine_precision(recipe: Translation) -> None:
    key = f"{VLLM}.precision"
    precision = recipe.take(key)
    if precision == "fp8":
        recipe.warn(key, "policy.precision takes the place of FP8, and needs more memory")
    elif precision not in (None, "bfloat16", "float32"):
        recipe.refuse(key, f"{precision} is not supported; set {key}=bfloat16")
    elif precision not in (None, recipe.get("policy.precision", "bfloat16")):
        recipe.warn(key, "is not applied: engines run in policy.precision")


def _context(recipe: Translation, engine_limit: int | None) -> None:
    """Translate the context length. Their engine has a limit of its own, and their prompts have another."""
    key = "policy.max_total_sequence_length"
    context = recipe.take(key, recipe.ours[key])
    recipe.take(_VLLM_KEYS.context)
    if engine_limit and key not in recipe.command_line:
        context = min(context, engine_limit)
    recipe.ours[key] = context
    prompt_limit = recipe.take("data.max_input_seq_length")
    if prompt_limit and prompt_limit < context:
        recipe.warn("data.max_input_seq_length", "a longer prompt is not masked here: it trains if it fits the context")


def _serving(recipe: Translation) -> None:
    """Translate the settings of their vLLM server. Here they belong to the gateway, whatever the engine."""
    parser = recipe.take(f"{_SERVING}.tool_parser")
    ours = f"{GENERATION}.tool_parser"
    if parser in TOOL_PARSERS:
        recipe.ours[ours] = TOOL_PARSERS[parser]
    elif parser and recipe.get(ours, "absent") == "absent":
        choices = ", ".join(sorted({*TOOL_PARSERS.values()}))
        recipe.refuse(f"{_SERVING}.tool_parser", f"{parser} is not supported; set {ours} to one of {choices}")
    reasoning_key = f"{_SERVING}.reasoning_parser"
    reasoning_parser = recipe.take(reasoning_key)
    if reasoning_parser not in THINK_PARSERS:
        recipe.refuse(reasoning_key, f"{reasoning_parser} is not supported; deepseek_r1 reads <think> tags")
    if template := recipe.take(f"{_SERVING}.chat_template"):
        recipe.ours[TEMPLATE] = recipe.locate_template(template)
    if variables := recipe.take(f"{_SERVING}.default_chat_template_kwargs"):
        recipe.ours[f"{TEMPLATE}_kwargs"] = (recipe.take(f"{TEMPLATE}_kwargs") or {}) | variables


def translate_placement(recipe: Translation) -> None:
    """Adjust how GPUs are shared. This works on our keys, so the command line's must already be among them."""
    ours = recipe.ours
    engine_gpus = f"{_COLOCATED}.resources.gpus_per_node"
    engine_nodes = f"{_COLOCATED}.resources.num_nodes"
    colocated = ours.get(f"{_COLOCATED}.enabled", True)
    if ours.get("cluster.gpus_per_node") == 0:
        _forget(recipe, "cluster.num_nodes", engine_gpus, engine_nodes)

    if colocated:
        _forget(recipe, engine_gpus, engine_nodes)
        # Their `gpu_memory_utilization` counts on the engines and the trainer taking turns.
        if ours.get(f"{VLLM}.gpu_memory_utilization") and not ours.get("grpo.async_grpo.enabled"):
            ours.setdefault(f"{_COLOCATED}.offload", True)
    elif ours.get("cluster.num_nodes", 1) == 1:
        if ours.get(engine_nodes) == 1:
            del ours[engine_nodes]
    elif ours.pop(engine_gpus, None) not in (None, ours.get("cluster.gpus_per_node")):
        recipe.refuse(engine_gpus, "with several nodes, whole ones generate; make it equal cluster.gpus_per_node")


def _forget(recipe: Translation, *keys: str) -> None:
    """Remove keys of ours that came from the recipe. Those from the command line stay."""
    for key in keys:
        if key not in recipe.command_line:
            recipe.ours.pop(key, None)
