"""What Gym is told about the model under training."""

from dataclasses import dataclass
from typing import Self

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.gateway.endpoint import Endpoint
from nemo_rl.gateway.judging import JUDGE, JUDGE_ROUTES


@dataclass(frozen=True)
class ServedModel:
    """The policy, as Gym's model server reaches it through the gateway."""

    name: str
    url: str  # the gateway's
    token: str
    in_flight: int = 1  # how many rollouts the run plays at once
    on_every_interface: bool = False  # If so, `url` names loopback, and another machine needs another address.
    has_judge: bool = False  # The gateway also answers for a judge.

    @classmethod
    def at(cls, endpoint: Endpoint, policy: PolicyConfig, in_flight: int, has_judge: bool = False) -> Self:
        on_every_interface = policy.generation.gateway.host in ("0.0.0.0", "::")
        return cls(policy.model_name, endpoint.url, endpoint.token, in_flight, on_every_interface, has_judge)

    @property
    def gym_keys(self) -> dict[str, str]:
        """The keys that Gym's configs refer to."""
        return {"policy_base_url": f"{self.url}/v1", "policy_api_key": self.token, "policy_model_name": self.name}

    @property
    def judge_keys(self) -> dict[str, str] | None:
        """The settings of a Gym model server that calls the run's judge, if there is one."""
        return {"base_url": self.url + JUDGE_ROUTES, "api_key": self.token, "model": JUDGE} if self.has_judge else None


# For reading Gym's config, which refers to the model, without starting anything. Nothing calls this address.
NO_MODEL = ServedModel(name="unused", url="http://127.0.0.1:1", token="unused")
