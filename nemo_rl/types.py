"""The records that pass between the stages of a step."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.config.schema import Config, EnvConfig, GenerationConfig
from nemo_rl.errors import ComponentError, RolloutError

type Ints = NDArray[np.signedinteger]
type Floats = NDArray[np.float32]
type Routes = NDArray[np.int16]  # [tokens, decoder layers, top k] the experts chosen; 0 in a dense layer; -1 if unknown
type TokenMask = bytes  # the tokens that a grammar allowed: a bit for each, lowest first, compressed with zlib
type TokenMasks = NDArray[np.object_]  # a TokenMask for each position; None where every token was allowed
type Faults = Mapping[str, tuple[bool, ...]]  # by metric: whether the episode has that fault, or each turn
type Json = dict[str, Any]
type Status = Literal["ok", "truncated", "failed", "filtered"]
type LeftOut = Literal["masked", "truncated", "drift", "equal_rewards", "too_few_episodes", "no_room"]
type Phase = Literal["train", "validation"]


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part, so that no two samples share randomness."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Prompt:
    row: int  # index among the data's rows
    data: Json  # the row as it was written
    params: Json  # what to ask, as Responses API parameters: `input`, and perhaps `tools`
    where: str = ""  # the row's file and line, for messages
    dataset: str = ""  # the name of the dataset that it comes from
    env: EnvConfig | None = None  # the run's `env`, as it is for that dataset
    columns: Collection[str] = field(default=(), compare=False)  # of all that dataset's rows
    has_output_key: bool = False  # Its `answer` is from the column that the user has named.


@dataclass(frozen=True)
class SamplerState:
    """How far a run is through its data. A turn counts the rows of one dataset, over all the passes."""

    places: int  # in the steps so far; a group that replaces another takes no new one
    turns: Sequence[int]  # the next turn of each weighted dataset; without weights, of all of them joined
    pending: Sequence[tuple[int, int]]  # the dataset and the turn of each pending group
    curriculum: str = ""


@dataclass(frozen=True)
class TrainingState:
    """How far the run had come when a rollout started."""

    step: int = 0  # the steps trained
    planned_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Rollout:
    """One attempt at one sample of a prompt."""

    prompt: Prompt
    group: int  # the rollouts of a group share an engine replica
    seed: int
    for_training: bool = True
    group_size: int = 1  # how many samples of the prompt are played together
    state: TrainingState = TrainingState()


@dataclass(frozen=True)
class StopStrings:
    """A reply ends with the token that completes one of these texts."""

    texts: tuple[str, ...]
    visible_ids: tuple[int, ...] = ()  # the special tokens that count as text; the others are skipped


@dataclass(frozen=True)
class Distribution:
    """What tokens are drawn from. A temperature of 0 takes the likeliest, and reports the model's own logprob of it."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @classmethod
    def of_training(cls, config: GenerationConfig) -> Self:
        return cls(config.temperature, config.top_p, config.top_k)

    @classmethod
    def of_validation(cls, config: GenerationConfig) -> Self:
        temperature = config.temperature if config.val_temperature is None else config.val_temperature
        top_k = config.top_k if config.val_top_k is None else config.val_top_k
        return cls(temperature, config.val_top_p or config.top_p, top_k if top_k and top_k > 0 else None)


@dataclass(frozen=True)
class GenerationRequest:
    prompt_ids: list[int]
    max_tokens: int
    seed: int
    group: int = 0
    routes_from: int | None = None  # the first token of the prompt whose routes are wanted; None for no routes
    stop: StopStrings | None = None
    grammar: str | None = None  # that the reply must follow, in llguidance's Lark
    distribution: Distribution | None = None  # None for training's


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # with the stop token, if one was sampled
    logprobs: list[float]  # under the distribution that was sampled from
    # Of the prompt from `routes_from` on, and of the reply but for its last token, which never entered the model.
    routes: Routes | None = field(default=None, compare=False)
    masks: list[TokenMask] = field(default_factory=list)  # one for each token, if the request had a grammar


@dataclass(frozen=True)
class Turn:
    """One call of the model."""

    prompt_ids: list[int]
    generation: Generation
    routes: tuple[Routes, ...] = field(default=(), compare=False)  # end to end, those of all its tokens but the last


@dataclass(frozen=True)
class OutputItem:
    """One item of a Gym agent's output: a message, reasoning, a tool call or a tool's result."""

    content: str | None = None  # a message's text
    reasoning: str | None = None
    is_call: bool = False
    ends_turn: bool = False  # it is the last item of a model call


