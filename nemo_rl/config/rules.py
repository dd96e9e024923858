"""What keys require of each other. Each function yields a line for each rule that its section breaks."""

from collections import Counter
from collections.abc import Iterator
from urllib.parse import urlsplit

from nemo_rl.config.schema import Config, EnvConfig, GrpoConfig, LossConfig, NemoGymConfig, PolicyConfig
from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.schema.judge import JudgeConfig
from nemo_rl.config.schema.policy import ColocatedConfig, GatewayConfig, VllmConfig


def conflicts(config: Config) -> list[str]:
    """List the settings that contradict each other, or that the chosen back end or environment cannot honour."""
    return [
        *_between_sections(config),
        *_grpo(config.grpo),
        *_gdpo(config),
        *_kl_in_reward(config.grpo, config.loss_fn),
        *_loss(config.loss_fn),
        *_truncation(config.loss_fn),
        *_optimizer(config.policy),
        *_back_ends(config.policy),
        *_vllm(config.policy.generation.vllm_cfg),
        *_penalties(config),
        *_colocation(config.policy.generation.colocated, config.cluster.num_nodes),
        *_env(config),
        *_agent(config),
        *_datasets("data.train", config.data.train_datasets, config.env),
        *_datasets("data.validation", config.data.validation_datasets, config.env),
        *_validation_scoring(config),
        *_judge(config.judge, config.policy),
    ]


def _between_sections(config: Config) -> Iterator[str]:
    if not config.data.train.data_path:
        yield "data.train.data_path: name the training data"
    if config.grpo.lag and config.policy.generation.colocated.offload:
        yield "policy.generation.colocated.offload: engines that sleep during training cannot run async; turn one off"

    per_step = config.grpo.num_prompts_per_step * config.grpo.num_generations_per_prompt
    per_update = config.policy.train_global_batch_size or per_step
    if per_step % per_update:
        yield f"policy.train_global_batch_size: {per_update} does not divide a step's {per_step} episodes"
    if config.loss_fn.force_on_policy_ratio and per_update != per_step:
        yield "loss_fn.force_on_policy_ratio: needs one update a step; set policy.train_global_batch_size=null"


def _validation_scoring(config: Config) -> Iterator[str]:
    """A validation file must not fall back on a default reward that the run uses for nothing else."""
    env = config.env
    train = config.data.train_datasets
    is_default = env.name == "python" and not env.agent and env.reward == EnvConfig().reward
    if is_default and train and all(each.scoring and each.reward != env.reward for each in train):
        for dataset in config.data.validation_datasets:
            if not dataset.scoring:
                yield (
                    f"data.validation.data_path: each training dataset says how it is scored, but {dataset.data_path} "
                    "does not; give it the name of one of them, or a reward, agent or agent_ref"
                )


def _grpo(grpo: GrpoConfig) -> Iterator[str]:
    low = grpo.advantage_clip_low
    high = grpo.advantage_clip_high
    if low is not None and high is not None and low > high:
        yield "grpo.advantage_clip_low: is above advantage_clip_high"
    if grpo.reward_scaling.source_min >= grpo.reward_scaling.source_max:
        yield "grpo.reward_scaling.source_min: must be below source_max"
    if grpo.stop_at_validation_metric and grpo.stop_at_validation_threshold is None:
        yield "grpo.stop_at_validation_threshold: stop_at_validation_metric needs the value at which to stop"


def _gdpo(config: Config) -> Iterator[str]:
    grpo = config.grpo
    if grpo.adv_estimator.name != "gdpo":
        return
    if grpo.adv_estimator.reward_weights is not None and config.env.reward_weights:
        yield "grpo.adv_estimator.reward_weights: cannot be combined with env.reward_weights; keep one"
    changes_the_sum = {
        "grpo.reward_scaling.enabled": grpo.reward_scaling.enabled,
        "grpo.reward_shaping.enabled": grpo.reward_shaping.enabled,
        "env.nemo_gym.effort_levels.low_weight": config.env.nemo_gym.effort_levels.enabled,
        **{f"reward_penalties.{key}": key != "token_ids" for key in config.reward_penalties.non_default_keys()},
    }
    for key, is_on in changes_the_sum.items():
        if is_on:
            yield f"{key}: changes the sum of a reward's parts, which gdpo never uses; return a part for it instead"


def _kl_in_reward(grpo: GrpoConfig, loss: LossConfig) -> Iterator[str]:
    if not loss.use_kl_in_reward:
        return
    if grpo.adv_estimator.name != "reinforce_plus_plus":
        yield "loss_fn.use_kl_in_reward: needs grpo.adv_estimator.name=reinforce_plus_plus"
    if loss.use_on_policy_kl_approximation:
        yield "loss_fn.use_on_policy_kl_approximation: weights the loss's KL term, which use_kl_in_reward removes"
    for key in grpo.non_default_keys():
        if key in ("invalid_tool_call_advantage", "malformed_thinking_advantage"):
            yield f"grpo.{key}: cannot be combined with loss_fn.use_kl_in_reward"


