"""`env`: where rewards come from."""

from typing import Any, Literal

from pydantic import Field

from nemo_rl.config.schema.base import Count, Positive, Section, Text


class NemoGym(Section):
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
    """The head server of a Gym that is already running."""
    num_copies: Count | None = None
    """Processes for each server; a rollout stays with one of each. Null copies only those known to be stateless."""
    startup_timeout_s: Positive = 600.0
    """How long its servers may take to come up, installs aside."""


class Env(Section):
    name: Literal["python", "nemo_gym"] = "python"
    """Set by `env=python` or `env=nemo_gym`."""
    reward: str = "nemo_rl.rewards:math_answer"
    """`FILE.py:FUNCTION` or `module:function`, called as `(text, row) -> float`."""
    reward_timeout_s: Positive = 60.0
    """A reward function that takes longer is killed."""
    rollout_timeout_s: Positive = 3600.0
    """A rollout that takes longer has failed."""
    max_retries: int = Field(2, ge=0)
    """Further attempts at a failed rollout."""
    max_concurrency: Count = 4096
    """Rollouts in flight at once."""
    nemo_gym: NemoGym = NemoGym()
