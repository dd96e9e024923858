from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The adapters that a contract is checked on."""

    policy: str
    engine: str
    device: str
    precision: str
    compiled: bool = False

    @property
    def exact(self):
        return self.precision == "float32"

    @property
    def update_tolerance(self):
        """Relative, on the change of the weights."""
        return 3e-5 if self.exact else 0.04

    @property
    def logprob_tolerance(self):
        return 1e-4 if self.exact else 0.25

    @property
    def settings(self):
        return {
            "policy.backend": self.policy,
            "policy.generation.backend": self.engine,
            "policy.precision": self.precision,
            "policy.compile": self.compiled,
            "policy.max_total_sequence_length": 256,
            "policy.optimizer.name": "torch.optim.SGD",
            "policy.max_grad_norm": None,
            "cluster.gpus_per_node": int(self.device == "cuda"),
        }