def _loss(loss: LossConfig) -> Iterator[str]:
    if loss.sequence_level_importance_ratios and loss.token_level_loss:
        yield "loss_fn.sequence_level_importance_ratios: needs token_level_loss=false"
    if loss.constant_denominator and not loss.token_level_loss:
        yield "loss_fn.constant_denominator: needs token_level_loss=true"
    if loss.use_cispo and loss.disable_ppo_ratio:
        yield "loss_fn.use_cispo: cannot be combined with disable_ppo_ratio"
    if loss.ratio_clip_c and (loss.use_cispo or loss.disable_ppo_ratio):
        yield "loss_fn.ratio_clip_c: has no effect with use_cispo or disable_ppo_ratio"


def _truncation(loss: LossConfig) -> Iterator[str]:
    prefix = "loss_fn.truncated_importance_sampling"
    kind = loss.truncated_importance_sampling_type
    low = loss.truncated_importance_sampling_ratio_min
    high = loss.truncated_importance_sampling_ratio
    if kind and not loss.use_importance_sampling_correction:
        yield f"{prefix}_type: needs use_importance_sampling_correction=true"
    if kind and high is None:
        yield f"{prefix}_ratio: {kind} needs this upper bound"
    if not kind and (high or low):
        yield f"{prefix}_type: the bounds have no effect without it"
    if low and high and low > high:
        yield f"{prefix}_ratio_min: is above the upper bound"
    if kind == "seq-mask-tis" and loss.sequence_level_importance_ratios:
        yield f"{prefix}_type: seq-mask-tis needs token-level ratios"


def _optimizer(policy: PolicyConfig) -> Iterator[str]:
    optimizer = policy.optimizer
    not_taken = ("betas", "eps") if optimizer.name == "torch.optim.SGD" else ("momentum",)
    for key in optimizer.kwargs.non_default_keys():
        if key in not_taken:
            yield f"policy.optimizer.kwargs.{key}: {optimizer.name} does not take it"
    if policy.scheduler.min_lr > optimizer.kwargs.lr:
        yield "policy.scheduler.min_lr: is above policy.optimizer.kwargs.lr"


def _back_ends(policy: PolicyConfig) -> Iterator[str]:
    if policy.backend != "megatron":
        for key in policy.megatron_cfg.non_default_keys():
            yield f"policy.megatron_cfg.{key}: needs policy.backend=megatron"
        if policy.router_replay.enabled:
            yield "policy.router_replay.enabled: needs policy.backend=megatron"
    if policy.megatron_cfg.activation_checkpointing and policy.activation_checkpointing is False:
        yield "policy.activation_checkpointing: is false, but policy.megatron_cfg.activation_checkpointing is true"
    if policy.generation.backend != "vllm":
        for key in policy.generation.vllm_cfg.non_default_keys():
            yield f"policy.generation.vllm_cfg.{key}: needs policy.generation.backend=vllm"


def _vllm(vllm: VllmConfig, section: str = "policy.generation.vllm_cfg") -> Iterator[str]:
    if vllm.expert_parallel_size not in (1, vllm.tensor_parallel_size):
        yield f"{section}.expert_parallel_size: must be 1, or equal tensor_parallel_size"


def _penalties(config: Config) -> Iterator[str]:
    penalties = config.reward_penalties
    if penalties.penalize_unwanted_tokens and not penalties.token_ids.unwanted:
        yield "reward_penalties.token_ids.unwanted: penalize_unwanted_tokens needs the ids of those tokens"
    if config.env.name == "nemo_gym" or config.uses_gym:
        return
    for key in penalties.non_default_keys():
        if key != "token_ids":
            yield f"reward_penalties.{key}: needs env=nemo_gym"
    for key in config.grpo.non_default_keys():
        if key in ("invalid_tool_call_advantage", "malformed_thinking_advantage"):
            yield f"grpo.{key}: needs env=nemo_gym"


def _colocation(colocated: ColocatedConfig, num_nodes: int) -> Iterator[str]:
    prefix = "policy.generation.colocated"
    if colocated.resources.gpus_per_node and colocated.enabled:
        yield f"{prefix}.resources.gpus_per_node: needs colocated.enabled=false"
    if colocated.resources.num_nodes and (colocated.enabled or num_nodes == 1):
        yield f"{prefix}.resources.num_nodes: needs colocated.enabled=false, and several cluster.num_nodes"
    if colocated.offload and not colocated.enabled:
        yield f"{prefix}.offload: needs colocated.enabled"