@dataclass(frozen=True)
class Outcome:
    """What an environment reports of a rollout."""

    turns: list[Turn]
    reward: float
    truncated: bool = False
    masked: bool = False  # the environment asks that this sample not be trained
    agent: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    items: tuple[OutputItem, ...] = ()  # from Gym only
    rewards: Mapping[str, float] = field(default_factory=dict)  # the reward's named parts, unweighted
    info: Json = field(default_factory=dict)  # whatever else the verifier returned
    # The parts that add up to the reward, each with the name of the function in a list that gave it, or else its own.
    summed: Mapping[str, str] = field(default_factory=dict)
    text: str | None = None  # of the last reply
    score_group: "GroupScorer | None" = field(default=None, compare=False)  # if the reward is not whole without it


# Finishes the rewards of all the outcomes of one group. It gives each its error, or raises one for all of them.
type GroupScorer = Callable[[Sequence[Outcome]], Awaitable[list[Outcome | RolloutError]]]


@dataclass(frozen=True, eq=False)
class Segment:
    """One context, and the tokens that were sampled in it. The first three arrays are equally long."""

    token_ids: Ints
    sampled: NDArray[np.bool_]
    logprobs: Floats  # the sampler's; 0 where not sampled
    routes: Routes | None = None  # of all its tokens but the last, under router replay
    masks: TokenMasks | None = None  # as long as `token_ids`, if any token was sampled under a grammar


@dataclass(frozen=True)
class TurnAdvantage:
    """The advantage that the tokens `start:end` of an episode's segment have in place of the episode's."""

    segment: int
    start: int
    end: int
    advantage: float


@dataclass(frozen=True, eq=False)
class Episode:
    status: Status
    segments: tuple[Segment, ...] = ()
    reward: float | None = None  # after penalties, scaling and shaping
    env_reward: float | None = None  # as the environment gave it
    advantage: float | None = None  # None: not part of the loss
    turns: int = 0
    agent: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    left_out: LeftOut | None = None  # why it is not part of the loss, although it has not failed
    turn_advantages: tuple[TurnAdvantage, ...] = ()  # of its malformed turns
    faults: Faults = field(default_factory=dict)
    rewards: Mapping[str, float] = field(default_factory=dict)  # as in `Outcome`
    part_weights: Mapping[str, float] = field(default_factory=dict)  # of the parts that add up to `env_reward`
    info: Json = field(default_factory=dict)  # as in `Outcome`
    text: str | None = None  # of the last reply

    @property
    def has_advantage(self) -> bool:
        """Whether it is part of the loss, with an advantage other than 0 for itself or for one of its turns."""
        if self.advantage is None:
            return False
        return self.advantage != 0 or any(turn.advantage for turn in self.turn_advantages)

    @property
    def usable(self) -> bool:
        return self.status in ("ok", "truncated")

    @property
    def num_sampled(self) -> int:
        return sum(int(np.count_nonzero(segment.sampled)) for segment in self.segments)


@dataclass(frozen=True, eq=False)
class Group:
    id: int  # how many rows were drawn before this one
    row: int
    version: int  # the steps trained when it started
    episodes: tuple[Episode, ...]
    dataset: str = ""  # its prompt's


class MostlyFailedError(ComponentError):
    """Most rollouts of a step or of a validation failed. It carries their groups to the run's log."""

    def __init__(self, message: str, phase: Phase, step: int, groups: Sequence[Group]) -> None:
        super().__init__("environment", message)
        self.phase = phase
        self.step = step
        self.groups = groups

    def __reduce__(self) -> tuple[type[ComponentError], tuple[str, str]]:
        return ComponentError, (self.component, self.message)  # Another process has no use for the groups.


@dataclass(frozen=True)
class TargetRun:
    """Consecutive targets of one episode, which consecutive tokens of a micro-batch predict."""

    source: int  # the first of those tokens
    length: int
    episode: int  # from 0 to E-1
    advantage: float
    weight: float  # each target's share of the update's loss


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """T packed tokens in S spans, and N targets from E episodes.

    A span attends to itself causally, and to the whole of its prefix span, of that one's prefix, and so on.
    What follows from spans and runs is spelled out only on the rank, so the driver sends 12 bytes for a token.
    """

    token_ids: Ints  # [T]
    span_lengths: Ints  # [S]
    span_prefixes: Ints  # [S] the index of an earlier span, or -1
    last_spans: Ints  # for each sequence, the span that it ends with
    runs: tuple[TargetRun, ...]
    targets: Ints  # [N] token ids
    gen_logprobs: Floats  # [N] the sampler's
    prev_logprobs: Floats | None = None  # [N] the trainer's before this step; None if it has not moved since
    ref_logprobs: Floats | None = None  # [N] the reference model's
    routes: Routes | None = None  # [T, layers, top k] the sampler's experts; a token with -1 throughout routes freely
    masks: TokenMasks | None = None  # [N] the tokens that each target was sampled among
    token_advantages: Floats | None = None  # [N] in place of the runs', where each target has its own

    @property
    def span_ends(self) -> Ints:
        """[S] The length of each span with all its prefixes."""
        ends: list[int] = []
        for length, prefix in zip(self.span_lengths.tolist(), self.span_prefixes.tolist(), strict=True):
            ends.append(length + (ends[prefix] if prefix >= 0 else 0))
        return np.array(ends)

    @property
    def positions(self) -> Ints:
        """[T]"""
        shifts = self.span_ends - self.span_lengths.cumsum()
        return np.arange(len(self.token_ids)) + shifts.repeat(self.span_lengths)

    @property
    def sources(self) -> Ints:
        """[N] The token whose hidden state predicts each target."""
        sources = [np.arange(run.source, run.source + run.length) for run in self.runs]
        return np.concatenate([np.zeros(0, np.int64), *sources])

    @property
    def episodes(self) -> Ints:
        return self._by_target([run.episode for run in self.runs], np.int64)

    @property
    def advantages(self) -> Floats:
        if self.token_advantages is not None:
            return self.token_advantages
        return self._by_target([run.advantage for run in self.runs], np.float32)

    @property
    def weights(self) -> Floats:
        return self._by_target([run.weight for run in self.runs], np.float32)

    def _by_target[T: np.generic](self, by_run: Sequence[float], dtype: type[T]) -> NDArray[T]:
        return np.array(by_run, dtype).repeat(np.array([run.length for run in self.runs], np.int64))


