"""Reward functions that ship with the trainer, for `env.reward=nemo_rl.rewards:NAME`."""

import re
from typing import Any

from nemo_rl.maths.gold import ANSWER_COLUMNS, gold_of
from nemo_rl.maths.judge import gives_answer
from nemo_rl.maths.spelling import without_scale_words

_THOUGHT_OPENING = re.compile(r"(?<![\w,] )(?<![`'\"])<think>")  # Inside a sentence, the tag is only talked about.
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
    (r"(?<=\d),(?=\d{3}(?:,\d{3})*(?:\.\d+)?\s*$)|,$", ""),  # 1,200, but not the list 1,2
    (r"(?<=\d)\.0+\s*$", ""),  # A column of floats gives 41 as 41.0.
)


def math_answer(text: str, row: dict[str, Any]) -> float:
    """1 if the reply's final answer, outside its thinking, equals the row's. GSM8K's `#### 72` is understood."""
    after_thinking = text.rpartition("</think>")[2]
    return _judge(_without_unfinished_thought(after_thinking), row)


def hf_math_verify(text: str, row: dict[str, Any]) -> float:
    """NeMo-RL's default for maths. Unlike `math_answer`, it also looks for the answer in the reply's thinking."""
    return _judge(text, row)


def dapo_math_verify(text: str, row: dict[str, Any]) -> float:
    """DAPO's rule: 1 if the last `Answer:` line in the reply's last 300 characters spells the row's answer."""
    expected = _plain(gold_of(row))
    ending = _without_unfinished_thought(text)[-300:]
    lines = re.findall(r"answer\s*:\s*(.+)", ending, re.IGNORECASE)
    return float(bool(lines) and _plain(lines[-1]) == expected)


def tagged_answer(text: str, row: dict[str, Any]) -> dict[str, float]:
    """Three parts of 1 or 0, for a reply of a `<think>` block and, on the next line, an `<answer>` block."""
    answer = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    thought, _, rest = text.partition("</think>\n<answer>")
    has_one_answer = text.count("<answer>") == text.count("</answer>") == 1
    return {
        "correctness": float(answer == gold_of(row)),
        "format": float(thought.startswith("<think>") and has_one_answer and rest.rstrip("\n").endswith("</answer>")),
        "integer": float(answer.isdigit()),
    }


def _judge(text: str, row: dict[str, Any]) -> float:
    """Compare a reply with the row's answer. To a question that counts in millions, "4 million" also gives 4."""
    gold = gold_of(row)
    readings = dict.fromkeys([text, without_scale_words(text, _question(row))])
    return float(any(gives_answer(reading, gold) for reading in readings))


def _question(row: dict[str, Any]) -> str:
    return str([value for name, value in row.items() if name not in ANSWER_COLUMNS])


def _without_unfinished_thought(text: str) -> str:
    """Drop a `<think>` that is never closed, and all after it. The gateway writes that tag if the template did."""
    finished, closing, rest = text.rpartition("</think>")
    return finished + closing + _THOUGHT_OPENING.split(rest)[0]


def _plain(answer: str) -> str:
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()
