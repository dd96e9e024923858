"""A `data_path` becomes local files: it names a file, a pattern, a folder, or any of those on the Hugging Face Hub."""

import glob
import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

from nemo_rl.data.hub import HubFiles
from nemo_rl.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_HUB_FORM = "hf://datasets/OWNER/NAME[@REVISION]/PATH"
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


def find_files(key: str, source: str) -> list[Path]:
    try:
        hub = hub_dataset(key, source)
        root, pattern = (hub.folder(), _parts(key, source)[2]) if hub else (Path.cwd(), source)
        path = root / Path(pattern).expanduser()
        if path.is_dir():
            files = _in_folder(path)
        elif path.exists():
            files = [path]
        else:
            names = glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True)
            files = [root / name for name in sorted(names)]
        if not files:
            raise ValueError(f"{path} is not a file, and matches none. A dataset on the Hub is named {_HUB_FORM}")
        for file in files:
            if not file.is_file() or file.suffix.lower() not in SUFFIXES:
                raise ValueError(f"{file} is not a data file; unpack or export it as one of {', '.join(SUFFIXES)}")
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{key}: {error}") from None
    return files


def _in_folder(folder: Path) -> list[Path]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    listing = ", ".join(path.name for path in entries[:20]) or "nothing"
    if (folder / "dataset_dict.json").exists():
        raise ValueError(f"{folder} holds a folder for each split; name one. It has: {listing}")
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        # `save_to_disk` lists its shards; other Arrow files beside them are caches.
        try:
            return [
                folder / shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]
            ]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{folder / 'state.json'} does not list the data files; save the dataset again") from None
    files = [path for path in entries if path.suffix.lower() in SUFFIXES]
    splits = {split for path in files for split in _SPLIT.findall(path.stem.lower())[-1:]}
    if len({path.suffix.lower() for path in files}) != 1 or len(splits) > 1:
        raise ValueError(
            f"{folder} must hold data files of one format and one split; name the files, or a pattern such as "
            f"train*.parquet. It has: {listing}"
        )
    return files


def hub_dataset(key: str, source: str) -> HubFiles | None:
    """None for a local source."""
    if not source.startswith("hf://"):
        return None
    name, revision, pattern = _parts(key, source)
    wanted = (pattern.replace("**/", "*"), f"{pattern}/*")  # the Hub's client has no `**`; its `*` crosses folders
    return HubFiles(key, source, name, wanted, "dataset", revision)


def _parts(key: str, source: str) -> tuple[str, str, str]:
    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/+(.+?)/*", source)
    if not match:
        raise InputError(f"{key}: {source} must be {_HUB_FORM}, where PATH is such as data/train-*.parquet")
    return match[1], unquote(match[2] or "main"), match[3]
