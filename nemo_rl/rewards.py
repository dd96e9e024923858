"""Reward functions that ship with the trainer, for `env.reward=nemo_rl.rewards:NAME`."""

import re
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

_ANSWER_COLUMNS = ("answer", "expected_answer", "ground_truth", "solution")
_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|sue|points|feet|minutes|digits|cents|degrees|cm|gm|pounds|"
    "meters|meals|edges|students|childrentickets|multiples"
)
# What the Minerva paper's comparison of answers overlooks, as rewrites in order.
_SPELLINGS = (
    (r"^.*=", ""),
    (r"an? |\.(?=\$)|\\\$|\\? ", ""),
    (r"mbox", "text"),
    (r",?\\text\{and\}", ","),
    (_UNITS, ""),
    (r"\\text\{m?\}\^[23]|\\text\{[ms.]?\}|\\mathrm\{th\}", ""),
    (r'\^\\circ|\^\{\\circ\}|\\l?dots|\\;|,\\!|\{,\}|"', ""),
    (r"^.*?\$(.*?)\$.*", r"\1"),
    (r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1"),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def math_answer(text: str, row: dict[str, Any]) -> float:
    """1 if the reply's final answer equals the row's, as math-verify judges it. GSM8K's `#### 72` is understood."""
    answer = _answer(row)
    expected = parse(answer if "$" in answer or "\\boxed" in answer else f"\\boxed{{{answer}}}")
    return _judge(answer, expected, parse(text.rpartition("</think>")[2]))


def hf_math_verify(text: str, row: dict[str, Any]) -> float:
    """NeMo-RL's default for maths. Unlike `math_answer`, it also looks for the answer in the reply's thinking."""
    answer = _answer(row)
    expected = parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig()])
    return _judge(answer, expected, parse(text, [ExprExtractionConfig(), LatexExtractionConfig()]))


def dapo_math_verify(text: str, row: dict[str, Any]) -> float:
    """DAPO's rule: 1 if the last `Answer:` line in the reply's last 300 characters spells the row's answer."""
    expected, lines = _plain(_answer(row)), re.findall(r"answer\s*:\s*(.+)", text[-300:], re.IGNORECASE)
    return float(bool(lines) and _plain(lines[-1]) == expected)


def _answer(row: dict[str, Any]) -> str:
    columns = {**row["reward_model"], **row} if isinstance(row.get("reward_model"), dict) else row
    answer = next((str(columns[name]) for name in _ANSWER_COLUMNS if columns.get(name) not in (None, "")), None)
    if answer is None:
        raise KeyError(f"the row has none of {', '.join(_ANSWER_COLUMNS)}; name its column in data.default.output_key")
    return answer.rpartition("####")[2].strip()


def _judge(answer: str, expected: list[Any], found: list[Any]) -> float:
    if not expected:
        raise ValueError(f"math-verify cannot read the row's answer {answer!r:.100}")
    return float(verify(expected, found))


def _plain(answer: str) -> str:
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer.replace(",", "") if re.fullmatch(r"[\d,]+", answer) else answer.strip()
