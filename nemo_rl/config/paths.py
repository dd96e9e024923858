"""A path means what it would in a shell, and an input that is not in the working directory may be beside the recipe."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_LOG_DIR = "logger.log_dir"
_RESUME_FROM = "checkpointing.resume_from"
_CHECKPOINT_DIR = "checkpointing.checkpoint_dir"
_TEMPLATES = ("policy.tokenizer.chat_template", "judge.tokenizer.chat_template")
_FUNCTIONS = ("env.reward", "env.agent")
_MODELS = ("policy.model_name", "policy.tokenizer.name", "judge.model_name", "judge.tokenizer.name")
_IN_A_DATASET = ("data_path", "prompt_file", "system_prompt_file", "reward", "agent")
# Gym may run on another machine, so these are expanded where it does.
_GYM = tuple(f"env.nemo_gym.{name}" for name in ("config_paths", "root", "version", "venv"))


def takes_path(key: str) -> bool:
    """Whether a dotted key's value is a path or a list of them, or may be."""
    if key.startswith("data."):
        return key.rpartition(".")[2] in _IN_A_DATASET
    return key in (_LOG_DIR, _CHECKPOINT_DIR, _RESUME_FROM, *_TEMPLATES, *_FUNCTIONS, *_MODELS, *_GYM)


def expand(path: str) -> str:
    """Expand `~` and `$NAME`, which no shell does in a recipe or after `key=`. A path that exists as it is stays."""
    if os.path.exists(path):
        return path
    return os.path.expanduser(os.path.expandvars(path.removeprefix("file://")))


def resolve_paths(value: Any, recipe_folder: Path, key: str = "") -> Any:
    """Give the values of a config, with each path as the user means it."""
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {name: resolve_paths(each, recipe_folder, f"{prefix}{name}") for name, each in value.items()}
    if isinstance(value, list):
        return [resolve_paths(each, recipe_folder, key) for each in value]
    if not isinstance(value, str) or not takes_path(key) or key in _GYM:
        return value
    if key in (_LOG_DIR, _CHECKPOINT_DIR):
        return _output(key, value)
    if key == _RESUME_FROM and value:  # Workers read it, and may have another working directory.
        return os.path.abspath(_input(value, recipe_folder))
    if key in _TEMPLATES and ("{{" in value or "{%" in value):
        return value
    if key.endswith((".reward", ".agent")):
        file, colon, function = value.rpartition(":")
        return _input(file, recipe_folder) + colon + function if file.endswith(".py") else value
    return _input(value, recipe_folder)


def _input(written: str, recipe_folder: Path) -> str:
    path = expand(written)
    beside_recipe = recipe_folder / path
    if path and not _names_something(path, Path.cwd()) and _names_something(path, recipe_folder):
        log.info("%s is taken from beside the recipe: %s.", written, beside_recipe)
        return str(beside_recipe)
    return path


def _names_something(pattern: str, folder: Path) -> bool:
    return os.path.exists(folder / pattern) or any(glob.iglob(pattern, root_dir=folder, recursive=True))


def _output(key: str, written: str) -> str:
    path = expand(written)
    folder = Path(path).absolute()
    # Version 0.1.0 made folders named `~`. A run that it left there must go on, and not start again in another.
    if path.startswith("~") or re.search(r"\$\w", path):
        log.warning("%s: %s is not expanded, since that folder exists or a name in it is unknown.", key, folder)
    elif re.match(r"\w+://", path):
        log.warning("%s: only local folders are written to, so this is %s.", key, folder)
    elif key == _CHECKPOINT_DIR and re.fullmatch(r"step_\d+", folder.name):
        log.warning("%s: a new run starts inside %s. To resume, name the folder above it.", key, folder)
    return path
