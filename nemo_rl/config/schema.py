"""Every key of a run: its type, its default and its meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]
# YAML reads `version: 0.4` or `token: 1234` as numbers.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class AsyncGrpo(Section):
    enabled: bool = False
    """Generate the next batches while this one trains."""
    max_trajectory_age_steps: int = Field(1, ge=0)
    """The most steps by which a trained token's weights may lag."""
    in_flight_weight_updates: bool = False
    """Swap weights under running requests instead of letting them finish first."""
    recompute_kv_cache_after_weight_updates: bool = False
    """After such a swap, rebuild the running requests' keys and values."""


class RewardShaping(Section):
    enabled: bool = False
    """Penalise long replies."""
    overlong_buffer_length: Count = 128
    """The penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegative = 1.0
    """The penalty at `max_response_length`."""
    max_response_length: Count | None = None
    """Where the penalty is whole; null means `policy.generation.max_new_tokens`."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """Instead of the ramp, multiply a truncated episode's reward by this."""


class RewardScaling(Section):
    enabled: bool = False
    """Clamp each reward to the source range, and map that onto the target range."""
    source_min: float = 0.0
    """Lower end of the source range."""
    source_max: float = 1.0
    """Upper end of the source range."""
    target_min: float = 0.0
    """What `source_min` becomes."""
    target_max: float = 1.0
    """What `source_max` becomes."""


class Grpo(Section):
    num_prompts_per_step: Count = 32
    """Groups in a step."""
    num_generations_per_prompt: int = Field(16, ge=2)
    """Episodes in a group."""
    max_num_steps: Count = 1_000_000
    """Stop after this step."""
    max_num_epochs: Count = 1
    """Stop after this many passes over the data."""
    max_rollout_turns: Count = 32
    """Model calls after which an episode ends as truncated."""
    seed: int = Field(42, ge=0)
    """Seeds the order of the data and every sample."""
    normalize_rewards: bool = True
    """Divide advantages by the standard deviation of the rewards."""
    use_leave_one_out_baseline: bool = False
    """Leave each episode out of its own mean and standard deviation."""
    advantage_clip_low: float | None = None
    """Lower bound on advantages."""
    advantage_clip_high: float | None = None
    """Upper bound on advantages."""
    overlong_filtering: bool = False
    """Keep truncated episodes out of the loss; they stay in the baseline."""
    use_dynamic_sampling: bool = False
    """Replace groups whose rewards are all equal."""
    dynamic_sampling_max_gen_batches: Count = 10
    """The most rows tried for one place in a batch, after equal rewards or failures."""
    val_period: int = Field(10, ge=0)
    """Steps between validations; 0 for none."""
    val_at_start: bool = False
    """Validate before training, as step 0."""
    val_at_end: bool = False
    """Validate after the last step."""
    max_val_samples: Count | None = None
    """Validate on the first rows only; null for all."""
    val_num_generations_per_prompt: Count = 1
    """Samples for each validation row; above 1, `validation/pass_k` is logged."""
    async_grpo: AsyncGrpo = AsyncGrpo()
    reward_shaping: RewardShaping = RewardShaping()
    reward_scaling: RewardScaling = RewardScaling()

    @property
    def lag(self) -> int:
        return self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0


