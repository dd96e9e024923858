"""Judges the form of a Gym rollout: its effort, its faults, and the advantages of its malformed turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from nemo_rl.config.schema import GrpoConfig, NemoGymConfig, RewardPenaltiesConfig
from nemo_rl.config.schema.env import EffortLevelsConfig
from nemo_rl.data.messages import text_of
from nemo_rl.types import Faults, Json, Outcome, OutputItem, Prompt, Turn


class Codec(Protocol):
    """What the penalties need of the tokenizer."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def encode_after(self, lead: str, text: str) -> list[int]: ...


@dataclass(frozen=True)
class Verdict:
    reward: float  # before scaling and shaping
    turn_advantages: list[float | None]  # for each turn; None where it takes its episode's
    faults: Faults


class Penalties:
    """Applies `effort_levels`, `reward_penalties` and the advantages of malformed turns. All are off by default."""

    def __init__(self, config: RewardPenaltiesConfig, gym: NemoGymConfig, grpo: GrpoConfig, codec: Codec) -> None:
        self._config = config
        self._gym = gym
        self._grpo = grpo
        self._codec = codec
        self._open_id = _id_of(gym.thinking_tags[0], config.token_ids.think_open, codec)
        self._close_id = _id_of(gym.thinking_tags[1], config.token_ids.think_close, codec)

    def judge(self, prompt: Prompt, outcome: Outcome) -> Verdict:
        if prompt.env and prompt.env.name != "nemo_gym":  # Only Gym reports the items that these rules read.
            return Verdict(outcome.reward, [None] * len(outcome.turns), {})
        faults = self._rollout_faults(outcome)
        is_penalised = any(found for [found] in faults.values())
        reward = 0.0 if is_penalised else _with_effort(prompt, outcome, self._gym.effort_levels)

        advantages: list[float | None] = [None] * len(outcome.turns)
        for metric, advantage, is_at_fault in self._turn_rules():
            faults[metric] = tuple(is_at_fault(item) for item in outcome.items if item.ends_turn)
            for turn, found in enumerate(faults[metric]):
                if found and advantages[turn] is None:
                    advantages[turn] = advantage
        return Verdict(reward, advantages, faults)

    def _rollout_faults(self, outcome: Outcome) -> dict[str, tuple[bool, ...]]:
        config = self._config
        found = {}
        if config.penalize_duplicated_reasoning:
            found["reasoning_equal_to_final_answer_rate"] = _repeats_reasoning(outcome.items)
        if config.penalize_empty_final_answer:
            found["empty_final_answer_rate"] = _lacks_answer(outcome.items)
        if config.penalize_unwanted_tokens:
            unwanted = set(config.token_ids.unwanted or ())
            found["unwanted_token_rate"] = any(unwanted.intersection(t.generation.token_ids) for t in outcome.turns)
        if config.penalize_malformed_think_tag:
            found["malformed_think_tag_rate"] = self._has_malformed_thinking(outcome)
        return {metric: (is_found,) for metric, is_found in found.items()}

    def _turn_rules(self) -> Iterator[tuple[str, float, Callable[[OutputItem], bool]]]:
        """Yield the metric, the advantage and the test of each rule that is on. The first that a turn breaks wins."""
        if self._grpo.invalid_tool_call_advantage is not None:
            yield "invalid_tool_call_rate", self._grpo.invalid_tool_call_advantage, self._has_unread_call
        if self._grpo.malformed_thinking_advantage is not None:
            yield "malformed_thinking_rate", self._grpo.malformed_thinking_advantage, self._has_stray_tag

    def _has_unread_call(self, item: OutputItem) -> bool:
        text = item.content or item.reasoning or ""
        return any(pattern in text for pattern in self._gym.invalid_tool_call_patterns)

    def _has_stray_tag(self, item: OutputItem) -> bool:
        if item.content:
            return any(tag in item.content for tag in self._gym.thinking_tags)
        return any((item.reasoning or "").count(tag) > 1 for tag in self._gym.thinking_tags)

    def _has_malformed_thinking(self, outcome: Outcome) -> bool:
        if any(self._has_stray_tag(item) for item in outcome.items if item.ends_turn):
            return True
        opening, closing = self._gym.thinking_tags
        for new_prompt, reply in _exchanges(outcome.turns):
            text = self._codec.decode(reply)  # A tag can also be spelt in several tokens.
            if opening in text or text.count(closing) > 1 or not self._tag_tokens_match(new_prompt, reply):
                return True
        return False

    def _tag_tokens_match(self, new_prompt: list[int], reply: list[int]) -> bool:
        """Say whether the reply opens no thought, and closes just the one that its prompt left open, if any."""
        if self._open_id is None or self._close_id is None:
            return True
        left_open = new_prompt.count(self._open_id) - new_prompt.count(self._close_id)
        return left_open in (0, 1) and self._open_id not in reply and reply.count(self._close_id) == left_open


def _id_of(tag: str, configured: int | None, codec: Codec) -> int | None:
    if configured is not None:
        return configured
    ids = codec.encode_after("\n", tag)
    return ids[0] if len(ids) == 1 else None


def _exchanges(turns: Sequence[Turn]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield each turn's new prompt tokens and its reply. If the history was rewritten, the whole prompt is new."""
    history: list[int] = []
    for turn in turns:
        known = len(history) if turn.prompt_ids[: len(history)] == history else 0
        yield turn.prompt_ids[known:], turn.generation.token_ids
        history = turn.prompt_ids + turn.generation.token_ids


def _repeats_reasoning(items: Sequence[OutputItem]) -> bool:
    for item, following in pairwise(items):
        reasoning = (item.reasoning or "").strip()
        if reasoning and reasoning == (following.content or "").strip():
            return True
    return False


def _lacks_answer(items: Sequence[OutputItem]) -> bool:
    if items and items[-1].is_call:
        return False
    contents = [item.content for item in items if item.content is not None]
    return not contents or not contents[-1].strip()


def _with_effort(prompt: Prompt, outcome: Outcome, config: EffortLevelsConfig) -> float:
    """Return the reward, which grows for a short last turn and shrinks for a long one if the row asks for brevity."""
    if not (config.enabled and outcome.turns and config.low_string in _last_user_text(prompt.params["input"])):
        return outcome.reward
    length = len(outcome.turns[-1].generation.token_ids)
    brevity = min(1.0, config.low_weight * (1 - length / config.low_ub))
    return outcome.reward + outcome.reward * max(brevity, 0) + config.low_penalty * min(brevity, 0)


def _last_user_text(messages: Sequence[Json]) -> str:
    return next((text_of(message) for message in reversed(messages) if message.get("role") == "user"), "")
