"""What a checkpoint records of its run, beside the config, so that a resume can tell what has changed."""

import ast
import dis
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from nemo_rl.config.schema import Config, EnvConfig
from nemo_rl.errors import InputError
from nemo_rl.text import read_text
from nemo_rl.types import Json

REWARD = "env.reward"
AGENT = "env.agent"
DATASET_REWARDS = "data.train.reward"  # the rewards and agents that datasets have of their own
PROMPT_FILES = ("prompt_file", "system_prompt_file")
_PLAIN = (bool, int, float, complex, str, bytes, Path, re.Pattern, type(None))


@dataclass(frozen=True)
class RunIdentity:
    id: str  # The run folder has it too.
    fixed: Json  # by config key, what a resume must not change; the data and the model by their fingerprints
    contents: Mapping[str, str]  # by config key, a digest of the file or function that the key names


def fixed_settings(config: Config, data_fingerprint: str) -> Json:
    """Return what must stay as it is, but for the model, whose fingerprint takes longer to get."""
    lora = config.policy.lora_cfg
    adapter_keys = {"enabled", "dim", "alpha", "target_modules"}
    if lora.exclude_modules:  # Format 1 has this key only where it is set.
        adapter_keys.add("exclude_modules")
    return {
        "data.train.data_path": data_fingerprint,
        "data.shuffle": config.data.shuffle,
        "grpo.seed": config.grpo.seed,
        "policy.optimizer.name": config.policy.optimizer.name,
        "policy.lora_cfg": lora.model_dump(include=adapter_keys) if lora.enabled else None,
    }


def file_digests(config: Config) -> dict[str, str]:
    """Digest the user's code, the prompt files and the chat template. One that cannot be read is left out."""
    paths_by_key: dict[str, Sequence[str | None]] = {}
    for section, source in (("data.train", config.data.train), ("data.validation", config.data.validation)):
        datasets = source.datasets(config.data.default)
        for name in PROMPT_FILES:
            paths_by_key[f"{section}.{name}"] = [getattr(dataset, name) for dataset in datasets]
    template = config.policy.tokenizer.chat_template
    if template and "{" not in template:
        paths_by_key["policy.tokenizer.chat_template"] = [template]

    digests = {}
    for key, paths in paths_by_key.items():
        with suppress(InputError):
            texts = [read_text(Path(path).expanduser(), key) if path else None for path in paths]
            digests[key] = _digest(texts if any(texts) else None)
    own = [dataset.environment(config.env) if dataset.scoring else None for dataset in config.data.train_datasets]
    agent_refs = [dataset.agent_ref for dataset in config.data.train_datasets]
    digests[DATASET_REWARDS] = _digest([agent_refs, [env and _code_digests(env) for env in own]])
    return digests | _code_digests(config.env)


def is_pickled(references: str | Sequence[str]) -> bool:
    """Say whether a key's value names the temporary file in which `nemo_rl.train` passes a function on."""
    listed = [references] if isinstance(references, str) else references
    return any(reference.rpartition(":")[0].endswith(".pickle") for reference in listed)


def function_key(env: EnvConfig) -> str:
    """Return the key that names the user's function."""
    return AGENT if env.agent else REWARD


def function_digest(function: Callable[..., Any] | Sequence[Callable[..., Any] | str]) -> str:
    """Digest what a function does, wherever it was typed. Its pickle would differ between two notebook cells."""
    if isinstance(function, Sequence):
        return _digest(
            [_reference_digest(each) if isinstance(each, str) else function_digest(each) for each in function]
        )
    inner = function.func if isinstance(function, partial) else function
    return _digest(_describe(function, getattr(inner, "__module__", None), seen=()))


def _reference_digest(reference: str) -> str:
    return _code_digests(EnvConfig(reward=reference)).get(REWARD, reference)


def _code_digests(env: EnvConfig) -> dict[str, str]:
    """Digest where rewards come from. `env.reward` always has an entry, so that a change of kind shows too."""
    if env.name != "python":
        return {REWARD: _digest(env.name)}
    digests = {REWARD: _digest("agent")} if env.agent else {}
    reference = env.agent or env.reward
    if not is_pickled(reference):
        with suppress(OSError, SyntaxError, ValueError):
            code = _code_of(reference) if isinstance(reference, str) else [_code_of(each) for each in reference]
            digests[function_key(env)] = _digest(code)
    return digests


def _code_of(reference: str) -> object:
    """Return a function's name and its file's code, without comments or layout. An installed module has only a name."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):
        path = Path(location).expanduser()
    else:
        path = Path(*location.split(".")).with_suffix(".py")
        if location.startswith("nemo_rl.") or not path.is_file():
            return reference
    return name, ast.unparse(ast.parse(path.read_bytes()))


def _describe(value: Any, module: str | None, seen: tuple[int, ...]) -> object:
    """Reduce a value to plain data. Functions of `module` are followed; any other object counts by its name."""
    if isinstance(value, _PLAIN):
        return value
    if id(value) in seen:
        return "itself"
    describe = partial(_describe, module=module, seen=(*seen, id(value)))
    match value:
        case list() | tuple():
            return [describe(each) for each in value]
        case set() | frozenset():
            return sorted(repr(describe(each)) for each in value)
        case dict():
            return describe(list(value.items()))
        case partial():
            return describe([value.func, value.args, value.keywords])
        case MethodType():
            return describe([value.__func__, value.__self__])
        case CodeType():
            return describe([value.co_code, value.co_names, value.co_consts])
        case FunctionType() if value.__module__ == module:
            return describe([value.__code__, value.__defaults__, value.__kwdefaults__, _values_used_by(value)])
    if type(value).__module__ == module:
        methods = [each for each in vars(type(value)).values() if isinstance(each, FunctionType)]
        return describe([methods, getattr(value, "__dict__", None)])
    return getattr(value, "__name__", type(value).__name__)


def _values_used_by(function: FunctionType) -> list[Any]:
    """List the values in a function's closure, and the globals that it names."""
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell has no value yet.
            values.append(cell.cell_contents)
    return values + [function.__globals__.get(name) for name in _globals_in(function.__code__)]


def _globals_in(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_in(each)]
    return list(dict.fromkeys(own + inner))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