class Loss(Section):
    ratio_clip_min: NonNegative = 0.2
    """The probability ratio is clipped at 1 minus this."""
    ratio_clip_max: NonNegative = 0.2
    """The probability ratio is clipped at 1 plus this."""
    ratio_clip_c: float | None = Field(None, gt=1)
    """Dual clip: the largest ratio that a negative advantage can have."""
    token_level_loss: bool = True
    """Average over all tokens; if false, within each episode and then over episodes."""
    constant_denominator: bool = False
    """Dr. GRPO: divide the summed token loss by episodes times `max_new_tokens`."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for each episode."""
    use_cispo: bool = False
    """CISPO: clip the weight of each token's gradient, and never drop it."""
    disable_ppo_ratio: bool = False
    """REINFORCE: no ratio and no clipping."""
    force_on_policy_ratio: bool = False
    """Insist on a ratio of 1, which holds anyway with one update a step."""
    reference_policy_kl_penalty: NonNegative = 0.0
    """Weight of the KL term; at 0 no reference model is loaded."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The KL estimator."""
    kl_input_clamp_value: Positive | None = 20.0
    """Bound on the log-ratio that enters the estimator."""
    kl_output_clamp_value: Positive | None = 10.0
    """Bound on each token's KL."""
    use_on_policy_kl_approximation: bool = False
    """Weight each token's KL by its probability under the trainer over the sampler."""
    use_importance_sampling_correction: bool = False
    """Weight the loss by the probability under the trainer over the sampler."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """Clamp those weights, zero the tokens out of bounds, or zero the episodes out of bounds."""
    truncated_importance_sampling_ratio: Positive | None = None
    """Their upper bound."""
    truncated_importance_sampling_ratio_min: NonNegative | None = None
    """Their lower bound; null means 0."""

    @property
    def needs_whole_episodes(self) -> bool:
        return self.sequence_level_importance_ratios or self.truncated_importance_sampling_type == "seq-mask-tis"


class Tokenizer(Section):
    name: str | None = None
    """A tokenizer other than the model's own."""
    chat_template: str | None = None
    """A file or text that replaces the model's template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, such as `enable_thinking`."""


class OptimizerKwargs(Section):
    lr: NonNegative = 1e-6
    """The learning rate after warm-up."""
    weight_decay: NonNegative = 0.0
    """Applied to every parameter."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""


class Optimizer(Section):
    name: Literal["torch.optim.AdamW", "torch.optim.SGD"] = "torch.optim.AdamW"
    """The optimizer, for either back end."""
    kwargs: OptimizerKwargs = OptimizerKwargs()


class Scheduler(Section):
    lr_warmup_iters: int = Field(0, ge=0)
    """Steps of linear warm-up."""
    lr_warmup_init: NonNegative = 0.0
    """The learning rate of the first of them."""
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """What follows the warm-up."""
    lr_decay_iters: Count | None = None
    """Steps, warm-up included, after which `min_lr` is reached; null means the whole run."""
    min_lr: NonNegative = 0.0
    """Where the decay ends."""


class SequencePacking(Section):
    train_mb_tokens: Count | None = None
    """Tokens in a micro-batch; null picks what fits. A longer sequence gets one to itself."""


class Megatron(Section):
    tensor_model_parallel_size: Count = 1
    """Ranks that split each layer."""
    pipeline_model_parallel_size: Count = 1
    """Ranks that split the stack of layers."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""


class Vllm(Section):
    gpu_memory_utilization: Fraction | None = None
    """The share of a GPU for all its replicas together; null picks what fits."""
    enforce_eager: bool = False
    """No compilation or CUDA graphs: a quicker start and slower steps."""


class Gateway(Section):
    host: str = "127.0.0.1"
    """The address that the gateway listens on."""
    port: int = Field(0, ge=0, le=65535)
    """Its port; 0 takes a free one."""
    token: Text | None = None
    """The bearer token that it wants; null makes a fresh one."""


class ColocatedResources(Section):
    gpus_per_node: Count | None = None
    """The GPUs given to generation when it is not colocated."""


class Colocated(Section):
    enabled: bool = True
    """Generate on the GPUs that train."""
    offload: bool | None = None
    """Engines and trainer take turns in GPU memory; null does so only when both do not fit."""
    resources: ColocatedResources = ColocatedResources()


