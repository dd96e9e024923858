import pytest
from math_verify import ExprExtractionConfig, LatexExtractionConfig, math_metric

import nemo_rl.rewards
from nemo_rl.rewards import dapo_math_verify, hf_math_verify, math_answer

REPLIES = [
    (r"So it is \boxed{0.5}.", r"\frac{1}{2}", 1),
    ("The answer is 1,000", "1000", 1),
    (r"First 12, but then \boxed{13}", "12", 0),
    (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
    ("", "3", 0),
]


@pytest.mark.parametrize(("text", "answer", "reward"), REPLIES)
def test_equal_values_score_however_they_are_written(text, answer, reward):
    metric = math_metric([LatexExtractionConfig()], [ExprExtractionConfig(), LatexExtractionConfig()])
    assert hf_math_verify(text, {"answer": answer}) == metric([f"\\boxed{{{answer}}}"], [text])[0] == reward
    assert math_answer(text, {"answer": answer}) == reward


def test_only_nemo_rls_verifier_finds_an_answer_in_the_thinking():
    text, row = r"<think>\boxed{4}</think> No idea.", {"answer": 4}
    assert (hf_math_verify(text, row), math_answer(text, row)) == (1, 0)


@pytest.mark.parametrize(
    ("text", "has_answer"),
    [
        ("<think>Perhaps.\nAnswer: 4\nBut wait", False),
        ("Sure. <think>\nAnswer: 4", False),
        ("<think>a</think>\n<think>\nAnswer: 4", False),
        ("<think>a</think>\nAnswer: 4\n<think>Or is it 5", True),
        ("The template opened this.</think>\nAnswer: 4", True),
        ("I need no <think> tag.\nAnswer: 4", True),
    ],
)
def test_a_thought_that_never_ends_holds_no_answer_except_for_nemo_rls_verifier(text, has_answer):
    row = {"answer": 4}
    assert math_answer(text, row) == dapo_math_verify(text, row) == has_answer
    assert hf_math_verify(text, row) == 1


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("Answer: 41", 41.0, 1),
        ("Answer: 1,200,000", "1200000", 1),
        ("Answer: 1, 2", "12", 0),
        ("Answer: 3\nNo.\nanswer : 34", "34", 1),
        ("Answer: 34\nAnswer: 3", "34", 0),
        (r"Answer: $\boxed{1,200}$ dollars", "1200", 1),
        (r"Answer: x = \frac12", r"\frac{1}{2}", 1),
        (r"Answer: 45^\circ", "45", 1),
        (r"Answer: 7 \text{ cm}^2", "7", 1),
        ("Answer: 0.5", r"\frac{1}{2}", 0),
        (r"\boxed{34}", "34", 0),
        ("Answer: 34\n" + "." * 300, "34", 0),
    ],
)
def test_dapo_compares_the_spelling_of_the_last_answer_line(text, answer, reward):
    assert dapo_math_verify(text, {"answer": answer}) == reward


@pytest.mark.parametrize("reward", [math_answer, hf_math_verify, dapo_math_verify])
def test_the_answer_is_found_in_the_usual_columns_and_its_absence_is_no_zero(reward):
    rows = [{"answer": "2 + 3 = 5\n#### 0"}, {"expected_answer": 0}, {"reward_model": {"ground_truth": "0"}}]
    assert [reward("Answer: 0", row) for row in rows] == [1, 1, 1]
    with pytest.raises(KeyError, match="output_key"):
        reward("Answer: 0", {"target": "0"})


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("<think>6 * 7\nis it</think>\n<answer> 42 </answer>", (1, 1, 1)),
        ("<think>hm</think>\n<answer>4.5</answer>", (0, 1, 0)),
        ("<think>hm</think>\n<answer>1</answer><answer>42</answer>", (1, 0, 1)),
        ("<think>hm</think>\n<answer>7</answer> Done.", (0, 0, 1)),
        ("42", (1, 0, 1)),
    ],
)
def test_a_tagged_answer_is_scored_in_three_parts(text, wanted):
    parts = nemo_rl.rewards.tagged_answer(text, {"answer": "6 * 7 = 42\n#### 42"})
    assert parts == dict(zip(("correctness", "format", "integer"), wanted, strict=True))
