"""The few episodes of a step that are shown outside the run folder."""

from collections.abc import Sequence
from dataclasses import replace

from nemo_rl.types import Group

_PERIOD, _GROUPS = 10, 4


def pick_samples(step: int, groups: Sequence[Group]) -> list[Group]:
    """At step 1 and every tenth: the first groups, cut down to their best and worst episodes."""
    if step != 1 and step % _PERIOD:
        return []
    samples = []
    for group in groups[:_GROUPS]:
        ranked = sorted((e for e in group.episodes if e.segments), key=lambda e: e.reward or 0.0, reverse=True)
        samples.append(replace(group, episodes=(*ranked[:1], *ranked[1:][-1:])))
    return samples
