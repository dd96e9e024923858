"""The work that the trainers are timed on: groups of 8, temperature 1, one update a step, no KL term."""

import json
import zlib
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
WARM_UP_STEPS = 2
LEARNING_RATE = 1e-9  # With a real one, the lengths of replies would drift.
AGENT_TURNS = 8
TOOL_RESULT_TOKENS = 500


@dataclass(frozen=True)
class Workload:
    prompts: int
    worked_examples: int
    max_new_tokens: int
    context: int

    def rows(self, gsm8k: Path, count: int) -> list[dict[str, object]]:
        """Returns `count` prompts. Each uses up its own stretch of the file, so that no two share a prefix."""
        problems = cycle(map(json.loads, gsm8k.read_text().splitlines()))
        rows: list[dict[str, object]] = []
        for _ in range(count):
            examples = islice(problems, self.worked_examples)
            parts = [f"Question: {example['question']}\nAnswer: {example['answer']}" for example in examples]
            parts.append(f"Question: {next(problems)['question']}")
            rows.append({"prompt": [{"role": "user", "content": "\n\n".join(parts)}]})
        return rows


WORKLOADS = {
    "short": Workload(prompts=64, worked_examples=0, max_new_tokens=256, context=1024),
    "long": Workload(prompts=32, worked_examples=8, max_new_tokens=128, context=3072),
    "reasoning": Workload(prompts=32, worked_examples=0, max_new_tokens=4096, context=4608),  # for `reasoner`
    "agent": Workload(prompts=8, worked_examples=0, max_new_tokens=128, context=4608),
    "cpu": Workload(prompts=4, worked_examples=0, max_new_tokens=32, context=512),
}


def noise(text: str, row: object = None) -> float:
    """A reward with nothing to learn: every group has a spread, so none is skipped, and lengths do not drift."""
    return zlib.crc32(text.encode()) % 1000 / 1000
