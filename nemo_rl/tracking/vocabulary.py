"""Token ids as text, token by token, from a `tokenizer.json` alone."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

import orjson

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """Reads byte-level BPE and SentencePiece. An id that it does not know is shown as its number."""

    def __init__(self, path: Path) -> None:
        self._known: dict[int, bytes] = {}
        self._spellings: dict[int, str] = {}
        try:
            spec = orjson.loads(path.read_bytes())
            vocab = spec["model"]["vocab"]  # a mapping to ids, or Unigram's list of (token, score)
            self._byte_level = b'"ByteLevel"' in orjson.dumps(spec["decoder"])
            self._known = {token["id"]: token["content"].encode() for token in spec["added_tokens"]}
            if isinstance(vocab, dict):
                self._spellings = {index: token for token, index in vocab.items()}
            else:
                self._spellings = {index: token for index, (token, _) in enumerate(vocab)}
        except (OSError, ValueError, KeyError, TypeError):
            self._byte_level = False

    def __bool__(self) -> bool:
        return bool(self._spellings)

    def pieces(self, token_ids: Iterable[int]) -> list[str]:
        r"""One string a token. A character that spans tokens goes to the last; a stray byte reads `\xe2`."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        pieces: list[str] = []
        for token_id in token_ids:
            data = self._known.get(token_id) or self._learn(token_id)
            if decoder.getstate()[0] and not b"\x80" <= data[:1] <= b"\xbf":
                pieces[-1] += decoder.decode(b"", final=True)
            pieces.append(decoder.decode(data))
        if pieces:
            pieces[-1] += decoder.decode(b"", final=True)
        return pieces

    def _learn(self, token_id: int) -> bytes:
        spelling = self._spellings.get(token_id)
        if spelling is None:
            data = f"⟨{token_id}⟩".encode()
        elif self._byte_level:
            data = spelling.translate(_TO_LATIN_1).encode("latin-1", "backslashreplace")
        elif match := _FALLBACK_BYTE.fullmatch(spelling):
            data = bytes.fromhex(match[1])
        else:
            data = spelling.replace("▁", " ").encode()
        self._known[token_id] = data
        return data
