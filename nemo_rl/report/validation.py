"""Validation's episodes for the page. Each step gives the same rows, so that a prompt can be followed across them."""

import math
import re
from collections.abc import Iterator, Mapping

from nemo_rl.report.reader import RolloutRecord, RunReader
from nemo_rl.tracking.files import rollout_name

_ROW = re.compile(r'\{"row":(\d{1,15}),')  # how the run starts a line


def row_stride(sizes: Mapping[int, int], budget: int) -> int:
    """Returns the N for which every Nth row of these files fits the budget. The first rows would be one dataset's."""
    return max(math.ceil(sum(sizes.values()) / max(budget, 1)), 1)


def every_nth_row(reader: RunReader, step: int, stride: int) -> Iterator[RolloutRecord]:
    def may_be_wanted(text: str) -> bool:
        match = _ROW.match(text)
        return not match or int(match[1]) % stride == 0

    records = reader.records(rollout_name(step, "validation"), RolloutRecord, may_be_wanted)
    return (record for record in records if record.row % stride == 0)
