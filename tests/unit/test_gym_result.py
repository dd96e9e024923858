import pytest

from nemo_rl.environments.gym.result import read_result
from nemo_rl.errors import RolloutError
from nemo_rl.rollout.segments import to_segments
from nemo_rl.types import Generation, Turn

FIRST = {"prompt_token_ids": [7, 8], "generation_token_ids": [30, 2], "generation_log_probs": [-0.5, -0.25]}
SECOND = {"prompt_token_ids": [7, 8, 30, 2, 9], "generation_token_ids": [31], "generation_log_probs": [-1.0]}
CALL = {"type": "function_call", "name": "add", "call_id": "c", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "2"}
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}


def message(text, role="assistant"):
    return {"type": "message", "role": role, "content": [{"type": "output_text", "text": text}]}


def read(*output, incomplete=None, truncated=False, **fields):
    body = {"reward": 1.0, "response": {"output": list(output), "incomplete_details": incomplete}, **fields}
    return read_result(body, "adder", truncated)


@pytest.mark.parametrize("last", [CALL, THOUGHT, message("so"), message("")])
def test_each_model_call_is_read_from_its_last_item(last):
    outcome = read(THOUGHT, CALL, last | FIRST, RESULT, message("two") | SECOND, message("thanks", "user"))
    assert (outcome.reward, outcome.agent, outcome.truncated, outcome.masked) == (1.0, "adder", False, False)
    (segment,) = to_segments(outcome.turns)
    assert segment.token_ids.tolist() == [7, 8, 30, 2, 9, 31]
    assert segment.sampled.tolist() == [False, False, True, True, False, True]
    assert segment.logprobs.tolist() == [0, 0, -0.5, -0.25, 0, -1]


@pytest.mark.parametrize("empty", [message(""), {"role": "assistant", "content": None}, {"content": []}])
def test_an_overflow_keeps_its_reward_and_the_turns_before_it(empty):
    incomplete = {"reason": "max_output_tokens"}
    at_once, later = read(empty, incomplete=incomplete), read(CALL | FIRST, RESULT, empty, incomplete=incomplete)
    assert (at_once.turns, at_once.truncated, at_once.reward) == ([], True, 1.0)
    assert (later.turns, later.truncated) == ([Turn([7, 8], Generation([30, 2], [-0.5, -0.25]))], True)


def test_a_truncation_that_only_the_gateway_saw_counts():
    assert read(message("so") | FIRST, truncated=True).truncated


@pytest.mark.parametrize("before", [[], [CALL | FIRST, RESULT]])
@pytest.mark.parametrize("item", [message("two"), {"role": "assistant", "content": "two"}, CALL, THOUGHT])
def test_text_without_ids_is_an_error_that_names_the_setting(before, item):
    with pytest.raises(RolloutError, match=r"adder.*no token ids.*return_token_id_information"):
        read(*before, item)


def test_an_echo_of_the_datasets_own_turns_is_not_a_model_call():
    assert len(read(message("1+1?", "user"), message("2"), message("2+2?", "user"), message("4") | FIRST).turns) == 1


@pytest.mark.parametrize(
    ("fields", "masked"),
    [
        ({"mask_sample": True}, True),
        ({"instance_config": {"mask_sample": True}}, True),
        ({"mask_sample": False, "instance_config": {"mask_sample": True}}, True),
        ({"mask_sample": None, "instance_config": None}, False),
        ({"mask_sample": False, "instance_config": {"mask_sample": False}}, False),
        ({"instance_config": "a column of the row"}, False),
    ],
)
def test_mask_sample_is_read_in_both_places(fields, masked):
    assert read(message("so") | FIRST, **fields).masked is masked


@pytest.mark.parametrize("reward", [{}, {"reward": None}, {"reward": "good"}, {"reward": [1]}])
def test_a_missing_reward_is_an_error_and_never_zero(reward):
    with pytest.raises(RolloutError, match=r"adder.*reward"):
        read_result({"response": {"output": []}, **reward}, "adder", False)


@pytest.mark.parametrize("body", [None, "error", [], {"reward": 1}, {"reward": 1, "response": {"output": [3]}}])
def test_a_result_of_another_shape_fails_only_its_rollout(body):
    with pytest.raises(RolloutError, match="adder's result is unusable"):
        read_result(body, "adder", False)


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_token_ids": None},
        {"prompt_token_ids": [2**64]},
        {"generation_token_ids": [30, -1]},
        {"generation_log_probs": None},
        {"generation_log_probs": [-0.5]},
        {"generation_log_probs": [-0.5, None]},
        {"generation_log_probs": [-0.5, float("-inf")]},
    ],
)
def test_damaged_ids_or_logprobs_never_reach_training(change):
    with pytest.raises(RolloutError):
        to_segments(read(message("so") | FIRST | change).turns)


def test_only_finite_numbers_become_metrics():
    outcome = read(steps=3, correct=True, note="x", parts=[1], nan=float("nan"), huge=10**400, mask_sample=False)
    assert outcome.metrics == {"steps": 3.0, "correct": 1.0}


def test_reward_components_are_parts_that_count_only_if_they_add_up_to_the_reward():
    whole = read(
        CALL | FIRST, reward_components={"a": 0.25, "b": 0.75, "c": None}, why="so", responses_create_params={}
    )
    assert (whole.rewards, list(whole.summed), whole.info) == ({"a": 0.25, "b": 0.75}, ["a", "b"], {"why": "so"})
    gated = read(CALL | FIRST, reward_components={"a": 1, "b": 1})
    assert (gated.reward, gated.rewards, gated.summed) == (1, {"a": 1, "b": 1}, {})
    other = read(CALL | FIRST, reward_components=["a"])
    assert (other.rewards, other.info) == ({}, {"reward_components": ["a"]})
    with pytest.raises(RolloutError, match="the reward's part b is nan"):
        read(CALL | FIRST, reward_components={"a": 1, "b": float("nan")})
