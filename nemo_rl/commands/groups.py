"""How `nemo-rl check` shows a group that the real model has played."""

import json
from statistics import fmean

from nemo_rl.algorithm.advantages import usable_rewards
from nemo_rl.commands.finding import Finding
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.messages import text_of
from nemo_rl.errors import abridged
from nemo_rl.types import Episode, Group, Prompt

_INDENT = " " * 10
_LONGEST_TEXT = 400
_LONGEST_INFO = 200


def describe_group(prompt: Prompt, group: Group, redact: Redactor) -> Finding:
    """List each episode's reward, parts, advantage and reply. It is a problem if most failed, as it is in a run."""
    rewards = usable_rewards(group)
    failed = sum(episode.status == "failed" for episode in group.episodes)
    dataset = f" of {prompt.dataset}" if prompt.dataset else ""
    remarks = [f"{len(group.episodes)} rollouts of row {prompt.row}{dataset} ({prompt.where})"]
    if rewards:
        remarks.append(f"mean reward {fmean(rewards):.4g}")
    if failed:
        remarks.append(f"{failed} failed")
    if rewards and not any(episode.has_advantage for episode in group.episodes):
        remarks.append("no episode has an advantage, so this group would teach nothing")

    lines = ["; ".join(remarks)]
    if messages := prompt.params["input"]:
        lines.append(f"prompt: {_quoted(text_of(messages[-1]), redact)}")
    for number, episode in enumerate(group.episodes, 1):
        lines.append(f"{number:>2}. {_summary(episode)}")
        if episode.text is not None:
            lines.append(f"    {_quoted(episode.text, redact)}")
        if episode.error:
            lines += [f"    {line}" for line in abridged(redact(episode.error)).splitlines()]
        if episode.info:
            lines.append(f"    {abridged(redact(json.dumps(episode.info, ensure_ascii=False)), _LONGEST_INFO)}")
    text = f"\n{_INDENT}".join(lines)
    if 2 * failed > len(group.episodes):
        return Finding(text, "PROBLEM")
    return Finding(text, "warning" if failed else "ok")


def _summary(episode: Episode) -> str:
    if episode.reward is None:
        return episode.status
    fields = [f"reward {episode.reward:.4g}"]
    if episode.reward != episode.env_reward:
        fields[0] += f" (from {episode.env_reward:.4g})"
    fields.append(
        f"left out ({episode.left_out})" if episode.advantage is None else f"advantage {episode.advantage:+.3f}"
    )
    for name, value in episode.rewards.items():
        weight = episode.part_weights.get(name)
        remark = " (only logged)" if weight is None else "" if weight == 1 else f" (weight {weight:g})"
        fields.append(f"{name} {value:.4g}{remark}")
    turns = f" in {episode.turns} turns" if episode.turns > 1 else ""
    fields.append(f"{episode.num_sampled} tokens{turns}{', truncated' if episode.status == 'truncated' else ''}")
    return ", ".join(fields)


def _quoted(text: str, redact: Redactor) -> str:
    """Put a text on one line, with nothing in it that a terminal would obey."""
    quoted = json.dumps(abridged(redact(text), _LONGEST_TEXT), ensure_ascii=False)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in quoted)
