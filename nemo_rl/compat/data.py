"""Their datasets, which have names, become paths and columns."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl.compat.translation import Translation
from nemo_rl.config.schema.data import DatasetConfig, RowFormatConfig
from nemo_rl.config.tree import MISSING, Tree, unknown_key
from nemo_rl.shipped import ROOT


class NamedDataset(NamedTuple):
    files: str  # on the Hub
    input_key: str
    output_key: str
    split: str = "train"
    held_out: float | None = None  # the default `split_validation_size`; None if their class ignores that key


_DAPO_COLUMNS = ("prompt", "reward_model.ground_truth")
NAMED = {
    "OpenMathInstruct-2": NamedDataset(
        "nvidia/OpenMathInstruct-2/data/{split}-*.parquet", "problem", "expected_answer", "train_1M", held_out=0.05
    ),
    "DeepScaler": NamedDataset("agentica-org/DeepScaleR-Preview-Dataset/deepscaler.json", "problem", "answer"),
    "DAPOMath17K": NamedDataset("BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet", *_DAPO_COLUMNS),
    "DAPOMathAIME2024": NamedDataset("BytedTsinghua-SIA/AIME-2024/data/aime-2024.parquet", *_DAPO_COLUMNS),
    "AIME2024": NamedDataset("HuggingFaceH4/aime_2024/data/train-*.parquet", "problem", "answer"),
    "AIME2025": NamedDataset("opencompass/AIME2025/aime2025-*.jsonl", "question", "answer"),
    "AIME2026": NamedDataset("MathArena/aime_2026/data/train-*.parquet", "problem", "answer"),
    "GSM8K": NamedDataset("openai/gsm8k/main/{split}-*.parquet", "question", "answer"),
}
_PROCESSORS = (
    None,
    "default",
    "math_hf_data_processor",
    "math_data_processor",
    "math_gdpo_data_processor",
    "nemo_gym_data_processor",
)
_ENTRY_KEYS = {*DatasetConfig.model_fields, "dataset_name", "env_name", "processor", "split", "subset"}
_KEPT_AS_THEY_ARE = ("input_key", "output_key", "repeat", "name", "weight", "reward", "agent", "agent_ref")
_THEIR_PROMPT = ("examples", "prompts", "cot.txt")
_OUR_PROMPT = ROOT / "examples/prompts/step_by_step.txt"


def translate_data(recipe: Translation) -> set[str]:
    """Translate the `data` section. Returns the names of the environments that its datasets ask for."""
    default = recipe.take("data.default") or {}
    _check_keys(recipe, "data.default", default)
    recipe.known_keys.add("data.train.dataset_name")  # Older recipes have it directly under `data`.
    train = _entries(recipe, "data.train", default)
    validation = _entries(recipe, "data.validation", default)
    for entry in validation.values():
        if "dataset_name" not in entry:  # It is a file named on the command line.
            _make_like(entry, train.get("data.train", {}))

    train_datasets = [_dataset(recipe, key, entry) for key, entry in train.items()]
    validation_datasets = [_dataset(recipe, key, entry) for key, entry in validation.items()]
    _move_shared_keys_to_default(recipe, train_datasets + validation_datasets)
    for section, datasets in {"data.train": train_datasets, "data.validation": validation_datasets}.items():
        if datasets:
            recipe.ours[section] = datasets[0] if len(datasets) == 1 else {"data_path": datasets}
    return {entry.get("env_name") or "math" for entry in (train | validation).values()}


def _entries(recipe: Translation, section: str, default: Tree) -> dict[str, Tree]:
    """Take a section's datasets, by their dotted keys, each filled in from `default`."""
    listed = recipe.take(section)
    path_key = f"{section}.data_path"
    switched_off = path_key in recipe.command_line and recipe.command_line[path_key] is None
    if not listed or switched_off:
        return {}
    if isinstance(listed, list):
        entries = {f"{section}.{index}": entry for index, entry in enumerate(listed)}
    else:
        entries = {section: listed}
    for key, entry in entries.items():
        _check_keys(recipe, key, entry)
    return {key: default | entry for key, entry in entries.items()}


def _check_keys(recipe: Translation, key: str, entry: Tree) -> None:
    known = [f"{key}.{name}" for name in _ENTRY_KEYS]
    recipe.problems += [unknown_key(f"{key}.{name}", None, known) for name in entry if name not in _ENTRY_KEYS]
    processor = entry.get("processor")
    if processor not in _PROCESSORS:
        way_out = "put finished prompts in a data file, and use math_hf_data_processor"
        recipe.refuse(f"{key}.processor", f"{processor} is not supported; {way_out}")


