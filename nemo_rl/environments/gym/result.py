"""Reads the result of a Gym agent's `/run`."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_rl.environments.scores import is_metric, require_finite
from nemo_rl.errors import RolloutError
from nemo_rl.types import Generation, Outcome, OutputItem, Turn

type _Id = Annotated[int, Field(ge=0, lt=2**31)]


class _Item(BaseModel):
    """An output item. The ids of a model call sit on the last item that it produced."""

    type: str = "message"
    role: str | None = None
    content: Any = None
    summary: Any = None
    prompt_token_ids: list[_Id] | None = None
    generation_token_ids: list[_Id] | None = None
    generation_log_probs: list[float] | None = None

    @property
    def from_model(self) -> bool:
        """Whether the model wrote something here. After an overflow, Gym adds an empty message."""
        if self.type != "message":
            return self.type in ("function_call", "reasoning")
        if self.role not in (None, "assistant"):
            return False
        parts = self.content if isinstance(self.content, list) else [self.content]
        return any(part.get("text") if isinstance(part, dict) else part for part in parts)

    def as_output(self) -> OutputItem:
        summaries = _texts(self.summary) if self.type == "reasoning" else []
        contents = _texts(self.content)
        return OutputItem(
            content="".join(contents) if contents else None,
            reasoning=summaries[0] if summaries else None,
            is_call=self.type == "function_call",
            ends_turn=bool(self.generation_token_ids),
        )


class _Response(BaseModel):
    output: list[_Item]
    incomplete_details: Any = None


class _Result(BaseModel):
    model_config = ConfigDict(extra="allow")

    reward: float
    response: _Response
    mask_sample: bool | None = None
    instance_config: Any = None  # Gym 0.4.0's agents put `mask_sample` here.


def read_result(body: Any, agent: str, truncated: bool) -> Outcome:
    """Turns an agent's answer into an outcome. `truncated` says whether the gateway cut a reply short."""
    try:
        result = _Result.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise RolloutError(f"{agent}'s result is unusable: {field}: {problem['msg']}") from None
    extra = result.model_extra or {}
    instance = result.instance_config if isinstance(result.instance_config, dict) else {}
    parts = _read_parts(extra.get("reward_components"))
    left_out = ["responses_create_params", *(["reward_components"] if parts else [])]
    # Otherwise the verifier combines them in a way of its own, and they are only logged.
    parts_add_up = math.isclose(sum(parts.values()), result.reward, rel_tol=1e-6, abs_tol=1e-6)
    return Outcome(
        turns=_read_turns(result.response.output, agent),
        reward=result.reward,
        truncated=truncated or bool(result.response.incomplete_details) or extra.get("truncated") is True,
        masked=bool(result.mask_sample or instance.get("mask_sample")),
        agent=agent,
        metrics={name: float(value) for name, value in extra.items() if is_metric(value)},
        items=tuple(item.as_output() for item in result.response.output),
        rewards=parts,
        summed={name: name for name in parts} if parts_add_up else {},
        info={name: value for name, value in extra.items() if name not in left_out},
    )


def _read_parts(components: Any) -> dict[str, float]:
    """Reads `reward_components`, if it is a mapping of names to numbers. Anything else is only kept as information."""
    if not (isinstance(components, dict) and all(isinstance(each, int | float | None) for each in components.values())):
        return {}
    parts = {name: value for name, value in components.items() if value is not None}
    for name, value in parts.items():
        require_finite(name, value)
    return {name: float(value) for name, value in parts.items()}


def _read_turns(items: list[_Item], agent: str) -> list[Turn]:
    turns = []
    text_lacks_ids = False
    for item in items:
        if item.generation_token_ids:
            reply = Generation(item.generation_token_ids, item.generation_log_probs or [])
            turns.append(Turn(item.prompt_token_ids or [], reply))
            text_lacks_ids = False
        elif item.from_model:
            text_lacks_ids = True
    if text_lacks_ids:
        raise RolloutError(
            f"{agent}'s result has text but no token ids. Gym's model server needs return_token_id_information: true, "
            "as in vllm_model_for_training.yaml, and the agent must pass its output items on whole"
        )
    return turns


def _texts(content: Any) -> list[str]:
    """Returns the texts of a field that is a string or a list of parts."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return [text for text in texts if isinstance(text, str)]