def _env(config: Config) -> Iterator[str]:
    """A dataset with a reward or an agent of its own brings its kind of environment into the run."""
    env = config.env
    kinds = {each.name for each in (env, *config.environments)}
    for key in env.non_default_keys():
        if key in ("reward", "agent") and env.name != "python":
            yield f"env.{key}: needs env=python"
        if key in ("reward_timeout_s", "max_processes", "in_process") and "python" not in kinds:
            yield f"env.{key}: needs env=python"
    if env.name == "python":
        yield from _references("env", env)
    if "nemo_gym" not in kinds:
        for key in env.nemo_gym.non_default_keys():
            yield f"env.nemo_gym.{key}: needs env=nemo_gym"
        return
    yield from _gym(env.nemo_gym)
    if env.nemo_gym.url and not env.nemo_gym.token:
        yield from _running_gym(env.nemo_gym, config.policy.generation.gateway)


def _references(section: str, settings: EnvConfig | DatasetConfig) -> Iterator[str]:
    for key, written in {"reward": settings.reward, "agent": settings.agent}.items():
        references = [written] if isinstance(written, str) else written
        if references is not None and not (references and all(all(each.rpartition(":")) for each in references)):
            yield f"{section}.{key}: write FILE.py:FUNCTION or module:function"


def _agent(config: Config) -> Iterator[str]:
    if not config.env.agent:
        return
    for key in config.env.non_default_keys():
        is_used_by_a_dataset = any(env.is_one_reply for env in config.environments)
        if key == "reward" or (key == "reward_timeout_s" and not is_used_by_a_dataset):
            yield f"env.{key}: cannot be combined with env.agent, which returns the reward itself"


def _datasets(section: str, datasets: list[DatasetConfig], env: EnvConfig) -> Iterator[str]:
    for name, count in Counter(dataset.name for dataset in datasets).items():
        if count > 1:
            yield f"{section}.name: {count} datasets are named {name}; give each its own name"
    for index, dataset in enumerate(datasets):
        where = f"{section}.data_path.{index}" if len(datasets) > 1 else section
        yield from _references(where, dataset)
        if len(dataset.scoring) > 1:
            yield f"{where}: has {' and '.join(dataset.scoring)}; a dataset is scored by one of them"
        agent = "its agent" if dataset.agent else "env.agent"
        for key in ("input_key", "prompt_file", "system_prompt_file"):
            if getattr(dataset, key) and dataset.environment(env).agent:
                yield f"{where}: {key} cannot be combined with {agent}, which writes its own messages"


def _gym(gym: NemoGymConfig) -> Iterator[str]:
    sandbox = gym.sandbox
    for key, url in {"url": gym.url, "sandbox.url": sandbox.url}.items():
        if url and not _is_http(url):
            yield f"env.nemo_gym.{key}: write http://HOST:PORT or https://HOST:PORT"
    if gym.token and not gym.url:
        yield "env.nemo_gym.token: needs env.nemo_gym.url"
    if gym.url and sandbox.url:
        yield "env.nemo_gym.sandbox.url: cannot be combined with env.nemo_gym.url"
    if sandbox.non_default_keys() and not (sandbox.url and sandbox.image):
        yield "env.nemo_gym.sandbox: needs url and image"
    if "heartbeat_timeout_s" in gym.non_default_keys() and not (gym.token or sandbox.url):
        yield "env.nemo_gym.heartbeat_timeout_s: needs env.nemo_gym.token or env.nemo_gym.sandbox"
    if not (gym.url or gym.config_paths or gym.overrides):
        yield "env.nemo_gym.config_paths: name at least one Gym config"


def _running_gym(gym: NemoGymConfig, gateway: GatewayConfig) -> Iterator[str]:
    """Check a Gym that someone else started. Unlike a `gym-host`, it reads no recipe and is told of no gateway."""
    for key in gym.non_default_keys():
        if key in ("overrides", "version", "venv", "num_copies"):
            yield f"env.nemo_gym.{key}: cannot change the running Gym at env.nemo_gym.url"
    if not (gateway.port and gateway.token):
        yield "env.nemo_gym.url: set policy.generation.gateway.port and .token to what that Gym's model server calls"


def _judge(judge: JudgeConfig, policy: PolicyConfig) -> Iterator[str]:
    if judge.url and not _is_http(judge.url):
        yield "judge.url: write http://HOST:PORT/v1 or https://HOST/v1"
    for key in judge.non_default_keys():
        if key == "model_name":
            continue
        if not judge.model_name:
            yield f"judge.{key}: needs judge.model_name"
        elif key in ("url", "api_key", "max_retries", "timeout_s", "max_concurrency"):
            if not judge.url:
                yield f"judge.{key}: needs judge.url"
        elif judge.url:
            yield f"judge.{key}: cannot change the judge at judge.url"
        elif key == "vllm_cfg" and judge.as_policy(policy).generation.backend != "vllm":
            yield "judge.vllm_cfg: needs policy.generation.backend=vllm, and judge.on_cpu=false"
    yield from _vllm(judge.vllm_cfg, "judge.vllm_cfg")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
