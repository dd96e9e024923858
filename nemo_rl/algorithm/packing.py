"""Episodes become balanced micro-batches, in which each distinct beginning of a group's sequences stands once."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from statistics import fmean

import numpy as np

from nemo_rl.algorithm.tree import Span, TokenTree, path_to
from nemo_rl.types import Ints, MicroBatch, Routes, Segment, TargetRun, TokenMasks, TurnAdvantage

_IMBALANCE = 1.1  # A micro-batch that is this much above the mean has its groups divided among ranks.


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
    stretches: list[tuple[int, int]]  # the start and end of each stretch of sampled tokens

    @property
    def segment(self) -> Segment:
        return self.sample.segments[self.index]

    @property
    def prompt(self) -> Ints:
        return self.segment.token_ids[: self.stretches[0][0]]

    @property
    def inputs(self) -> Ints:
        """The last sampled token is only a target."""
        return self.segment.token_ids[: self.stretches[-1][1] - 1]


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
        edges = np.flatnonzero(np.diff(segment.sampled, prepend=False, append=False)).tolist()
        if edges:
            pieces.append(_Piece(sample, index, list(zip(edges[::2], edges[1::2], strict=True))))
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
    stretches = [(piece.segment, slice(*stretch)) for piece in pieces for stretch in piece.stretches]
    targets = [segment.token_ids[stretch] for segment, stretch in stretches]
    logprobs = [segment.logprobs[stretch] for segment, stretch in stretches]
    return MicroBatch(
        token_ids=np.concatenate([span.token_ids for span in spans], dtype=np.int32),
        span_lengths=np.array([len(span.token_ids) for span in spans]),
        span_prefixes=np.array([span.prefix for span in spans]),
        last_spans=np.array(last_spans, np.int64),
        runs=tuple(_runs(pieces, last_spans, spans)),
        targets=np.concatenate([np.zeros(0, np.int32), *targets], dtype=np.int32),
        gen_logprobs=np.concatenate([np.zeros(0, np.float32), *logprobs]),
        routes=np.concatenate([_routes_of(span, route_shape) for span in spans]) if route_shape else None,
        masks=_target_masks([piece.segment for piece in pieces]),
    )


def _target_masks(segments: Sequence[Segment]) -> TokenMasks | None:
    if all(segment.masks is None for segment in segments):
        return None
    masks = [np.full(len(each.sampled), None) if each.masks is None else each.masks for each in segments]
    return np.concatenate([each[segment.sampled] for each, segment in zip(masks, segments, strict=True)])


def _routes_of(span: Span, shape: tuple[int, ...]) -> Routes:
    return np.full((len(span.token_ids), *shape), -1, np.int16) if span.routes is None else span.routes


def _runs(pieces: Sequence[_Piece], last_spans: Sequence[int], spans: Sequence[Span]) -> Iterator[TargetRun]:
    """Cut the sampled stretches wherever their sources jump to another span, or their advantage changes."""
    prefixes = [span.prefix for span in spans]
    span_starts = [0, *accumulate(len(span.token_ids) for span in spans)]
    episodes: dict[int, int] = {}
    for piece, last in zip(pieces, last_spans, strict=True):
        sample = piece.sample
        episode = episodes.setdefault(id(sample), len(episodes))
        path = path_to(last, prefixes)
        first_targets = [spans[span].first_position + 1 for span in path]  # that each span predicts
        turns = [turn for turn in sample.turn_advantages if turn.segment == piece.index]
        cuts = sorted({*first_targets, *(bound for turn in turns for bound in (turn.start, turn.end))})
        for first, end in piece.stretches:
            for start, stop in pairwise([first, *cuts[bisect_right(cuts, first) : bisect_left(cuts, end)], end]):
                place = bisect_right(first_targets, start) - 1
                source = span_starts[path[place]] + start - first_targets[place]
                advantage = next((turn.advantage for turn in turns if turn.start <= start < turn.end), sample.advantage)
                yield TargetRun(source, stop - start, episode, advantage, sample.weight)
