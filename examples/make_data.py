"""Writes the files in `examples/data/`. No validation problem is among the training problems."""

import json
import random
from itertools import combinations
from pathlib import Path

KINDS = """animal bird city colour country dance drink fish flower fruit game insect instrument language metal month
mountain ocean planet river shape spice sport tool tree vegetable vehicle weekday season profession dessert gemstone"""


def largest(numbers: tuple[int, ...]) -> dict[str, object]:
    """For Gym's `mcqa` server, which takes the reply's last number as its choice; `answer` is for `env=python`."""
    first, second, third = numbers
    return {
        "prompt": f"Which is the largest: {first}, {second} or {third}?",
        "answer": max(numbers),
        "options": [{letter: str(number)} for letter, number in zip("ABC", numbers, strict=True)],
        "expected_answer": "ABC"[numbers.index(max(numbers))],
        "template_metadata": {"output_regex": r"(\d+)"},
    }


def running_max(numbers: tuple[int, ...]) -> dict[str, object]:
    """For `examples/gym/`."""
    return {"prompt": f"Which is the largest: {numbers[0]} or {numbers[1]}?", "numbers": numbers}


def counter(start: int, first: int, second: int) -> dict[str, object]:
    """For Gym's `example_session_state_mgmt` server, whose two tools change and read a counter."""
    schemas = {"increment_counter": {"count": {"type": "integer"}}, "get_counter_value": {}}
    tools = [
        {"type": "function", "name": name, "strict": True, "parameters": {"type": "object", "properties": properties}}
        for name, properties in schemas.items()
    ]
    return {
        "responses_create_params": {"input": f"Raise the counter to {first + second} + {start}.", "tools": tools},
        "initial_count": start + first,
        "expected_count": start + first + second,
    }


def write(name: str, rows: list[dict[str, object]]) -> None:
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (Path(__file__).parent / "data" / f"{name}.jsonl").write_text("".join(lines))


def main() -> None:
    draw = random.Random(0)
    triples = [tuple(draw.sample(range(10, 100), 3)) for _ in range(700)]
    distinct = list({frozenset(triple): triple for triple in triples}.values())
    write("largest_validation", [largest(triple) for triple in distinct[:128]])
    write("largest_train", [largest(triple) for triple in distinct[128:640]])
    write("running_max_validation", [running_max(triple) for triple in distinct[:64]])
    write("running_max_train", [running_max(triple) for triple in distinct[128:384]])
    write("counter_train", [counter(*triple) for triple in distinct[128:256]])

    write("things", [{"prompt": f"Name one {kind}."} for kind in KINDS.split()])  # No single answer is right.

    digits = draw.sample(list(combinations(range(10), 3)), 120)
    shuffled = [tuple(draw.sample(triple, 3)) for triple in digits]
    write("largest_digit_validation", [largest(triple) for triple in shuffled[:24]])
    write("largest_digit_train", [largest(triple) for triple in shuffled[24:]])


if __name__ == "__main__":
    main()
