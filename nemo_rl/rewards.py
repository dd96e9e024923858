"""Reward functions that ship with the trainer, for `env.reward=nemo_rl.rewards:NAME`."""

from typing import Any

from math_verify import parse, verify

_ANSWER_COLUMNS = ("answer", "expected_answer", "ground_truth", "solution")


def math_answer(text: str, row: dict[str, Any]) -> float:
    """1 if the reply's final answer equals the row's, as math-verify judges it. GSM8K's `#### 72` is understood."""
    answer = next((str(row[column]) for column in _ANSWER_COLUMNS if row.get(column) not in (None, "")), None)
    if answer is None:
        raise KeyError(f"the row has none of {', '.join(_ANSWER_COLUMNS)}")
    answer = answer.rpartition("####")[2].strip()
    expected = parse(answer if "$" in answer or "\\boxed" in answer else f"\\boxed{{{answer}}}")
    if not expected:
        raise ValueError(f"math-verify cannot read the row's answer {answer!r:.100}")
    return float(verify(expected, parse(text.rpartition("</think>")[2])))
