"""`policy`: the model, its trainer and its engines."""

from typing import Annotated, Any, Literal

from pydantic import Field

from nemo_rl.config.schema.base import Count, Fraction, NonNegative, Positive, Section, Text

ToolParser = Literal[
    "hermes",
    "qwen3_xml",
    "llama3_json",
    "mistral",
    "nemotron_json",
    "deepseek_v3",
    "glm45",
    "harmony",
    "gemma4",
    "lfm2",
]


class TokenizerConfig(Section):
    name: str | None = None
    """A tokenizer other than the model's own."""
    chat_template: str | None = None
    """A file or text that replaces the model's template."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the template, such as `enable_thinking`."""
    split_special_tokens: bool = True
    """A turn marker typed inside a message stays text; false reads it as the control token."""


class OptimizerKwargsConfig(Section):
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


class OptimizerConfig(Section):
    name: Literal["torch.optim.AdamW", "torch.optim.SGD"] = "torch.optim.AdamW"
    """The optimizer, for either back end."""
    kwargs: OptimizerKwargsConfig = OptimizerKwargsConfig()

    @property
    def is_adam(self) -> bool:
        return self.name == "torch.optim.AdamW"

    @property
    def state_names(self) -> tuple[str, ...]:
        """torch's names for what the optimizer keeps for each number that it trains."""
        if self.is_adam:
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.kwargs.momentum else ()


class SchedulerConfig(Section):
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


class SequencePackingConfig(Section):
    train_mb_tokens: Count | None = None
    """Tokens in a micro-batch; null picks what fits. A longer sequence gets one to itself."""


class MegatronConfig(Section):
    tensor_model_parallel_size: Count = 1
    """Ranks that split each layer."""
    sequence_parallel: bool = False
    """Those ranks also split the tokens between layers, to save memory. With experts they always do."""
    context_parallel_size: Count = 1
    """Ranks that split each micro-batch's tokens, for long sequences."""
    pipeline_model_parallel_size: Count = 1
    """Ranks that split the stack of layers."""
    expert_model_parallel_size: Count = 1
    """Ranks that split a mixture's experts."""
    expert_tensor_parallel_size: Count = 1
    """Ranks that split each expert."""
    freeze_moe_router: bool = False
    """Do not train a mixture's routers."""
    moe_router_bias_update_rate: NonNegative = 0.0
    """How far each update moves a router's expert bias toward an even load, in a model that has such a bias."""
    moe_router_load_balancing_type: Literal["none", "aux_loss", "seq_aux_loss", "global_aux_loss"] = "none"
    """A loss that evens the experts' load: over each micro-batch, each sequence, or the whole update."""
    moe_aux_loss_coeff: NonNegative = 0.0
    """That loss's weight."""
    activation_checkpointing: bool = False
    """Another way to turn `policy.activation_checkpointing` on."""

    @property
    def has_balancing_loss(self) -> bool:
        return self.moe_router_load_balancing_type != "none" and self.moe_aux_loss_coeff > 0

    @property
    def balances_experts(self) -> bool:
        return self.has_balancing_loss or self.moe_router_bias_update_rate > 0


class RouterReplayConfig(Section):
    enabled: bool = False
    """Train each token on the experts that the sampler chose for it. Megatron only."""


class LoraConfig(Section):
    enabled: bool = False
    """Train a low-rank adapter, and leave the model's own weights alone."""
    dim: Count = 8
    """Its rank."""
    alpha: Positive = 32.0
    """Its output is scaled by this over `dim`."""
    target_modules: list[str] = []
    """The linear layers to adapt, by the end of their names or as `*` patterns; empty for all but the head."""
    exclude_modules: list[str] = []
    """Those of them to leave out, named in the same way."""
    lora_A_init: Literal["kaiming", "xavier"] = "kaiming"
    """How the first factor starts: peft's uniform draw, or a normal one of Xavier's variance. The second is 0."""


