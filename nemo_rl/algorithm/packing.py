"""Episodes become balanced micro-batches, in which each distinct beginning of a group's sequences stands once."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

import numpy as np

from nemo_rl.algorithm.tree import Span, TokenTree, path_to
from nemo_rl.types import Floats, Ints, MicroBatch, Routes, Segment, TokenMasks, TurnAdvantage

_IMBALANCE = 1.1  # A micro-batch that is this much above the mean has its groups divided among ranks.
_INT = np.int32  # Half the bytes to make and to send. A rank widens them on its device.


@dataclass(frozen=True)
class Sample:
    """An episode's part in an update."""

    segments: Sequence[Segment]
    advantage: float
    weight: float  # of each of its sampled tokens
    turn_advantages: Sequence[TurnAdvantage] = ()
    group: int | None = None  # Neighbours share a tree if they have the same group, or the same first prompt.


@dataclass(frozen=True)
class Packing:
    max_tokens: int
    dp_size: int = 1  # the number of micro-batches is a multiple of this
    share_prompts: bool = True
    whole_episodes: bool = False  # never part an episode's segments


@dataclass(frozen=True, eq=False)
class _Piece:
    """A segment that has sampled tokens."""

    sample: Sample
    index: int  # among the sample's segments
    sampled: Ints  # their indices

    @property
    def segment(self) -> Segment:
        return self.sample.segments[self.index]

    @property
    def advantages(self) -> Floats:
        """Those of the sampled tokens."""
        advantages = np.full(len(self.sampled), self.sample.advantage, np.float32)
        for turn in self.sample.turn_advantages:
            if turn.segment == self.index:
                advantages[(turn.start <= self.sampled) & (self.sampled < turn.end)] = turn.advantage
        return advantages

    @property
    def prompt(self) -> Ints:
        return self.segment.token_ids[: self.sampled[0]]

    @property
    def inputs(self) -> Ints:
        """The last sampled token is only a target."""
        return self.segment.token_ids[: self.sampled[-1]]


