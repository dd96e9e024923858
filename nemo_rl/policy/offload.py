"""Frees a trainer's GPU memory while the engines have their turn."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.policy.pinned import host_tensor


@dataclass(frozen=True)
class _Emptied:
    storage: torch.UntypedStorage
    size: int  # in bytes
    copy: Tensor | None  # in pinned host memory; None if the contents do not matter


class Offloader:
    """Empties storages in place, so that every view of them is valid again after `restore`."""

    def __init__(self) -> None:
        self._emptied: list[_Emptied] = []
        self._copies: dict[torch.UntypedStorage, Tensor] = {}  # kept for the next turn, since pinning is slow

    def move_to_host(self, tensors: Iterable[Tensor]) -> None:
        for storage in _gpu_storages(tensors):
            if storage not in self._copies:
                self._copies[storage] = host_tensor([storage.nbytes()], torch.uint8, pin=True)
            copy = self._copies[storage]
            copy.untyped_storage().copy_(storage)
            self._empty(storage, copy)

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Free tensors that may come back as zeros."""
        for storage in _gpu_storages(tensors):
            self._empty(storage, None)

    def restore(self) -> None:
        for each in self._emptied:
            each.storage.resize_(each.size)
            if each.copy is None:
                torch.empty(0, dtype=torch.uint8, device=each.storage.device).set_(each.storage).zero_()
            else:
                each.storage.copy_(each.copy.untyped_storage())
        self._emptied.clear()

    def _empty(self, storage: torch.UntypedStorage, copy: Tensor | None) -> None:
        self._emptied.append(_Emptied(storage, storage.nbytes(), copy))
        storage.resize_(0)


def _gpu_storages(tensors: Iterable[Tensor]) -> Iterable[torch.UntypedStorage]:
    """Lazy, so that a storage that several tensors share is seen as empty the second time."""
    for tensor in tensors:
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        if tensor.is_cuda and storage.nbytes():
            yield storage
