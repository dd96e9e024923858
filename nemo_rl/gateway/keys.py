"""Bearer tokens that are valid for a while."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager


class Keys[T]:
    """Says what each key stands for. It goes by their digests, so that the time of a look-up tells nothing."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, T] = {}

    @contextmanager
    def held(self, key: str, value: T) -> Iterator[None]:
        self._by_digest[_digest(key)] = value
        try:
            yield
        finally:
            del self._by_digest[_digest(key)]

    def get(self, key: str) -> T | None:
        return self._by_digest.get(_digest(key))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
