"""The rewards of docs/tutorial.md. In a list of rewards, a function's name is its part's name."""

import json
import re
from typing import Any

from openai import AsyncOpenAI

VERDICT = {
    "type": "object",
    "properties": {"right": {"type": "boolean"}},
    "required": ["right"],
    "additionalProperties": False,
}


def correct(text: str, row: dict[str, Any]) -> float:
    """1 if the last number in the reply is the row's answer."""
    return float(re.findall(r"\d+", text)[-1:] == [str(row["answer"])])


def brief(text: str, row: dict[str, Any]) -> float:
    """1 for a single word, and less for each further one. An empty reply earns nothing."""
    words = len(text.split())
    return 1 / words if words else 0.0


async def judged(text: str, row: dict[str, Any], judge: AsyncOpenAI) -> dict[str, Any]:
    """1 if the judge accepts the reply. What it said is kept in the rollout record."""
    question = f"Task: {row['prompt']}\nAnswer: {text}\nIs the answer right?"
    response = await judge.chat.completions.create(
        model="judge",
        messages=[{"role": "user", "content": question}],
        response_format={"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT, "strict": True}},
    )
    verdict = response.choices[0].message.content or ""
    return {"reward": float(json.loads(verdict)["right"]), "verdict": verdict}
