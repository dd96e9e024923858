"""Resolves a Gym config with Gym's own code, and lists its servers. It is a script for Gym's Python.

The config comes in an environment variable, since it may hold keys.
"""

import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

JUDGE_SERVER = "nemo_rl_judge"  # the model server that calls the run's judge
_POLICY_CONFIG = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
_KINDS = ("responses_api_models", "resources_servers", "responses_api_agents", "environment_servers")


def resolve(initial: dict[str, Any], judge: dict[str, str] | None, lacking_judge: list[str]) -> dict[str, Any]:
    """Merges the config's files and picks ports. The policy's model server is added if they have none.

    The servers that want a judge and have none are added to `lacking_judge`, and get `judge` if there is one.
    """
    from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
    from omegaconf import OmegaConf

    class Parser(GlobalConfigDictParser):
        def raise_on_missing_values(self, merged: Any) -> None:  # Gym calls it after merging, and before any check.
            paths = list(find_unmet_judges(merged, initial))
            lacking_judge.extend(path[0] for path in paths)
            if judge and paths:
                give_judge(merged, paths, judge)
            super().raise_on_missing_values(merged)

    parser = Parser()
    _, configs = parser.load_extra_config_paths(list(initial["config_paths"]))
    if not any("policy_model" in config for config in configs):
        initial["config_paths"].insert(0, _POLICY_CONFIG)
    options = GlobalConfigDictParserConfig(
        initial_global_config_dict=OmegaConf.create(initial), skip_load_from_cli=True, skip_load_from_dotenv=True
    )
    resolved: Any = OmegaConf.to_container(parser.parse(options), resolve=True)
    return resolved


def model_references(config: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yields the path of each setting that names a model server: the server's name, its kind, its folder, the key."""
    for name, section in config.items():
        for kind in _KINDS if isinstance(section, dict) else ():
            for folder_name, settings in (section.get(kind) or {}).items():
                for key, value in settings.items():
                    if isinstance(value, dict) and value.get("type") == "responses_api_models":
                        yield name, kind, folder_name, key


def at(config: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def find_unmet_judges(merged: Any, overrides: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yields the settings such as `judge_model_server` that name no model, one that cannot start, or the policy.

    Gym's configs name the policy for want of a judge. Where the user's overrides do, it is meant.
    """
    from omegaconf import OmegaConf

    written: Any = OmegaConf.to_container(merged, resolve=False)
    for path in model_references(written):
        if "judge" not in path[-1]:
            continue
        name = OmegaConf.select(merged, ".".join((*path, "name")), throw_on_resolution_failure=False)
        if name == "policy_model":
            if at(overrides, (*path, "name")) is None:
                yield path
        elif name is None or not can_start(merged, name):
            yield path


def can_start(merged: Any, name: str) -> bool:
    """Tells whether a model server is defined, and has all it needs. Gym has no GPU for a `local_vllm_model`."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        servers: Any = OmegaConf.to_container(merged[name].responses_api_models, resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, AttributeError):
        return False
    keys = [value for settings in servers.values() for key, value in settings.items() if key.endswith("api_key")]
    # Gym's configs fall back on these where the variable with a service's key is not set.
    return "local_vllm_model" not in servers and None not in keys and "MISSING" not in keys


def give_judge(merged: Any, paths: list[tuple[str, ...]], judge: dict[str, str]) -> None:
    """Points the settings at a new model server for `judge`, and takes out the servers that it stands in for."""
    from omegaconf import OmegaConf

    settings = {"entrypoint": "app.py", "return_token_id_information": False, "uses_reasoning_parser": True, **judge}
    before = OmegaConf.to_container(merged, resolve=False)
    merged[JUDGE_SERVER] = {"responses_api_models": {"vllm_model": settings}}
    for name, kind, folder_name, key in paths:
        merged[name][kind][folder_name][key]["name"] = JUDGE_SERVER
    after: Any = OmegaConf.to_container(merged, resolve=False)
    still_named = {"policy_model", *(at(after, (*path, "name")) for path in model_references(after))}
    for name in {at(before, (*path, "name")) for path in paths} - still_named:
        if name in after:
            del merged[name]


def list_servers(config: dict[str, Any]) -> list[dict[str, Any]]:
    sections = {name: section for name, section in config.items() if isinstance(section, dict)}
    return [
        describe_server(name, kind, folder_name, settings)
        for name, section in sections.items()
        for kind in _KINDS
        for folder_name, settings in (section.get(kind) or {}).items()
        if folder_name != "legacy_agent"  # Gym 0.7.0 puts this relay in front of each agent. We call the agent itself.
    ]


def describe_server(name: str, kind: str, folder_name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the driver's `ServerSpec`."""
    from nemo_gym.cli.env import _resolve_server_dir

    folder = _resolve_server_dir(Path(kind, folder_name))
    requirements = without_gym(read_requirements(folder))
    return {
        "name": name,
        "kind": kind,
        "folder": str(folder),
        "entrypoint": settings["entrypoint"],
        "host": settings["host"],
        "port": settings["port"],
        "needs": [] if all(map(is_installed, requirements)) else requirements,
    }


def read_requirements(folder: Path) -> list[str]:
    import tomllib

    if (folder / "requirements.txt").exists():
        lines = [line.split(" #")[0].strip() for line in (folder / "requirements.txt").read_text().splitlines()]
        return [line for line in lines if line and not line.startswith("#")]
    if (folder / "pyproject.toml").exists():
        return tomllib.loads((folder / "pyproject.toml").read_text()).get("project", {}).get("dependencies", [])
    return []


def without_gym(requirements: list[str]) -> list[str]:
    """Replaces the lines that name Gym itself, mostly by a path into its checkout, with the extras that they want."""
    others = []
    extras = set()
    for line in requirements:
        if "../.." in line or re.match(r"(-e )?nemo[-_]gym", line):
            for listed in re.findall(r"\[(.*?)\]", line):
                extras.update(re.findall(r"[\w-]+", listed))
        else:
            others.append(line)
    return others + [f"nemo-gym[{extra}]" for extra in sorted(extras - {"dev"})]


def is_installed(line: str) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        wanted = Requirement(line)
        return not (wanted.url or wanted.extras) and metadata.version(wanted.name) in wanted.specifier
    except (InvalidRequirement, metadata.PackageNotFoundError):
        return False


def main() -> None:
    import nemo_gym  # noqa: F401 (a broken install is not a config error)

    judge = json.loads(os.environ["NEMO_RL_GYM_JUDGE"])
    lacking_judge: list[str] = []
    try:
        config = resolve(json.loads(os.environ["NEMO_RL_GYM_CONFIG"]), judge, lacking_judge)
        answer: dict[str, Any] = {"config": config, "servers": list_servers(config)}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}", "lacks_judge": bool(lacking_judge)}
    print("@nemo-rl", json.dumps(answer))


if __name__ == "__main__":
    main()
