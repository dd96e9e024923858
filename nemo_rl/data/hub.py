"""Files on the Hugging Face Hub. What the cache holds whole is used without asking, so no run waits for a network."""

from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import InputError

_BESIDE_WEIGHTS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")


@dataclass(frozen=True)
class HubFiles:
    """The files of one repository that match some patterns."""

    key: str  # the config's, for errors
    label: str  # as the config names them
    repo: str
    patterns: tuple[str, ...]
    kind: str = "model"
    revision: str = "main"

    def folder(self) -> Path:
        """Give the local folder with these files, from the cache if it has them all."""
        return self.cached() or self.download()

    def cached(self) -> Path | None:
        """Give the folder in the cache, or None if any of the files is missing there."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            # Without the repository's listing, the client takes any part of a snapshot for the whole.
            get_cached_repo_tree(self.repo, repo_type=self.kind, revision=self.revision)
            return self._snapshot(local_files_only=True)
        except (CachedRepoTreeNotFoundError, OSError, ValueError):
            return None

    def download(self) -> Path:
        """Download the files, following a branch that has moved. If the Hub is out of reach, the cache still serves."""
        try:
            return self._snapshot()
        except Exception as error:  # The errors of its HTTP client share no base class with its own.
            what = f"{self.label}, which is no folder" if self.kind == "model" else self.label
            raise InputError(f"{self.key}: cannot download {what}: {error}") from None

    def _snapshot(self, local_files_only: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            self.repo,
            repo_type=self.kind,
            revision=self.revision,
            allow_patterns=list(self.patterns),
            ignore_patterns=["*/*"] if self.kind == "model" else None,  # A model's subfolders hold other formats.
            local_files_only=local_files_only,
        )
        return Path(folder)


def hub_model(name: str, weights: bool = True) -> HubFiles | None:
    """Say which files of the Hub a model needs, or None if `name` is a local folder."""
    patterns = (*_BESIDE_WEIGHTS, "*.safetensors") if weights else _BESIDE_WEIGHTS
    return _unless_folder(HubFiles("policy.model_name", name, name, patterns))


def hub_tokenizer(name: str) -> HubFiles | None:
    """Say which files of the Hub a tokenizer needs, or None if `name` is a local folder."""
    return _unless_folder(HubFiles("policy.tokenizer.name", name, name, _BESIDE_WEIGHTS))


def _unless_folder(files: HubFiles) -> HubFiles | None:
    return None if Path(files.repo).expanduser().is_dir() else files