def _make_like(entry: Tree, training_entry: Tree) -> None:
    """Give an entry the training data's kind and columns, where it has none of its own."""
    for name in ("dataset_name", "input_key", "output_key"):
        if name in training_entry:
            entry.setdefault(name, training_entry[name])


def _move_shared_keys_to_default(recipe: Translation, datasets: list[Tree]) -> None:
    """Write a key on which all datasets agree once, so that the converted recipe is short."""
    for name in RowFormatConfig.model_fields:
        values = [dataset.get(name) for dataset in datasets]
        if values and all(value == values[0] for value in values):
            recipe.ours[f"data.default.{name}"] = values[0]
            for dataset in datasets:
                dataset.pop(name, None)


def _dataset(recipe: Translation, key: str, entry: Tree) -> Tree:
    """Translate one of their datasets into the keys of a `DatasetConfig`."""
    name = entry.get("dataset_name")
    named = NAMED.get("GSM8K" if name == "gsm8k" else str(name))
    dataset = {each: entry[each] for each in _KEPT_AS_THEY_ARE if entry.get(each) is not None}
    if entry.get("data_path"):
        dataset["data_path"] = _data_path(recipe, key, entry)

    if named and "data_path" in dataset:  # The file may be a copy of that dataset, or have our own columns.
        columns = dict.fromkeys([named.input_key, "responses_create_params", "messages", "prompt"])
        dataset.setdefault("input_key", list(columns))
    elif named:
        dataset |= _on_the_hub(named, entry)
    elif name == "ResponseDataset":
        dataset = {"input_key": ["input", "messages"], "output_key": "output"} | dataset
    elif name not in (None, "NemoGymDataset") and f"{key}.data_path" not in recipe.command_line:
        way_out = f"export it, and set {key}.data_path and data.default.input_key. The known ones: {', '.join(NAMED)}"
        recipe.refuse(f"{key}.dataset_name", f"{name} is not supported; {way_out}")
        dataset["data_path"] = name  # Without a path, the schema would refuse it a second time.

    if name != "NemoGymDataset":
        for file_key in ("prompt_file", "system_prompt_file"):
            dataset[file_key] = _prompt_file(recipe, file_key, entry.get(file_key))
    share = _held_out_share(recipe, key, entry, named)
    if share and key.startswith("data.train"):
        dataset |= {"split_validation_size": share, "seed": entry.get("seed", 42)}
    return dataset


def _on_the_hub(named: NamedDataset, entry: Tree) -> Tree:
    files = named.files.format(split=entry.get("split") or named.split)
    output_key = named.output_key
    if named.held_out and entry.get("output_key") is not None:  # Only the class that takes a share reads this key.
        output_key = entry["output_key"]
    return {"data_path": f"hf://datasets/{files}", "input_key": named.input_key, "output_key": output_key}


def _held_out_share(recipe: Translation, key: str, entry: Tree, named: NamedDataset | None) -> float | None:
    share = entry.get("split_validation_size", named.held_out if named else None)
    if f"{key}.split_validation_size" in recipe.command_line:
        return share
    if named and named.held_out is None:  # Most recipes inherit a share that their dataset never reads.
        return None
    if "data.validation.data_path" in recipe.command_line:
        return None
    return share


def _data_path(recipe: Translation, key: str, entry: Tree) -> Any:
    """Find an entry's file. A `ResponseDataset` may name a dataset on the Hub instead, as `OWNER/NAME`."""
    path = entry["data_path"]
    if path == MISSING:
        recipe.refuse(f"{key}.data_path", "the recipe leaves it as ???; set it")
    if not isinstance(path, str):
        return path
    if found := recipe.locate(path):
        return found
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not re.search(r"\.(jsonl?|[ct]sv|parquet|arrow)$", path)
    if is_hub_name and entry.get("dataset_name") == "ResponseDataset":
        return f"hf://datasets/{path}/{entry.get('subset') or 'data'}/{entry.get('split') or 'train'}-*.parquet"
    return path


def _prompt_file(recipe: Translation, key: str, path: str | None) -> str | None:
    if not path:
        return path
    if found := recipe.locate(path):
        return found
    if key == "prompt_file" and Path(path).parts[-3:] == _THEIR_PROMPT:
        recipe.warn(key, f"{path} is neither here nor above the recipe. {_OUR_PROMPT} asks the same in other words")
        return str(_OUR_PROMPT)
    recipe.refuse(key, f"{path} is neither here nor above the recipe; set data.default.{key} to its path, or null")
    return None