class Generation(Section):
    backend: Literal["torch", "vllm"] = "torch"
    """The engine."""
    num_replicas: Count | None = None
    """Engines; several may share a GPU. Null gives one for each GPU, or more for a small model on vLLM."""
    max_new_tokens: Count | None = None
    """Tokens in one reply; null means whatever the context leaves."""
    temperature: Positive = 1.0
    """Sampling temperature, mirrored in the trainer."""
    top_p: Fraction = 1.0
    """Nucleus sampling, mirrored in the trainer."""
    top_k: Count | None = None
    """Top-k sampling, mirrored in the trainer."""
    stop_token_ids: list[Annotated[int, Field(ge=0)]] | None = None
    """Tokens that end a reply, beside the model's own."""
    tool_parser: Literal["hermes", "qwen3_xml", "llama3_json"] | None = None
    """How the model writes tool calls; null reads it off the chat template."""
    parse_reasoning: bool = True
    """Return think blocks as `reasoning_content`. Must match Gym's `uses_reasoning_parser`."""
    gateway: Gateway = Gateway()
    colocated: Colocated = Colocated()
    vllm_cfg: Vllm = Vllm()


class Policy(Section):
    model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face id or a folder."""
    backend: Literal["torch", "megatron"] = "torch"
    """The trainer."""
    num_workers: Count | None = None
    """Training ranks; null means the GPUs given to training, or 1 on a CPU."""
    precision: Literal["float32", "bfloat16"] | None = None
    """What is computed in; null means bfloat16 on a GPU and float32 on a CPU. Master weights are always float32."""
    compile: bool | None = None
    """Compile the trainer's layers and head; null means on a GPU."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    max_total_sequence_length: int = Field(1024, ge=2)
    """The context: prompt plus replies."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are clipped to this norm."""
    train_global_batch_size: Count | None = None
    """Episodes in one optimizer update; null means the whole step."""
    tokenizer: Tokenizer = Tokenizer()
    optimizer: Optimizer = Optimizer()
    scheduler: Scheduler = Scheduler()
    sequence_packing: SequencePacking = SequencePacking()
    megatron_cfg: Megatron = Megatron()
    generation: Generation = Generation()

    @property
    def max_new_tokens(self) -> int:
        return self.generation.max_new_tokens or self.max_total_sequence_length


class Source(Section):
    data_path: str | list[str] | None = None
    """A data file, a folder, a pattern or `hf://datasets/OWNER/NAME/PATH`; or a list of them."""


class RowFormat(Section):
    input_key: Text | None = None
    """The column that holds the prompt; null tries `responses_create_params`, `messages` and `prompt`."""


class Data(Section):
    train: Source = Source()
    validation: Source = Source()
    default: RowFormat = RowFormat()
    shuffle: bool = True
    """Deal each epoch's rows in a seeded random order."""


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


class Checkpointing(Section):
    enabled: bool = True
    """Save checkpoints, and resume from the latest."""
    checkpoint_dir: str = "results/grpo"
    """Receives `step_N/`."""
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
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


class Wandb(Section):
    project: Text = "grpo"
    """The W&B project."""
    name: Text | None = None
    """The run's name."""
    entity: Text | None = None
    """The team or user."""


class Logger(Section):
    log_dir: str = "logs/grpo"
    """Receives `config.yaml`, `metrics.jsonl` and `rollouts/`."""
    rollout_period: int = Field(1, ge=0)
    """Write the rollouts of every Nth step; 0 for none."""
    max_rollout_groups: Count | None = None
    """Groups written for each such step; null for all."""
    wandb_enabled: bool = False
    """Send metrics to Weights & Biases."""
    wandb: Wandb = Wandb()


class Cluster(Section):
    num_nodes: Literal[1] = 1
    """Machines. Only one is supported."""
    gpus_per_node: int | None = Field(None, ge=0)
    """GPUs to use; null for all that are visible, 0 for the CPU."""
    gpu_memory_gib: Positive | None = None
    """Stay within this much of each GPU's memory."""
    pass_env: list[str] = []
    """More environment variables for workers and Gym, by name or by a pattern such as `MY_*`."""


class Config(Section):
    grpo: Grpo = Grpo()
    loss_fn: Loss = Loss()
    policy: Policy = Policy()
    data: Data = Data()
    env: Env = Env()
    checkpointing: Checkpointing = Checkpointing()
    logger: Logger = Logger()
    cluster: Cluster = Cluster()
