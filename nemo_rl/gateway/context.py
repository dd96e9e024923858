"""A prompt as a row of pieces, so that the prompts of a conversation share what they have in common."""

from dataclasses import dataclass
from typing import Self

from nemo_rl.gateway.tokens import TokenCodec

_OVERLAP = 32  # tokens
_SHARED_IDS: dict[int, int] = {}  # at most a vocabulary


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a prompt's text, and the ids that stand for it. Those of a reply are the ones that were sampled."""

    text: str
    ids: list[int]
    boundary: str | None = None  # the token that ends it, if no text after that can change its ids

    def __post_init__(self) -> None:
        # With one object for each id, a token takes 8 bytes and not 40, and a prompt is copied from the CPU's cache.
        object.__setattr__(self, "ids", list(map(_SHARED_IDS.setdefault, self.ids, self.ids)))


@dataclass(frozen=True, slots=True)
class Context:
    pieces: tuple[Piece, ...] = ()

    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])

    def ids(self) -> list[int]:
        ids: list[int] = []
        for piece in self.pieces:
            ids += piece.ids
        return ids

    def with_piece(self, piece: Piece) -> Self:
        return type(self)((*self.pieces, piece))

    def with_text(self, text: str, codec: TokenCodec, lead: str | None) -> Self:
        """Add `text`, which is tokenized as it would be after `lead`, or at the start if that is None."""
        added = []
        for part, boundary in codec.split_at_boundaries(text):
            added.append(Piece(part, codec.encode(part) if lead is None else codec.encode_after(lead, part), boundary))
            lead = boundary
        return type(self)((*self.pieces, *added))

    def running_into(self, text: str, codec: TokenCodec) -> Self | None:
        """Add `text`, which may change the last few tokens. Returns None if it changes more than those."""
        if not text:
            return self
        *earlier, last = self.pieces
        if len(last.ids) <= _OVERLAP:
            return type(self)(tuple(earlier)).with_text(last.text + text, codec, "\n") if earlier else None
        overlap = codec.decode(last.ids[-_OVERLAP:])
        ids = codec.encode_after("\n", overlap + text)
        if not last.text.endswith(overlap) or ids[: _OVERLAP // 2] != last.ids[-_OVERLAP : -_OVERLAP // 2]:
            return None
        kept = Piece(last.text.removesuffix(overlap), last.ids[:-_OVERLAP])
        return type(self)((*earlier, kept, Piece(overlap + text, ids)))

    def rewritten(self, own_text: str, text: str, codec: TokenCodec) -> Self:
        """Make the context of `text`. It keeps this one's pieces up to the last boundary before the two differ."""
        shared = common_length(own_text, text)
        kept = len(self.pieces)
        length = len(own_text)
        while kept and (length > shared or not self.pieces[kept - 1].boundary):
            kept -= 1
            length -= len(self.pieces[kept].text)
        lead = self.pieces[kept - 1].boundary if kept else None
        return type(self)(self.pieces[:kept]).with_text(text[length:], codec, lead)


def common_length(one: str, other: str) -> int:
    """Count the characters that both texts start with."""
    shared = 0
    step = 1 << len(one).bit_length()
    while step := step // 2:
        if shared + step <= len(one) and other.startswith(one[shared : shared + step], shared):
            shared += step
    return shared
