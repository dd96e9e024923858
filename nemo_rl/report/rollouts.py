"""As many rollouts as fit a budget, decoded. Only what is shown is read, so a long run takes no longer."""

import base64
import gzip
import json
import logging
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import orjson

from nemo_rl.report.failures import readable_error
from nemo_rl.report.markup import Box, context_boxes, reply_boxes
from nemo_rl.report.reader import RolloutRecord, RunReader, Settings, flatten
from nemo_rl.report.steps import missing_spans, named_steps_among, spaced_steps
from nemo_rl.report.validation import every_nth_row, row_stride
from nemo_rl.tracking.files import TOKENIZER, rollout_files, rollout_name
from nemo_rl.tracking.vocabulary import Vocabulary
from nemo_rl.types import Json, Phase

log = logging.getLogger(__name__)


def read_rollouts(
    reader: RunReader, settings: Settings, last_step: int, named_steps: Sequence[range] | None, budget: int
) -> Json:
    """Reads the named steps, or else evenly spaced ones. `budget` counts bytes of files; validation may take half."""
    vocabulary = Vocabulary(reader.folder / TOKENIZER)
    sizes = _file_sizes(reader.folder, "train", last_step)
    validation_sizes = _file_sizes(reader.folder, "validation", last_step)
    missing = missing_spans(sorted(sizes | validation_sizes), named_steps or [])
    if missing:
        log.warning("--steps: %s has no rollouts for %s.", reader.folder, ", ".join(missing))

    validation_budget = budget - min(sum(_chosen(sizes, named_steps, budget).values()), budget // 2)
    validated = _chosen(validation_sizes, named_steps, validation_budget)
    stride = row_stride(validated, validation_budget)
    validation_steps = []
    for step in validated:
        episodes = [_episode(each, vocabulary, "validation") for each in every_nth_row(reader, step, stride)]
        validation_steps.append({"step": step, "whole": stride == 1, "packed": _pack(episodes)})
    budget -= sum(validated.values()) // stride
    return {
        "on_disk": list(sizes),
        "named": named_steps is not None,
        "missing": missing,
        "decoded": vocabulary.is_readable,
        "steps": _training_steps(reader, settings, vocabulary, _chosen(sizes, named_steps, budget), budget),
        "validation": {"on_disk": list(validation_sizes), "stride": stride, "steps": validation_steps},
    }


def _chosen(sizes: Mapping[int, int], named_steps: Sequence[range] | None, budget: int) -> dict[int, int]:
    """Returns the sizes of the steps that go into the page."""
    steps = named_steps_among(list(sizes), named_steps) if named_steps else spaced_steps(sizes, budget)
    return {step: sizes[step] for step in steps}


def _training_steps(
    reader: RunReader, settings: Settings, vocabulary: Vocabulary, sizes: Mapping[int, int], budget: int
) -> list[Json]:
    shown: dict[int, Json] = {}
    for step in sorted(sizes, key=lambda step: sizes[step]):  # What a small step leaves over goes to the larger ones.
        share = budget // (len(sizes) - len(shown))
        budget -= min(share, sizes[step])
        records, is_whole = _first_groups(reader, step, share)
        episodes = [_episode(record, vocabulary, _why_untrained(record, settings)) for record in records]
        shown[step] = {"step": step, "whole": is_whole, "packed": _pack(episodes)}
    return [shown[step] for step in sizes]


def _file_sizes(folder: Path, phase: Phase, last_step: int) -> dict[int, int]:
    sizes = {}
    for step, path in rollout_files(folder, phase).items():
        if step <= last_step:
            with suppress(FileNotFoundError):  # A run that is resuming removes some.
                sizes[step] = path.stat().st_size
    return sizes


def _first_groups(reader: RunReader, step: int, budget: int) -> tuple[list[RolloutRecord], bool]:
    """Returns whole groups while they fit, or else part of the first; and whether that is all of the step."""
    records: list[RolloutRecord] = []
    for line in reader.lines(rollout_name(step), RolloutRecord):
        budget -= line.length
        if budget < 0 and records:
            whole_groups = [each for each in records if each.group != line.record.group]
            return whole_groups or records, False
        records.append(line.record)
    return records, True


def _pack(episodes: Sequence[Json]) -> str:
    """Compresses one step. The page unpacks only the step in view, so it opens at once."""
    return base64.b64encode(gzip.compress(orjson.dumps(episodes), compresslevel=3, mtime=0)).decode()


def _episode(record: RolloutRecord, vocabulary: Vocabulary, why_untrained: str | None) -> Json:
    """Parts and results go as pairs, since a user's name for one may mean something to JavaScript's objects."""
    return {
        **record.model_dump(exclude={"error", "left_out", "turn_advantages", "segments", "rewards", "info"}),
        "rewards": list(record.rewards.items()),
        "info": [(name, _as_text(value)) for name, value in flatten(record.info)],
        "error": readable_error(record.error or ""),
        "why_untrained": why_untrained,
        "segments": [_turns(record, index, vocabulary) for index in range(len(record.segments))],
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _why_untrained(record: RolloutRecord, settings: Settings) -> str | None:
    """Names the reason that an episode gave no gradient, as `page/transcript.js` knows it."""
    if record.status == "failed":
        return "failed"
    if not any(True in segment.sampled for segment in record.segments):
        return "no_room" if record.left_out == "no_room" else "nothing_sampled"
    if record.advantage is None:
        return record.left_out or _unrecorded_reason(record.status, settings)
    has_advantage = record.advantage != 0 or any(turn.advantage for turn in record.turn_advantages)
    if not (has_advantage or settings.has_loss_without_advantage):
        return "zero_advantage"
    return None


def _unrecorded_reason(status: str, settings: Settings) -> str:
    """Works out why the first release left an episode out, as far as its status and the config tell."""
    if status == "filtered":
        return "masked_or_rejected"
    if status == "truncated" and settings.overlong_filtering:
        return "truncated"
    return "drift" if settings.drift_threshold else "unknown"


def _turns(record: RolloutRecord, index: int, vocabulary: Vocabulary) -> list[Json]:
    """Cuts a segment into stretches of context, and stretches that the model sampled, which have logprobs."""
    segment = record.segments[index]
    own_advantages = [turn for turn in record.turn_advantages if turn.segment == index]
    turns = []
    context = ""
    start = 0
    for is_sampled, stretch in groupby(segment.sampled):
        end = start + len(list(stretch))
        tokens = vocabulary.pieces(segment.token_ids[start:end])
        text = "".join(tokens)
        boxes = reply_boxes(text, context) if is_sampled else context_boxes(text)
        turn: Json = {"tokens": tokens, "boxes": list(_in_utf16(boxes, text))}
        if is_sampled:
            turn["logprobs"] = np.round(segment.logprobs[start:end], 3).tolist()
            turn["advantage"] = next((own.advantage for own in own_advantages if start <= own.start < end), None)
        turns.append(turn)
        context += text
        start = end
    return turns


def _in_utf16(boxes: Sequence[Box], text: str) -> Iterator[Box]:
    """Counts the boxes' positions as JavaScript does, where an emoji takes two."""
    wide = [match.start() for match in re.finditer("[\U00010000-\U0010ffff]", text)] if boxes else []
    for box in boxes:
        yield Box(box.start + bisect_left(wide, box.start), box.end + bisect_left(wide, box.end), box.label)
