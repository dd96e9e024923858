"""Every key of a run: its type, its default and its meaning. docs/config.md is generated from this."""

from nemo_rl.config.schema.algorithm import Grpo, Loss
from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.data import Data
from nemo_rl.config.schema.env import Env, NemoGym
from nemo_rl.config.schema.policy import Generation, Megatron, Policy, Tokenizer, Vllm
from nemo_rl.config.schema.run import Checkpointing, Cluster, Logger, Wandb

__all__ = [
    "Checkpointing",
    "Config",
    "Data",
    "Env",
    "Generation",
    "Grpo",
    "Logger",
    "Loss",
    "Megatron",
    "NemoGym",
    "Policy",
    "Section",
    "Tokenizer",
    "Vllm",
    "Wandb",
]


class Config(Section):
    grpo: Grpo = Grpo()
    loss_fn: Loss = Loss()
    policy: Policy = Policy()
    data: Data = Data()
    env: Env = Env()
    checkpointing: Checkpointing = Checkpointing()
    logger: Logger = Logger()
    cluster: Cluster = Cluster()
