"""Finds data that is named as Gym's configs name it: relative to `env.nemo_gym.root`, or to Gym's own folder."""

import asyncio
import glob
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from nemo_rl.config.paths import expand
from nemo_rl.config.schema import Config, DataConfig
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.environments.gym.installation import GymInstallation
from nemo_rl.environments.gym.served_model import NO_MODEL
from nemo_rl.errors import InputError
from nemo_rl.processes.children import Children

# Only a path into one of these is looked for in Gym, so that a misspelt path of the user's own installs nothing.
_GYM_FOLDERS = ("resources_servers", "responses_api_agents", "environments", "benchmarks")


def locate_data(config: Config, redact: Redactor) -> DataConfig:
    """Returns `config.data`, with full paths for the files that are Gym's. It blocks if Gym must be installed first."""
    if not config.uses_gym:
        return config.data
    root = Path(expand(config.env.nemo_gym.root))

    @cache
    def gym_folder() -> Path:
        with ThreadPoolExecutor(1) as pool:  # This thread may have an event loop already.
            return pool.submit(asyncio.run, _find_gym_folder(config, redact)).result()

    def locate(key: str, path: str) -> str:
        if not path or path.startswith(("hf://", "/", "~")) or _holds(Path.cwd(), path):
            return path
        if _holds(root, path):
            return str(root / path)
        if Path(path).parts[0] not in _GYM_FOLDERS:
            return path
        if _holds(gym_folder(), path):
            return str(gym_folder() / path)
        raise InputError(
            f"{key}: {path} is not in the working directory, in env.nemo_gym.root or in {gym_folder()}. "
            "Gym comes with example rows only; its training sets are downloaded apart"
        )

    def with_full_paths[D: DatasetConfig](key: str, dataset: D) -> D:
        written = dataset.data_path
        if written is None:
            return dataset
        if isinstance(written, str):
            return dataset.model_copy(update={"data_path": locate(key, written)})
        entries = [locate(key, entry) if isinstance(entry, str) else with_full_paths(key, entry) for entry in written]
        return dataset.model_copy(update={"data_path": entries})

    train = with_full_paths("data.train.data_path", config.data.train)
    validation = with_full_paths("data.validation.data_path", config.data.validation)
    return config.data.model_copy(update={"train": train, "validation": validation})


def _holds(folder: Path, pattern: str) -> bool:
    return (folder / pattern).exists() or any(glob.iglob(pattern, root_dir=folder, recursive=True))


async def _find_gym_folder(config: Config, redact: Redactor) -> Path:
    with tempfile.TemporaryDirectory() as log_dir:  # The run has not claimed its own folder yet.
        children = Children(log_dir, config.cluster.pass_env, redact)
        return await GymInstallation(config.env.nemo_gym, NO_MODEL, children).folder()
