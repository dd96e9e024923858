"""The driver's check that the ranks have filled a checkpoint's files, which it makes before it publishes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import ComponentError


@dataclass(frozen=True)
class Receipt:
    """What one rank has written to one file, and synced."""

    path: Path
    file_bytes: int
    written_bytes: int
    sample_offset: int
    sample: bytes


def require_whole(receipts: Sequence[Receipt]) -> None:
    """Raise an error unless the ranks' bytes add up to each file, and a sample of each rank's can be read back."""
    written: Counter[Path] = Counter()
    for receipt in receipts:
        written[receipt.path] += receipt.written_bytes
    for receipt in receipts:
        path = receipt.path
        if written[path] != receipt.file_bytes:
            raise ComponentError(
                "policy", f"its ranks wrote {written[path]} of the {receipt.file_bytes} bytes of {path}"
            )
        if not path.exists() or _read_sample(receipt) != receipt.sample:
            raise ComponentError(
                "policy",
                f"what a rank wrote is not in {path}. checkpointing.checkpoint_dir must be on a file system that all "
                "nodes share, and on which several can write to one file",
            )


def _read_sample(receipt: Receipt) -> bytes:
    with receipt.path.open("rb", buffering=0) as file:
        file.seek(receipt.sample_offset)
        return file.read(len(receipt.sample))
