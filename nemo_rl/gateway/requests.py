"""What the gateway accepts. A parameter that it cannot honour is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from nemo_rl.gateway.constraints import ResponseFormat, ToolChoice
from nemo_rl.types import Json

type Items[T] = Annotated[list[T], FailFast()]  # An error for each of a million items would stall every rollout.

# Parameters that are accepted with any value, and those that are accepted only with the value that changes nothing.
_NO_EFFECT = frozenset(
    {"return_tokens_as_token_ids", "return_token_ids", "user", "safety_identifier", "service_tier", "verbosity"}
    | {"prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"max_tool_calls"}  # It limits only OpenAI's built-in tools.
)
_NEUTRAL_VALUES: dict[str, Any] = {
    "top_logprobs": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "min_tokens": 0,
    "modalities": ["text"],
    "include_stop_str_in_output": False,
    "add_special_tokens": False,
    "skip_special_tokens": True,
    "ignore_eos": False,
    "stop_token_ids": [],
    "suffix": "",
    "functions": [],
    "function_call": "none",
}


class InvalidRequestError(Exception):
    """The gateway cannot serve a request as it stands. The client gets a 400."""


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "".join(part["text"] for part in content)


type Text = Annotated[str, BeforeValidator(_as_text)]  # also as a list of parts


class Function(BaseModel):
    name: str
    arguments: str | Json = "{}"

    @property
    def parsed_arguments(self) -> Any:
        """The arguments as an object. The wire has them as text, which stays text if it is not JSON."""
        if not isinstance(self.arguments, str):
            return self.arguments
        try:
            return json.loads(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments


class Call(BaseModel):
    id: str | None = None
    function: Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    prompt_token_ids: Items[StrictInt] | None = None
    generation_token_ids: Items[StrictInt] | None = None

    @property
    def thought(self) -> str | None:
        return self.reasoning_content or self.reasoning

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def is_prefill(self) -> bool:
        """Whether the model should continue this message if it is the last. One that the model wrote is finished."""
        return self.role == "assistant" and not self.tool_calls and not self.generation_token_ids


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Options(BaseModel):
    """What a request to any of the APIs may have. A field that is null is taken as left out."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: bool = False  # Only the Responses API has anything to store.
    seed: int | None = None
    metadata: Json = {}
    # Checked, but the run's own values are used: the trainer mirrors those.
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None and key not in _NO_EFFECT}
        for key, neutral in _NEUTRAL_VALUES.items():
            if given.pop(key, neutral) != neutral:
                raise ValueError(f"{key}: only {neutral!r} is supported")
        return given


class CompletionOptions(Options):
    """What the two completions APIs share."""

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    stop: Items[Annotated[str, Field(min_length=1)]] = Field([], max_length=64)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class ChatRequest(CompletionOptions):
    messages: Items[Message] = Field(min_length=1)
    tools: Items[Json] = []
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    reasoning_effort: str | None = None  # a variable of the template, which most do not read
    chat_template_kwargs: Json = {}
    add_generation_prompt: Literal[True] | None = None  # If set, a last assistant message is not continued.

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_old_prompt_ids(cls, messages: Any) -> Any:
        """Keep only the last reply's prompt ids. Gym sends those of every turn, which is quadratic in the turns."""
        if not isinstance(messages, list) or dict not in map(type, messages):
            return messages
        replies = [i for i, each in enumerate(messages) if isinstance(each, dict) and each.get("generation_token_ids")]
        kept = list(messages)
        for index in replies[:-1]:
            kept[index] = messages[index] | {"prompt_token_ids": None}
        return kept

    @field_validator("tools")
    @classmethod
    def _functions_only(cls, tools: list[Json]) -> list[Json]:
        for tool in tools:
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError('a tool must be {"type": "function", "function": {"name": ...}}')
        return tools

    @model_validator(mode="after")
    def _choice_of_declared_tools(self) -> Self:
        declared = {tool["function"]["name"] for tool in self.tools}
        if not declared.issuperset(self.tool_choice.names or ()):
            raise ValueError("tool_choice: it names a tool that is not in `tools`")
        if self.tool_choice.mode == "required" and not self.callable_functions:
            raise ValueError("tool_choice: there is no tool to call")
        return self

    @model_validator(mode="after")
    def _effort_as_variable(self) -> Self:
        if self.reasoning_effort:
            self.chat_template_kwargs = {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        return self

    @property
    def callable_functions(self) -> list[Json]:
        return [tool["function"] for tool in self.tools if self.tool_choice.allows(tool["function"]["name"])]

    @property
    def callable_tools(self) -> dict[str, Json]:
        """The schema of each tool that the reply may call, by its name."""
        return {function["name"]: function.get("parameters") or {} for function in self.callable_functions}


def read_request(body: Any) -> ChatRequest:
    return read_as(ChatRequest, body)


def read_as[R: Options](kind: type[R], body: Any) -> R:
    """Validate a request's body. The error names the first few fields that are wrong."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            field = ".".join(map(str, problem["loc"])) or "request"
            problems.append(f"{field:.200}: {problem['msg']:.300}")
        raise InvalidRequestError("; ".join(problems)) from None
