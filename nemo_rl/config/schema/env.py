"""`env`: where rewards come from."""

from typing import Annotated, Any, Literal

from pydantic import Field

from nemo_rl.config.schema.base import Count, Positive, Section, Text

Marker = Annotated[str, Field(min_length=1)]


class SandboxConfig(Section):
    url: str | None = None
    """An OpenSandbox server. With it, Gym runs in a sandbox that the run creates and deletes."""
    api_key: Text | None = None
    """That server's key."""
    image: str | None = None
    """An image with `nemo-rl` on its PATH, and the files that Gym's config names."""
    resources: dict[str, Text] = {"cpu": "4", "memory": "8Gi"}
    """The sandbox's limits, as OpenSandbox names them."""


class EffortLevelsConfig(Section):
    low_string: str = ""
    """A row whose last user message contains this asks for a short answer."""
    low_weight: float = 0.0
    """How much such a row's reward grows as its last turn gets shorter; 0 turns this off."""
    low_penalty: float = 1.0
    """Scales what is taken off for a last turn longer than `low_ub`."""
    low_ub: Count = 64000
    """The length, in tokens, that earns neither."""

    @property
    def enabled(self) -> bool:
        return self.low_weight > 0 and bool(self.low_string)


class NemoGymConfig(Section):
    config_paths: list[str] = []
    """Gym's config files, as in Gym. The policy's model server is added if they have none."""
    overrides: dict[str, Any] = {}
    """Any of Gym's own config: judges, keys, `max_steps`."""
    root: str = "."
    """The folder that holds your own `resources_servers/` and `responses_api_agents/`."""
    version: Text = "0.4.0"
    """A release, a folder, or a git URL with its commit."""
    venv: str | None = None
    """A ready-made environment for Gym and its servers; nothing is installed."""
    url: str | None = None
    """The head server of a Gym that is already running; or, with `token`, a `nemo-rl gym-host`."""
    token: Text | None = None
    """The secret that a `nemo-rl gym-host` and its trainer share."""
    num_copies: Count | None = None
    """Processes for each server; a rollout stays with one of each. Null copies only those known to be stateless."""
    startup_timeout_s: Positive = 600.0
    """How long its servers may take to come up, installs aside; also, how long a host and its trainer wait to meet."""
    heartbeat_timeout_s: Positive = 60.0
    """A host and its trainer give each other up after a silence this long."""
    thinking_tags: list[Marker] = Field(["<think>", "</think>"], min_length=2, max_length=2)
    """What opens and what closes a thought, for the penalties on malformed thinking."""
    invalid_tool_call_patterns: list[Marker] = ["<tool_call>", "</tool_call>", "<function_call>", "</function_call>"]
    """Text that is left in a reply only if a tool call could not be read."""
    effort_levels: EffortLevelsConfig = EffortLevelsConfig()
    sandbox: SandboxConfig = SandboxConfig()

    @property
    def heartbeat_interval_s(self) -> float:
        return min(1.0, self.heartbeat_timeout_s / 10)


class EnvConfig(Section):
    name: Literal["python", "nemo_gym"] = "python"
    """Set by `env=python` or `env=nemo_gym`."""
    reward: str | list[str] = "nemo_rl.rewards:math_answer"
    """`FILE.py:FUNCTION` or `module:function`, or a list of them. Each is `(text, row)`, or in TRL's or verl's form."""
    reward_weights: dict[Text, float] = {}
    """The weight of each part of the reward, by its name; 1 if left out."""
    agent: str | None = None
    """In place of `reward`: a function that plays the whole rollout, called as `(client, row) -> float`."""
    reward_timeout_s: Positive = 60.0
    """A reward function that takes longer is killed."""
    max_processes: Count | None = None
    """The most processes that import and run your function. Null: what fits in a quarter of the memory, up to 1024."""
    in_process: bool = False
    """For debugging: run your functions in the driver, one call at a time and untimed, so that `breakpoint()` stops."""
    rollout_timeout_s: Positive = 3600.0
    """A rollout that takes longer has failed."""
    max_retries: int = Field(2, ge=0)
    """Further attempts at a failed rollout."""
    max_concurrency: Count = 4096
    """Rollouts in flight at once."""
    nemo_gym: NemoGymConfig = NemoGymConfig()

    @property
    def reward_functions(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def is_one_reply(self) -> bool:
        """Whether a rollout is one reply to the row's prompt, which `reward` scores."""
        return self.name == "python" and not self.agent

    @property
    def label(self) -> str:
        """Tells apart the environments of a run whose datasets have their own."""
        if self.name != "python":
            return self.name
        return f"agent {self.agent}" if self.agent else f"reward {self.reward}"
