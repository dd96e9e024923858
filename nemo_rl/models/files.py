"""What the driver reads of a Hugging Face model, and the files that it writes beside a checkpoint's weights."""

import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import transformers
from safetensors import SafetensorError
from transformers import AutoTokenizer, GenerationConfig

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.data.hub import HubFiles, hub_model, hub_tokenizer
from nemo_rl.errors import InputError
from nemo_rl.models.family import HfConfig
from nemo_rl.models.hf_config import read_config, read_overridden_config
from nemo_rl.models.info import describe
from nemo_rl.types import ModelInfo

log = logging.getLogger(__name__)
transformers.logging.disable_progress_bar()

_COPIED = ("*.py", "*processor_config.json")  # the code that comes with a model, and how it reads images


class ModelFiles:
    def __init__(self, policy: PolicyConfig, needs_weights: bool = True) -> None:
        """Fetch the model if it is on the Hub, and read everything but its weights."""
        self._path = _fetch(policy.model_name, partial(hub_model, weights=needs_weights))
        # From a folder, since by its name transformers would ask the Hub about each file.
        tokenizer_path = _fetch(policy.tokenizer.name, hub_tokenizer) if policy.tokenizer.name else self._path
        try:
            self._config = read_config(self._path, policy)
            self._generation = _read_generation_config(self._path, self._config)
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer_path, trust_remote_code=policy.trust_remote_code)
            stops = _ids(self._generation.eos_token_id, self.tokenizer.eos_token_id, policy.generation.stop_token_ids)
            self.info = describe(self._path, tokenizer_path, self._config, stops, policy)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"policy.model_name: cannot load {policy.model_name}: {error}") from None
        if needs_weights and not self.info.fingerprint:
            raise InputError(f"policy.model_name: {self._path} has no safetensors weights")
        if self.info.plain_reason:
            log.warning("Sequences take the plain layout, which is slower: %s.", self.info.plain_reason)
        if self._config.to_dict() != read_overridden_config(self._path, policy).to_dict():
            log.warning(
                "policy.max_total_sequence_length is above the model's original context, so LongRoPE's long factors "
                "are used for short sequences too, in this run and in its checkpoints."
            )

    def save(self, folder: Path, precision: str) -> None:
        """Write all that `from_pretrained` needs beside the weights."""
        for pattern in _COPIED:
            for file in self._path.glob(pattern):
                shutil.copyfile(file, folder / file.name)
        self._config.dtype = precision
        self._config.get_text_config().dtype = precision
        self._config.save_pretrained(folder)
        self._generation.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)


def read_shape(policy: PolicyConfig, key: str = "policy.model_name") -> ModelInfo:
    """Describe a model from its config alone, which is all that a plan needs. `key` names it, for errors."""
    try:
        path = _fetch(policy.model_name, partial(hub_model, weights=False))
        return describe(path, path, read_config(path, policy), set(), policy)
    except InputError as error:
        raise InputError(str(error).replace("policy.model_name", key)) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{key}: cannot load {policy.model_name}: {error}") from None


def _fetch(name: str, on_hub: Callable[[str], HubFiles | None]) -> Path:
    files = on_hub(name)
    return files.folder() if files else Path(name).expanduser().absolute()


def _read_generation_config(path: Path, config: HfConfig) -> GenerationConfig:
    if (path / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(path)
    return GenerationConfig.from_model_config(config)


def _ids(*settings: int | list[int] | None) -> set[int]:
    """Collect token ids from settings that may each hold one, several or none."""
    ids = set()
    for setting in settings:
        ids.update([setting] if isinstance(setting, int) else setting or [])
    return ids
