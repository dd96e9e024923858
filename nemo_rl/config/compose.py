"""A recipe and its overrides become one validated `Config`. Hydra composes; Pydantic judges."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import OverrideType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_rl.config.rules import conflicts
from nemo_rl.config.schema import Config, Section
from nemo_rl.errors import InputError
from nemo_rl.shipped import ROOT

CONFIGS = ROOT / "configs"
_ENV_KEYS = {"python": ("reward", "reward_timeout_s"), "nemo_gym": ("nemo_gym",)}

OmegaConf.register_new_resolver("shipped", lambda path: str(ROOT / path), replace=True)


def recipe_names() -> list[str]:
    return ["grpo", *sorted(path.stem for path in (CONFIGS / "recipes").glob("*.yaml"))]


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """`recipe` is a file or the name of a shipped one."""
    try:
        values = _compose(_find(recipe), overrides)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise InputError(f"cannot compose {recipe}: {error}{cause}") from None
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None
    if problems := conflicts(config):
        raise InputError("\n".join(problems))
    return config


def _find(recipe: str) -> Path:
    name = recipe.removesuffix(".yaml") + ".yaml"
    for path in (Path(recipe), CONFIGS / name, CONFIGS / "recipes" / name):
        if path.is_file():
            return path.absolute()
    raise InputError(f"--config {recipe}: no such file or recipe. The recipes are {', '.join(recipe_names())}")


def _compose(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read()
    try:
        body = OmegaConf.create(text.decode(yaml.reader.Reader(text).encoding or "utf-8"))
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {error}".replace('in "<unicode string>", ', "at ")) from None
    if not isinstance(body, DictConfig):
        raise InputError(f"{path}: a recipe is a mapping of keys to values")
    defaults = OmegaConf.to_container(body.pop("defaults", None) or OmegaConf.create(["grpo"]))
    assert isinstance(defaults, list)
    if "_self_" not in defaults:  # Hydra wants `override` entries last.
        tail = [
            entry for entry in defaults if isinstance(entry, dict) and any(k.startswith("override ") for k in entry)
        ]
        defaults = [entry for entry in defaults if entry not in tail] + ["_self_", *tail]
    store = ConfigStore.instance()
    store.store("_schema", Config().model_dump(mode="json"))
    search = [f"file://{folder}" for folder in (path.parent, CONFIGS / "recipes")]
    store.store("_recipe", OmegaConf.merge(body, {"defaults": ["_schema", *defaults], "hydra": {"searchpath": search}}))

    parsed = [OverridesParser.create().parse_override(override) for override in overrides]
    keys = [override.key_or_group for override in parsed]
    # Hydra lets every dotted key through, so that the schema alone says what is unknown.
    forced = [
        f"++{line}" if override.type is OverrideType.CHANGE and not _is_group(override.key_or_group, path) else line
        for override, line in zip(parsed, overrides, strict=True)
    ]
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        composed = compose("_recipe", forced)
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if "env" in keys:
        _drop_other_environment(values["env"], keys)
    return values


def _is_group(key: str, recipe: Path) -> bool:
    return any((folder / key).is_dir() and any((folder / key).glob("*.yaml")) for folder in (CONFIGS, recipe.parent))


def _drop_other_environment(env: dict[str, Any], given: Sequence[str]) -> None:
    """`env=...` on the command line replaces the recipe's environment, with its settings."""
    for name, keys in _ENV_KEYS.items():
        for key in keys:
            if name != env["name"] and not any(f"{other}.".startswith(f"env.{key}.") for other in given):
                env.pop(key, None)


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg']}"
    below = error["input"]
    while isinstance(below, dict) and len(below) == 1:
        [(name, below)] = below.items()
        key += f".{name}"
    nearest = difflib.get_close_matches(key, list(_keys(Config())), n=1)
    return f"{key}: unknown key" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _keys(section: Section, prefix: str = "") -> list[str]:
    keys = []
    for name, value in section:
        keys.append(prefix + name)
        if isinstance(value, Section):
            keys += _keys(value, f"{prefix}{name}.")
    return keys
