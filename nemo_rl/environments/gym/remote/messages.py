"""What a trainer and a `nemo-rl gym-host` say to each other."""

from pydantic import BaseModel

TOKEN_HEADER = "X-Gym-Host-Token"  # not `Authorization`, which a proxy on the way may want for itself
TRAINER_HEADER = "X-Gym-Host-Trainer"


class Heartbeat(BaseModel):
    """The trainer's sign of life. The first one attaches it to the host."""

    gateway_hosts: list[str | None]  # to try in order; None is wherever the heartbeat comes from
    gateway_port: int
    gateway_token: str
    model_name: str
    in_flight: int
    has_judge: bool = False


class HostStatus(BaseModel):
    """The host's answer to a heartbeat."""

    agents: list[str] | None  # None until Gym is up
    error: str | None
    bad_input: bool
    cohort_sizes: dict[str, int] = {}