@dataclass(frozen=True)
class UpdateResult:
    sums: Mapping[str, float]  # the loss, and diagnostics summed over targets
    grad_norm: float  # before clipping; if it is not finite, the weights were left alone
    peak_bytes: int = 0  # of GPU memory, on any one rank


@dataclass(frozen=True)
class Divisible:
    """The counts in a model that parallel ranks divide among them. A count is 0 if the model has no such part."""

    attention_heads: int = 0
    kv_heads: int = 0
    mamba_heads: int = 0
    mamba_groups: int = 0
    feed_forward_width: int = 0  # the greatest common divisor of the dense layers' and the shared experts' widths
    experts: int = 0  # in a layer
    expert_width: int = 0


@dataclass(frozen=True)
class ModelInfo:
    """What the driver knows of the model without loading its weights."""

    path: str  # a local folder
    fingerprint: str  # of its weight files
    family: str  # Hugging Face's `model_type`; of a multimodal model, its text half's
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    weight_shapes: Mapping[str, tuple[int, ...]]  # of what engines load, by name in a checkpoint; tied weights once
    plain_reason: str | None  # why sequences cannot share a prompt, if they cannot
    windows: tuple[int | None, ...]  # each layer's sliding window, if it has one within the context
    hidden_size: int
    intermediate_size: int
    kv_size: int  # key width per layer, over all its heads
    engine_overrides: Json = field(default_factory=dict)  # of its config, for vLLM
    divisible: Divisible = Divisible()
    experts_per_token: int = 0
    state_size: int = 0  # the numbers that a recurrent layer keeps of a sequence, for each of its channels
    tokenizer_path: str = ""  # a local folder
    vllm_v2: bool = False  # as its family says

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def has_experts(self) -> bool:
        return any(".experts." in name for name in self.weight_shapes)

    @property
    def num_parameters(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.weight_shapes.values())

    def layers_with(self, module: str) -> set[int]:
        """Return the numbers of the layers that have a module whose name matches the pattern `module`."""
        pattern = re.compile(rf"layers\.(\d+)\.(?:\w+\.)?{module}")
        return {int(found[1]) for name in self.weight_shapes if (found := pattern.search(name))}


@dataclass(frozen=True)
class PolicySpec:
    """What a training rank is told."""

    config: Config
    model: ModelInfo
    device: str
    precision: str
    rank: int = 0
    world_size: int = 1
    memory_bytes: int | None = None  # a cap on its GPU memory
    address: str = "127.0.0.1"  # of its node
    stays_on_gpu: bool = False  # while the engines have their turn, it gives up only its gradients
    saves_in_background: bool = True  # False if its host has no room for a snapshot
    kept_targets: int = 0  # of a micro-batch, whose logits its GPU has room to keep for the backward pass

    @property
    def compiled(self) -> bool:
        wanted = self.config.policy.compile
        return self.device == "cuda" if wanted is None else wanted

    @property
    def has_reference(self) -> bool:
        return self.config.loss_fn.reference_policy_kl_penalty > 0

    @property
    def origin(self) -> Path | None:
        """The checkpoint of an earlier stage that the run started from."""
        written = self.config.checkpointing.resume_from
        return Path(written) if written else None


@dataclass(frozen=True)
class EngineSpec:
    """What an engine replica is told."""

    config: Config
    model: ModelInfo
    device: str
    precision: str
    max_sequences: int = 64
    kv_bytes: int = 0
    memory_share: float = 0.0  # of its GPU
    sleeps: bool = False
