"""`checkpointing`, `logger` and `cluster`."""

from pydantic import Field

from nemo_rl.config.schema.base import Count, Positive, Section, Text


class CheckpointingConfig(Section):
    enabled: bool = True
    """Save checkpoints, and resume from the latest."""
    checkpoint_dir: str = "results/grpo"
    """Receives `step_N/`."""
    resume_from: str | None = None
    """A `step_N/` whose weights and optimizer start a new run, on any data. It is also the KL reference."""
    save_period: Count = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_top_k: Count | None = 3
    """Keep this many of the best, and the latest; null keeps all."""
    metric_name: str | None = Field("val:accuracy", pattern=r"^(val|train):.+")
    """What ranks them, as `val:NAME` or `train:NAME`. Among those that lack it, newer is better."""
    higher_is_better: bool = True
    """The direction of that metric."""
    checkpoint_must_save_by: str | None = Field(None, pattern=r"^\d+:\d+:\d+:\d+$")
    """Save and end this long after the start, as `DD:HH:MM:SS`."""

    @property
    def must_save_after_s(self) -> int | None:
        """`checkpoint_must_save_by` in seconds."""
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class WandbConfig(Section):
    project: Text = "grpo"
    """The W&B project."""
    name: Text | None = None
    """The run's name."""
    entity: Text | None = None
    """The team or user."""


class MlflowConfig(Section):
    experiment_name: Text = "grpo"
    """The MLflow experiment, which is made if it is missing."""
    run_name: Text | None = None
    """The run's name."""
    tracking_uri: str | None = None
    """A server or a database; null means `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working directory."""


class LoggerConfig(Section):
    log_dir: str = "logs/grpo"
    """Receives `config.yaml`, `metrics.jsonl` and `rollouts/`."""
    rollout_period: int = Field(1, ge=0)
    """Write the rollouts of every Nth step; 0 for none, not even validation's."""
    max_rollout_groups: Count | None = None
    """Groups written for each such step; null for all."""
    tensorboard_enabled: bool = False
    """Write metrics for TensorBoard, under `log_dir/tensorboard/`."""
    wandb_enabled: bool = False
    """Send metrics to Weights & Biases."""
    mlflow_enabled: bool = False
    """Send metrics to MLflow. It needs the extra `mlflow`."""
    wandb: WandbConfig = WandbConfig()
    mlflow: MlflowConfig = MlflowConfig()


class ClusterConfig(Section):
    num_nodes: Count = 1
    """Machines. More than one needs a running Ray cluster, named by `RAY_ADDRESS`."""
    gpus_per_node: int | None = Field(None, ge=0)
    """GPUs to use; null for all that are visible, 0 for the CPU."""
    gpu_memory_gib: Positive | None = None
    """Stay within this much of each GPU's memory."""
    host_memory_gib: Positive | None = None
    """Plan for this much of each node's own memory; null for all that the run may use there."""
    worker_timeout_s: Positive = 3600.0
    """A wait for nodes, or a worker's start, update or save, that takes longer ends the run."""
    pass_env: list[str] = []
    """More environment variables for workers and Gym, by name or by a pattern such as `MY_*`."""