class _Chunk:
    """Pieces that make one tree."""

    def __init__(self, shares: bool) -> None:
        self.tree = TokenTree()
        self.pieces: list[_Piece] = []
        self._shares = shares

    def add(self, pieces: Sequence[_Piece], max_tokens: float = math.inf) -> bool:
        """Add all the pieces, or none if the tree would be too large."""
        for piece in pieces:
            self.tree.add(piece.inputs, piece.segment.routes, len(piece.prompt) if self._shares else 0)
        if self.tree.size > max_tokens:
            for _ in pieces:
                self.tree.remove_last()
            return False
        self.pieces += pieces
        return True

    @property
    def is_divisible(self) -> bool:
        return self.pieces[0].sample is not self.pieces[-1].sample

    def halves(self) -> "list[_Chunk]":
        """Divide its episodes. Each half then computes the prompt for itself."""
        episodes = [list(pieces) for _, pieces in groupby(self.pieces, key=lambda piece: id(piece.sample))]
        halves = [_Chunk(self._shares), _Chunk(self._shares)]
        for index, pieces in enumerate(episodes):
            halves[2 * index // len(episodes)].add(pieces)
        return halves

    def is_related_to(self, piece: _Piece) -> bool:
        if not (self._shares and self.pieces):
            return False
        first = self.pieces[0]
        same_group = piece.sample.group is not None and piece.sample.group == first.sample.group
        return same_group or piece.sample is first.sample or np.array_equal(piece.prompt, first.prompt)


@dataclass
class _Bin:
    """Chunks that go into one micro-batch together."""

    chunks: list[_Chunk] = field(default_factory=list)
    tokens: int = 0


def pack(samples: Sequence[Sample], packing: Packing) -> list[MicroBatch]:
    """Pack samples into micro-batches. Related neighbours stay together as far as `max_tokens` allows."""
    chunks = [_Chunk(packing.share_prompts)]
    for sample in samples:
        if pieces := _pieces(sample):
            _add_episode(pieces, chunks, packing)
    if len(chunks) == 1:
        return []
    routes = [segment.routes for sample in samples for segment in sample.segments if segment.routes is not None]
    route_shape = routes[0].shape[1:] if routes else None
    return [_lay_out(each, route_shape) for each in _occupy_every_rank(chunks[1:], packing)]


def empty_batches(packing: Packing) -> list[MicroBatch]:
    """Return a micro-batch for each rank that trains nothing."""
    return [_lay_out(_Bin(), None) for _ in range(packing.dp_size)]


def _add_episode(pieces: list[_Piece], chunks: list[_Chunk], packing: Packing) -> None:
    """Add it to the last chunk, or else to a new one. It is parted only if it fits in neither, or shares nothing."""
    if chunks[-1].is_related_to(pieces[0]) and chunks[-1].add(pieces, packing.max_tokens):
        return
    chunks.append(_Chunk(packing.share_prompts))
    if packing.whole_episodes:
        chunks[-1].add(pieces)
        return
    chunks[-1].add(pieces[:1])
    for piece in pieces[1:]:
        if not (packing.share_prompts and chunks[-1].add([piece], packing.max_tokens)):
            chunks.append(_Chunk(packing.share_prompts))
            chunks[-1].add([piece])


def _pieces(sample: Sample) -> list[_Piece]:
    pieces = []
    for index, segment in enumerate(sample.segments):
        sampled = np.flatnonzero(segment.sampled).astype(_INT)
        if len(sampled):
            pieces.append(_Piece(sample, index, sampled))
    return pieces


def _occupy_every_rank(chunks: list[_Chunk], packing: Packing) -> list[_Bin]:
    """Balance the chunks. Halve them until each rank has one, and then for as long as that shortens the update."""
    while len(chunks) < packing.dp_size and (divisible := [chunk for chunk in chunks if chunk.is_divisible]):
        chunks = _halved(chunks, {max(divisible, key=lambda chunk: chunk.tree.size)})
    bins = _balance(chunks, packing)
    while packing.dp_size > 1:
        limit = _IMBALANCE * fmean(each.tokens for each in bins)
        crowded = {chunk for each in bins if each.tokens > limit for chunk in each.chunks if chunk.is_divisible}
        chunks = _halved(chunks, crowded)
        finer = _balance(chunks, packing)
        if _duration(finer) >= _duration(bins):
            break
        bins = finer
    return bins


def _halved(chunks: list[_Chunk], chosen: set[_Chunk]) -> list[_Chunk]:
    return [part for chunk in chunks for part in (chunk.halves() if chunk in chosen else [chunk])]


def _duration(bins: Sequence[_Bin]) -> int:
    """Estimate an update's time, in which each round of micro-batches waits for the fullest."""
    return len(bins) * max(each.tokens for each in bins)


def _balance(chunks: list[_Chunk], packing: Packing) -> list[_Bin]:
    """Spread the chunks evenly over as few bins as will hold them, in a multiple of `dp_size`."""
    largest_first = sorted(chunks, key=lambda chunk: -chunk.tree.size)
    needed = sum(min(chunk.tree.size, packing.max_tokens) for chunk in chunks) / packing.max_tokens
    while True:
        count = math.ceil(needed / packing.dp_size) * packing.dp_size
        if bins := _fill(count, largest_first, packing.max_tokens):
            return bins
        needed = count * 1.05


def _fill(count: int, chunks: list[_Chunk], max_tokens: int) -> list[_Bin] | None:
    """Put each chunk into the emptiest of `count` bins. Return None if one overflows."""
    bins = [_Bin() for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for chunk in chunks:
        load, index = loads[0]
        if load and load + chunk.tree.size > max_tokens:
            return None
        bins[index].chunks.append(chunk)
        bins[index].tokens += chunk.tree.size
        heapq.heapreplace(loads, (bins[index].tokens, index))
    return bins


def _lay_out(packed: _Bin, route_shape: tuple[int, ...] | None) -> MicroBatch:
    """`route_shape` is that of one token's routes. Either all micro-batches of an update have routes, or none has."""
    spans: list[Span] = []
    last_spans = [last for chunk in packed.chunks for last in chunk.tree.lay_out(spans)]
    if not spans:  # A rank with nothing to train must still take part in every collective.
        spans = [Span(np.zeros(2, np.int64))]
    pieces = [piece for chunk in packed.chunks for piece in chunk.pieces]
    sources = _sources(pieces, last_spans, spans)
    counts = np.array([len(piece.sampled) for piece in pieces], np.int64)
    numbers: dict[int, int] = {}
    episodes = [numbers.setdefault(id(piece.sample), len(numbers)) for piece in pieces]
    no_ints = np.zeros(0, _INT)
    no_floats = np.zeros(0, np.float32)
    return MicroBatch(
        token_ids=np.concatenate([span.token_ids for span in spans], dtype=_INT),
        positions=np.concatenate([_positions_of(span) for span in spans]),
        span_lengths=np.array([len(span.token_ids) for span in spans]),
        span_prefixes=np.array([span.prefix for span in spans]),
        last_spans=np.array(last_spans, np.int64),
        sources=np.concatenate([no_ints, *sources], dtype=_INT),
        targets=np.concatenate(
            [no_ints, *(piece.segment.token_ids[piece.segment.sampled] for piece in pieces)], dtype=_INT
        ),
        episodes=np.array(episodes, _INT).repeat(counts),
        advantages=np.concatenate([no_floats, *(piece.advantages for piece in pieces)]),
        weights=np.array([piece.sample.weight for piece in pieces], np.float32).repeat(counts),
        gen_logprobs=np.concatenate([no_floats, *(piece.segment.logprobs[piece.segment.sampled] for piece in pieces)]),
        routes=np.concatenate([_routes_of(span, route_shape) for span in spans]) if route_shape else None,
        masks=_target_masks(pieces),
    )


def _target_masks(pieces: Sequence[_Piece]) -> TokenMasks | None:
    if all(piece.segment.masks is None for piece in pieces):
        return None
    return np.concatenate(
        [np.full(len(p.sampled), None) if p.segment.masks is None else p.segment.masks[p.sampled] for p in pieces]
    )


def _positions_of(span: Span) -> Ints:
    return np.arange(span.first_position, span.first_position + len(span.token_ids), dtype=_INT)


def _routes_of(span: Span, shape: tuple[int, ...]) -> Routes:
    return np.full((len(span.token_ids), *shape), -1, np.int16) if span.routes is None else span.routes


def _sources(pieces: Sequence[_Piece], last_spans: Sequence[int], spans: Sequence[Span]) -> list[Ints]:
    """Return for each piece the packed tokens that predict its sampled ones."""
    prefixes = [span.prefix for span in spans]
    first_positions = np.array([span.first_position for span in spans])
    shifts = np.cumsum([0, *(len(span.token_ids) for span in spans[:-1])]) - first_positions
    sources = []
    for piece, last in zip(pieces, last_spans, strict=True):
        path = path_to(last, prefixes)
        positions = piece.sampled - 1
        counts = np.diff(np.searchsorted(positions, first_positions[path]), append=len(positions))  # in each span
        sources.append(positions + shifts[path].astype(_INT).repeat(counts))
    return sources
