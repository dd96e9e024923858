"""The agent of the `agent` workload. It reads a long tool result each turn, and its thinking is dropped."""

import random
from typing import Any

from workloads import AGENT_TURNS, TOOL_RESULT_TOKENS, noise

_WORDS = ("the", "of", "and", "to", "in", "is", "for", "on", "with", "as")  # one token each


async def play(client: Any, row: dict[str, Any]) -> float:
    messages = list(row["prompt"])
    for _ in range(AGENT_TURNS):
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content
        result = " ".join(random.Random(reply).choices(_WORDS, k=TOOL_RESULT_TOKENS))
        messages += [{"role": "assistant", "content": "I call the tool."}, {"role": "user", "content": result}]
    return noise(reply or "")
