"""Files on the Hugging Face Hub. What the cache holds whole is used without asking, so no run waits for a network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.errors import InputError

_BESIDE_WEIGHTS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")


@dataclass(frozen=True)
class HubFiles:
    key: str  # the config's, for errors
    label: str  # as the config names them
    repo: str
    patterns: tuple[str, ...]
    kind: str = "model"
    revision: str = "main"

    def folder(self) -> Path:
        return self.cached() or self.download()

    def cached(self) -> Path | None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            # Without the repository's listing, the client takes any part of a snapshot for the whole.
            get_cached_repo_tree(self.repo, repo_type=self.kind, revision=self.revision)
            return self._snapshot(local_files_only=True)
        except (CachedRepoTreeNotFoundError, OSError, ValueError):
            return None

    def download(self) -> Path:
        """Follows a branch that has moved. If the Hub is out of reach, the cache still serves."""
        try:
            return self._snapshot()
        except Exception as error:  # its HTTP client's errors share no base class with its own
            what = f"{self.label}, which is no folder" if self.kind == "model" else self.label
            raise InputError(f"{self.key}: cannot download {what}: {error}") from None

    def _snapshot(self, **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        # A model's subfolders hold exports in other formats.
        options |= {"allow_patterns": [*self.patterns], "ignore_patterns": ["*/*"] if self.kind == "model" else None}
        return Path(snapshot_download(self.repo, repo_type=self.kind, revision=self.revision, **options))


def hub_model(name: str) -> HubFiles | None:
    """None for a local folder."""
    return _unless_folder(HubFiles("policy.model_name", name, name, (*_BESIDE_WEIGHTS, "*.safetensors")))


def hub_tokenizer(name: str) -> HubFiles | None:
    """None for a local folder."""
    return _unless_folder(HubFiles("policy.tokenizer.name", name, name, _BESIDE_WEIGHTS))


def _unless_folder(files: HubFiles) -> HubFiles | None:
    return None if Path(files.repo).expanduser().is_dir() else files
