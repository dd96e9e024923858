"""Their maths environment becomes a reward function, and their Gym block our Gym's overrides."""

from pathlib import PurePath

from nemo_rl.compat.translation import Translation
from nemo_rl.config.schema import NemoGymConfig
from nemo_rl.config.tree import Tree, get, merge

_GYM = "env.nemo_gym"
_VERIFIERS = ("hf_math_verify", "dapo_math_verify")
_IN_PARTS = "math_multi_reward"
_OTHER_ENVIRONMENTS = (
    "dapo",
    _IN_PARTS,
    "code",
    "code_jaccard",
    "reward_model",
    "vlm",
    "sliding_puzzle_game",
)
# Our Gym's servers share the driver's machine, and its virtual environments are our own.
_GYM_NO_EFFECT = (
    "use_absolute_ip",
    "skip_venv_if_present",
    "uv_venv_dir",
    "uv_cache_dir",
    "nemo_gym_log_dir",
    "rollout_max_attempts_to_avoid_lp_nan",
)
_GYM_LACKING = {
    "is_trajectory_collection": "rollouts are only collected while training",
}


def translate_env(recipe: Translation, wanted: set[str]) -> bool:
    """Translate the `env` section, given the environments that the datasets name. Returns whether Gym runs."""
    asks_for_gym = recipe.take("env.should_use_nemo_gym") or "nemo_gym" in wanted
    recipe.ours["env.name"] = recipe.take("env.name", "nemo_gym" if asks_for_gym else "python")
    uses_gym = recipe.ours["env.name"] == "nemo_gym"
    has_reward = uses_gym or recipe.get("env.reward")

    if wanted == {_IN_PARTS} and not has_reward:
        _translate_math_in_parts(recipe)
        has_reward = True
    for name in sorted({*_OTHER_ENVIRONMENTS, *wanted} - {"math", "nemo_gym"}):
        recipe.take(f"env.{name}")
        if name in wanted and not has_reward:
            way_out = "write its reward as a function, for env.reward=FILE.py:FUNCTION"
            supported = f"only math, nemo_gym and, on its own, {_IN_PARTS} are supported"
            recipe.refuse(f"env.{name}", f"of NeMo-RL's environments, {supported}; {way_out}")
    if has_reward:
        recipe.take("env.math")
    else:
        _translate_math(recipe)
    block = recipe.take(_GYM) or {}
    if uses_gym:
        _translate_gym(recipe, block)
    return uses_gym


def _translate_math(recipe: Translation) -> None:
    key = "env.math.math_verify_impl"
    verifier = recipe.take(key) or "hf_math_verify"
    if verifier in _VERIFIERS:
        recipe.ours["env.reward"] = f"nemo_rl.rewards:{verifier}"
    else:
        recipe.refuse(key, f"{verifier} is not supported; use {' or '.join(_VERIFIERS)}")


def _translate_math_in_parts(recipe: Translation) -> None:
    recipe.ours["env.reward"] = "nemo_rl.rewards:tagged_answer"
    parts = "correctness, format and integer, of a reply with <think> and <answer> tags"
    recipe.warn(f"env.{_IN_PARTS}", f"is scored by nemo_rl.rewards:tagged_answer, whose parts are {parts}")


def _translate_gym(recipe: Translation, block: Tree) -> None:
    """Split their Gym block into our own keys and the rest, which is Gym's config."""
    ours = {name: block.pop(name) for name in NemoGymConfig.model_fields if name in block}
    ours = {name: value for name, value in ours.items() if value is not None}
    if block.pop("num_gpu_nodes", None):
        advice = "For a judge that needs GPUs, set judge.model_name"
        recipe.warn(f"{_GYM}.num_gpu_nodes", f"is not applied: Gym's servers share the driver's machine. {advice}")
    for name in _GYM_NO_EFFECT:
        block.pop(name, None)
    for name, nearest in _GYM_LACKING.items():
        if block.pop(name, None):
            recipe.refuse(f"{_GYM}.{name}", f"not supported; {nearest}. To go without it: {_GYM}.{name}=null")
    for name, section in list(block.items()):
        if _is_never_started(section, ours.get("config_paths") or []):
            recipe.warn(f"{_GYM}.{name}", "is left out: none of config_paths belongs to that resources server")
            del block[name]
    recipe.open_sections[_GYM] = block  # Gym takes any key, so a slip of one of ours would pass unseen.

    overrides = merge(block, ours.get("overrides") or {})
    if get(overrides, "policy_model.responses_api_models.vllm_model.uses_reasoning_parser") is False:
        recipe.ours["policy.generation.parse_reasoning"] = False
    if not ours.get("url"):  # A Gym that is already running has its config.
        ours["overrides"] = overrides
    recipe.ours[_GYM] = ours


def _is_never_started(section: Tree, config_paths: list[str]) -> bool:
    """Whether a section only adjusts resources servers that no config defines. Gym would fail to start them."""
    servers = get(section, "resources_servers")
    if not isinstance(servers, dict) or "_inherit_from" in section:
        return False
    paths = [PurePath(path).parts for path in config_paths]
    if not all(parts[0] in ("resources_servers", "responses_api_models") for parts in paths):
        return False  # A config from anywhere else may define any server.
    folders = {part for parts in paths for part in parts}
    return not any(name in folders or get(server, "entrypoint") for name, server in servers.items())