class VllmConfig(Section):
    tensor_parallel_size: Count = 1
    """GPUs, all on one node, that split each layer of a replica."""
    pipeline_parallel_size: Count = 1
    """Such sets of GPUs, on the same node, that split a replica's stack of layers."""
    enable_expert_parallel: bool = False
    """The tensor-parallel GPUs each hold some whole experts, not a part of every one."""
    expert_parallel_size: Count = 1
    """Another way to say so: 1, or `tensor_parallel_size`."""
    gpu_memory_utilization: Fraction | None = None
    """The share of a GPU for all its replicas together; null picks what fits."""
    enforce_eager: bool = False
    """No compilation or CUDA graphs: a quicker start and slower steps."""

    @property
    def gpus(self) -> int:
        """The GPUs of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def splits_experts(self) -> bool:
        """Whether a replica's GPUs each hold whole experts. Either of two keys asks for that."""
        return self.enable_expert_parallel or self.expert_parallel_size > 1


class GatewayConfig(Section):
    host: str = "127.0.0.1"
    """The address that the gateway listens on."""
    port: int = Field(0, ge=0, le=65535)
    """Its port; 0 takes a free one."""
    token: Text | None = None
    """The bearer token that it wants; null makes a fresh one."""


class ColocatedResourcesConfig(Section):
    num_nodes: Count | None = None
    """When not colocated, the last so many nodes generate; null means half of them."""
    gpus_per_node: Count | None = None
    """When not colocated on a single node, the last so many GPUs generate; null means half of them."""


class ColocatedConfig(Section):
    enabled: bool = True
    """Generate on the GPUs that train."""
    offload: bool | None = None
    """Engines and trainer take turns in GPU memory; null does so only when both do not fit."""
    resources: ColocatedResourcesConfig = ColocatedResourcesConfig()


class GenerationConfig(Section):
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
    val_temperature: NonNegative | None = None
    """The temperature in validation and `eval`; 0 is greedy, and null means `temperature`."""
    val_top_p: Fraction | None = None
    """Nucleus sampling there; null means `top_p`."""
    val_top_k: int | None = Field(None, ge=-1)
    """Top-k sampling there; 0 or -1 for no limit, and null means `top_k`."""
    stop_token_ids: list[Annotated[int, Field(ge=0)]] | None = None
    """Tokens that end a reply, beside the model's own."""
    tool_parser: ToolParser | None = None
    """How the model writes tool calls; null finds the format that reads back what the chat template writes."""
    parse_reasoning: bool = True
    """Return think blocks as `reasoning_content`. Must match Gym's `uses_reasoning_parser`."""
    gateway: GatewayConfig = GatewayConfig()
    colocated: ColocatedConfig = ColocatedConfig()
    vllm_cfg: VllmConfig = VllmConfig()


class PolicyConfig(Section):
    model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face id or a folder."""
    hf_config_overrides: dict[str, Any] = {}
    """Values that replace those in the model's `config.json`."""
    backend: Literal["torch", "megatron"] = "torch"
    """The trainer."""
    num_workers: Count | None = None
    """Training ranks; null means the GPUs given to training, or 1 on a CPU."""
    precision: Literal["float32", "bfloat16"] | None = None
    """What is computed in; null means bfloat16 on a GPU and float32 on a CPU. Master weights are always float32."""
    compile: bool | None = None
    """Compile the trainer's layers and head; null means on a GPU."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, to save GPU memory; null does so only where memory is short."""
    optimizer_cpu_offload: bool | None = None
    """Keep the optimizer's state in host memory; null does so only when nothing else fits."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    max_total_sequence_length: int = Field(1024, ge=2)
    """The context: prompt plus replies."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are clipped to this norm."""
    train_global_batch_size: Count | None = None
    """Episodes in one optimizer update; null means the whole step."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    sequence_packing: SequencePackingConfig = SequencePackingConfig()
    lora_cfg: LoraConfig = LoraConfig()
    megatron_cfg: MegatronConfig = MegatronConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    generation: GenerationConfig = GenerationConfig()

    @property
    def allows_vllm_v2(self) -> bool:
        """Whether a mixture may take vLLM's V2 runner, which records no routes and is untested on several GPUs."""
        return not self.router_replay.enabled and self.generation.vllm_cfg.gpus == 1

    @property
    def recomputes(self) -> bool:
        """Whether layers run again in the backward pass. Either of two keys asks for that."""
        return bool(self.activation_checkpointing or self.megatron_cfg.activation_checkpointing)

    @property
    def max_new_tokens(self) -> int:
        """The longest reply. Without a limit of its own, that is the context."""
        return self.generation.max_new_tokens or self.max_total_sequence_length
