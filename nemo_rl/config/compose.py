"""One of our recipes and its overrides become a validated `Config`. Hydra composes them."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config.ineffective import warn_of_ineffective_keys
from nemo_rl.config.overrides import parse_override
from nemo_rl.config.paths import expand, resolve_paths
from nemo_rl.config.schema import Config
from nemo_rl.config.tree import Tree, is_within, read_yaml
from nemo_rl.config.validate import validate
from nemo_rl.errors import InputError
from nemo_rl.shipped import ROOT, recipe_names

log = logging.getLogger(__name__)

CONFIGS = ROOT / "configs"
# The keys of `env` that belong to only one kind of environment.
_ENVIRONMENT_KEYS = {"python": ("reward", "agent", "reward_timeout_s", "max_processes"), "nemo_gym": ("nemo_gym",)}
_DATASET_KEYS = {"reward": "python", "agent": "python", "agent_ref": "nemo_gym"}

OmegaConf.register_new_resolver("shipped", lambda path: str(ROOT / path), replace=True)


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """Load one of our recipes, by its file or its name. `nemo_rl.compat.load.load_recipe` takes NeMo-RL's too."""
    path = find_recipe(recipe)
    with composing(recipe):
        parsed = [parse_override(line) for line in overrides]
        values = _compose(path, parsed)
    config = validate(resolve_paths(values, path.parent))
    overridden = [override.key_or_group for override in parsed]
    warn_of_ineffective_keys(config, overridden, check_recipe=not path.is_relative_to(CONFIGS))
    return config


def find_recipe(recipe: str) -> Path:
    """Find the file that `--config` names. A file of the user's wins over a shipped recipe."""
    name = recipe.removesuffix(".yaml") + ".yaml"
    for path in (Path(expand(recipe)), CONFIGS / name, CONFIGS / "recipes" / name):
        if path.is_file():
            return path.absolute()
    raise InputError(f"--config {recipe}: no such file or recipe. The recipes are {', '.join(recipe_names())}")


@contextmanager
def composing(recipe: str) -> Iterator[None]:
    """Report what Hydra, OmegaConf or PyYAML raises inside this block as a fault of `recipe`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, OSError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise InputError(f"cannot compose {recipe}: {error}{cause}") from None


def _compose(path: Path, overrides: Sequence[Override]) -> Tree:
    body = read_yaml(path)
    if "hydra" in body:
        log.warning("hydra: Hydra's own settings have no effect here; outputs go to logger.log_dir.")
    header = {
        "defaults": ["_schema", *_defaults_list(body.pop("defaults", None))],
        "hydra": {"searchpath": [f"file://{path.parent}", f"file://{CONFIGS / 'recipes'}"]},
    }
    store = ConfigStore.instance()
    store.store("_schema", Config().model_dump(mode="json"))
    store.store("_recipe", OmegaConf.merge(body, header))
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = compose("_recipe", [_forced(override, path) for override in overrides])
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)

    overridden = [override.key_or_group for override in overrides]
    if "env" in overridden:
        _drop_other_environment(values["env"], set(_kinds_in_datasets(values.get("data"))), overridden)
    return values


def _defaults_list(written: Any) -> list[Any]:
    """Complete a recipe's `defaults`: without any it starts from `grpo`, and its own keys beat its parents'."""
    if not written:
        return ["grpo", "_self_"]
    entries = written if isinstance(written, list) else [written]
    if "_self_" in entries:
        return entries
    # Hydra wants `override` entries last.
    last = [entry for entry in entries if isinstance(entry, dict) and any(key.startswith("override ") for key in entry)]
    first = [entry for entry in entries if entry not in last]
    return [*first, "_self_", *last]


def _forced(override: Override, recipe: Path) -> str:
    """Write `key=value` as `++key=value`. Hydra then takes any key, and the schema alone says which are unknown."""
    if override.type is OverrideType.CHANGE and not _is_group(override.key_or_group, recipe):
        return f"++{override.input_line}"
    return str(override.input_line)


def _is_group(key: str, recipe: Path) -> bool:
    """Whether `key` names a config group: a folder of YAML files, shipped or beside the recipe."""
    folders = (CONFIGS / key, recipe.parent / key)
    return any(folder.is_dir() and any(folder.glob("*.yaml")) for folder in folders)


def _kinds_in_datasets(data: Any) -> Iterator[str]:
    """Yield the kind of environment of each dataset that has its own. The values have not been validated yet."""
    if isinstance(data, dict):
        yield from (kind for key, kind in _DATASET_KEYS.items() if data.get(key))
        data = list(data.values())
    if isinstance(data, list):
        for each in data:
            yield from _kinds_in_datasets(each)


def _drop_other_environment(env: Tree, in_datasets: Collection[str], overridden: Sequence[str]) -> None:
    """Remove the settings of the recipe's environment, which `env=...` on the command line has replaced."""
    for name, keys in _ENVIRONMENT_KEYS.items():
        if name == env["name"]:
            continue
        for key in keys:
            is_still_used = name in in_datasets and key not in _DATASET_KEYS
            if not is_still_used and not any(is_within(other, f"env.{key}") for other in overridden):
                env.pop(key, None)
