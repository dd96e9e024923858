"""Keeps secrets out of everything that a run writes."""

import os
import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.config.schema import Config

MASK = "***"
_WORDS = "api_?key|access_?key|private_?key|secret_?key|secret|token|password|passwd|credentials?|authorization|auth"
_SECRET_NAME = re.compile(rf"(^|_)({_WORDS}|api_keys|secrets|cookie)$|(?<!input)(?<!output)(^|_)key$")
_TOKENIZER_NAME = re.compile(r"(^|_)(bos|eos|pad|unk|stop)_token$")
_IN_URL = re.compile(
    rf"(?<=://)[^/\s@\"']+(?=@)|(?P<name>[?&][\w-]{{0,40}}(?:{_WORDS}|key|sig|signature)=)[^&\s\"']+", re.IGNORECASE
)
_SHORTEST = 6  # A shorter value would match harmless text; it is still masked where its key stands.


def is_secret(name: str) -> bool:
    """Whether a config key or an environment variable of this name holds a secret, in any case style."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_NAME.search(name)


class Redactor:
    """Masks the secrets of a config and of the environment wherever they appear in a text."""

    def __init__(self, config: Config) -> None:
        self._config = config.model_dump(mode="json")
        self._values: list[str] = []
        for value in (*_secrets(self._config), *_secrets(dict(os.environ))):
            self.add(value)

    def add(self, secret: str) -> None:
        """Mask this value too from now on."""
        if len(secret) >= _SHORTEST:
            # The longest goes first, since one secret may contain another.
            self._values = sorted({*self._values, secret}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        """Mask the known secrets in `text`, and the credentials of any URL in it."""
        for value in self._values:
            text = text.replace(value, MASK)
        return _IN_URL.sub(lambda match: (match["name"] or "") + MASK, text)

    def config(self) -> dict[str, Any]:
        """Give the config as plain values, with its secrets masked."""
        return self._mask(self._config)

    def _mask(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._mask_entry(key, each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._mask(each) for each in value]
        return self(value) if isinstance(value, str) else value

    def _mask_entry(self, key: Any, value: Any) -> Any:
        if is_secret(str(key)) and isinstance(value, str | list | dict):
            return MASK
        return self._mask(value)


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    """Yield each text that lies, at any depth, under a key with a secret's name."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _secrets(each, secret or is_secret(str(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _secrets(each, secret)
    elif isinstance(value, str) and secret:
        yield value
        yield value.strip().removeprefix("Bearer ")
