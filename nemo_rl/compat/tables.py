"""NeMo-RL's keys that need no code. A key that is in our schema means the same there, and is in no table."""

from typing import Any

MEGATRON = "policy.megatron_cfg"
DTENSOR = "policy.dtensor_cfg"
GENERATION = "policy.generation"
VLLM = f"{GENERATION}.vllm_cfg"
TEMPLATE = "policy.tokenizer.chat_template"


def _under(sections: dict[str, str]) -> frozenset[str]:
    """Make dotted keys from each section and the names in it, which are separated by spaces."""
    return frozenset(f"{section}.{name}".lstrip(".") for section, names in sections.items() for name in names.split())


# Any of these makes a file NeMo-RL's.
MARKERS = _under(
    {
        "policy": "dtensor_cfg megatron_cfg.enabled megatron_cfg.optimizer megatron_cfg.scheduler",
        "data": "train.dataset_name default.dataset_name",
        "env": "math should_use_nemo_gym",
    }
)

# What a recipe gets when it leaves a key out, where that is not our default.
DEFAULTS: dict[str, Any] = {
    "grpo.use_leave_one_out_baseline": True,
    "loss_fn.reference_policy_kl_penalty": 0.01,
    "policy.model_name": "Qwen/Qwen2.5-1.5B",
    "policy.max_total_sequence_length": 512,
    "policy.precision": "bfloat16",
}

# Speed, memory, ports, logs and file formats, with all that is below them. No result depends on these here.
NO_EFFECT = _under(
    {
        "": "git_meta container data_plane",
        "grpo": """batch_multiplier calculate_advantages_on_gpu skip_reference_policy_logprobs_calculation
            async_grpo.max_generation_failures
            deduplicate_multimodal_data debug_payload_metrics
            num_val_generations_per_prompt invalid_tool_call_strategy penalize_invalid_tool_call
            penalize_malformed_thinking best_at_k_k best_at_k_m combined_training_weight_mode
            combined_training_best_at_k_weight combined_training_pass_at_1_weight dynamic_sampling_oversample_ratio""",
        "async_rl": """max_buffered_rollouts min_groups_for_streaming_train stall_watchdog generation_fleet_health
            generation_router diagnostics""",
        "async_rl.rollout_failure": """max_data_attempts_per_prompt backoff_base_s max_backoff_s min_step_batch_fraction
            max_replacement_attempts replacement_reserve_prompts native nemo_gym""",
        "checkpointing": """model_save_format save_consolidated save_optimizer is_async ft_keep_latest_k ft_save_period
            model_cache_dir model_repo_id""",
        "policy": """train_micro_batch_size generation_batch_size logprob_batch_size logprob_chunk_size
            offload_optimizer_for_logprob make_sequence_length_divisible_by refit_buffer_size_gb
            activation_checkpointing_enabled tokenizer.use_fastokens optimizer.kwargs.foreach optimizer.kwargs.fused""",
        "policy.sequence_packing": """logprob_mb_tokens algorithm microbatch_order sequence_length_round fuse_loss
            max_sequences_per_bin""",
        "policy.dynamic_batching": "logprob_mb_tokens sequence_length_round",
        DTENSOR: """_v2 custom_parallel_plan clear_cache_every_n_steps defer_fsdp_grad_sync dp_replicate_size
            moe_parallelizer checkpoint automodel_kwargs.force_hf automodel_kwargs.use_liger_kernel
            automodel_kwargs.backend automodel_kwargs.attn_implementation""",
        MEGATRON: """checkpoint distributed_data_parallel_config train_iters force_reconvert_from_hf converter_type
            empty_unused_memory_level clear_memory_caches_before_refit use_gloo_process_groups pipeline_dtype
            num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
            recompute_granularity recompute_modules recompute_method recompute_num_layers
            fine_grained_activation_offloading offload_modules cuda_graph_impl cuda_graph_modules cuda_graph_scope
            cuda_graph_warmup_steps attention_backend transformer_impl apply_rope_fusion bias_activation_fusion
            gradient_accumulation_fusion use_fused_weighted_squared_relu defer_fp32_logits use_fused_linear_logprobs
            fused_linear_logprobs_chunk_size use_linear_ce_fusion_loss linear_ce_fusion_chunk_size
            virtual_pipeline_model_parallel_size pipeline_model_parallel_layout account_for_embedding_in_pipeline_split
            account_for_loss_in_pipeline_split overlap_p2p_comm batch_p2p_comm tp_comm_overlap cp_comm_type
            overlap_moe_expert_parallel_comm delay_wgrad_compute masked_softmax_fusion bias_dropout_fusion
            cross_entropy_loss_fusion cross_entropy_fusion_impl use_mamba_mem_eff_path mamba_training_ssm_states_dtype
            do_not_average_loss cp_normalize scale_loss_by_dp_cp_size calculate_per_token_loss
            first_last_layers_bf16 num_layers_at_start_in_bf16 num_layers_at_end_in_bf16
            moe_router_dtype moe_router_enable_expert_bias moe_router_fusion moe_layer_recompute moe_deepep_num_sms
            moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_flex_dispatcher_num_sms
            moe_permute_fusion moe_grouped_gemm moe_enable_deepep moe_token_dispatcher_type moe_shared_expert_overlap
            moe_flex_dispatcher_backend moe_hybridep_num_sms moe_hybridep_prepad_packed_inputs
            hybridep_num_ranks_per_nvlink_domain hybridep_use_mnnvl moe_per_layer_logging track_moe_metrics
            moe_pad_experts_for_cuda_graph_inference inference_moe_token_dispatcher_type inference_grouped_gemm_backend
            mtp_loss_scaling_factor mtp_use_repeated_layer mtp_detach_heads""",
        f"{MEGATRON}.optimizer": """bf16 params_dtype use_distributed_optimizer use_precision_aware_optimizer
            optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d exp_avg_dtype
            exp_avg_sq_dtype store_param_remainders""",
        f"{MEGATRON}.scheduler": "override_opt_param_scheduler",
        GENERATION: """port_range_low port_range_high refit_transport refit_cfg real_quant_export_cpu_offload
            use_async_rollouts mcore_generation_config sglang_cfg sglang_server sglang_router sglang_kwargs trtllm_cfg
            trtllm_kwargs dynamo_cfg""",
        VLLM: """async_engine expose_http_server skip_tokenizer_init use_tqdm load_format enable_prefix_caching
            use_deep_gemm num_first_layers_in_bf16 num_last_layers_in_bf16 pow2_weight_scaling_factors
            pow2_activation_scaling_factors quantization_ignored_layer_kws is_mx enable_vllm_metrics_logger
            vllm_metrics_logger_interval http_refit_api_key_env_var http_refit_server_port zmq_refit_server_port
            reset_encoder_cache_after_weight_update reasoning_parser_plugin tool_parser_plugin enforce_monotonicity
            enable_thinking""",
        f"{GENERATION}.vllm_kwargs": """compilation_config max_num_seqs max_num_batched_tokens enable_chunked_prefill
            enable_prefix_caching block_size moe_backend attention_backend attention_config kernel_config
            disable_custom_all_reduce async_scheduling enable_flashinfer_autotune mamba_ssm_cache_dtype
            speculative_config disable_log_stats language_model_only mamba_cache_mode mamba_cache_dtype mamba_block_size
            mamba_backend gdn_prefill_backend linear_backend all2all_backend distributed_executor_backend
            kv_cache_memory_bytes cpu_offload_gb calculate_kv_scales cudagraph_capture_sizes max_cudagraph_capture_size
            optimization_level performance_mode disable_cascade_attn disable_hybrid_kv_cache_manager
            max_num_partial_prefills long_prefill_token_threshold model_loader_extra_config load_format
            skip_mm_profiling limit_mm_per_prompt mm_processor_cache_gb enable_return_routed_experts""",
        "data": "num_workers num_prompts_per_dataloader custom_dataloader",
        "env": "should_log_nemo_gym_responses math.num_workers",
        "logger": """num_val_samples_to_print monitor_gpus gpu_monitoring tensorboard mlflow.artifact_location swanlab
            wandb.log_nemo_gym_full_result_tables wandb.group wandb.tags wandb.notes""",
        "cluster": "master_port_range_low master_port_range_high segment_size",
    }
)

# What we do in another way, or leave out, with a warning: the value that leaves it off, and what happens instead.
REPLACED: dict[str, tuple[Any, str]] = {
    "grpo.use_best_at_k": (False, "is not applied, here or in NeMo-RL"),
    "grpo.use_combined_training": (False, "is not applied, here or in NeMo-RL"),
    f"{MEGATRON}.fp8_cfg": (False, "policy.precision takes the place of FP8, and needs more memory"),
    f"{MEGATRON}.mtp_num_layers": (0, "no multi-token head is trained or saved, and the loss has no term for one"),
    f"{VLLM}.kv_cache_dtype": ("auto", "is not applied: the cache is in policy.precision"),
}

_LOGS = "use logger.wandb_enabled, logger.tensorboard_enabled or logger.mlflow_enabled"
_OWN_CONFIG = "use policy.hf_config_overrides"

# What we lack: the value that leaves it off, as null and an empty value also do, and the nearest thing that we have.
LACKING: dict[str, tuple[Any, str]] = {
    "grpo.val_start_at": (-1, "validation runs every grpo.val_period steps from the start"),
    "loss_fn.positive_example_nll_weight": (0, "the loss has no such term"),
    "checkpointing.pretrained_checkpoint": (None, "export it to Hugging Face's format, for policy.model_name"),
    "policy.quant_cfg": (None, "training is in bfloat16 or float32"),
    "policy.tokenizer.tokenizer_kwargs": (None, "save a tokenizer with them, for policy.tokenizer.name"),
    "policy.optimizer.kwargs.amsgrad": (False, "AdamW is the plain one"),
    "policy.optimizer.kwargs.nesterov": (False, "SGD has plain momentum"),
    f"{DTENSOR}.automodel_kwargs.freeze_config": (None, "all weights are trained, or a LoRA adapter"),
    f"{MEGATRON}.model_overrides": (None, _OWN_CONFIG),
    f"{MEGATRON}.freeze_config": (None, "all weights are trained"),
    f"{MEGATRON}.moe_router_num_groups": (None, _OWN_CONFIG),
    f"{MEGATRON}.moe_router_group_topk": (None, _OWN_CONFIG),
    f"{MEGATRON}.optimizer.fp16": (False, "training is in bfloat16 or float32"),
    f"{MEGATRON}.scheduler.weight_decay_incr_style": ("constant", "weight decay is constant"),
    f"{GENERATION}.stop_strings": (None, f"use {GENERATION}.stop_token_ids"),
    f"{GENERATION}.ignore_eos": (False, "a reply ends at a stop token"),
    f"{GENERATION}.quant_cfg": (None, "engines run in policy.precision"),
    f"{GENERATION}.real_quant": (False, "engines run in policy.precision"),
    f"{GENERATION}.vllm_kwargs.hf_overrides": (None, _OWN_CONFIG),
    f"{VLLM}.logprobs_mode": ("processed_logprobs", "logprobs are those that were sampled from"),
    f"{VLLM}.http_server_serving_chat_kwargs.enable_auto_tools": (True, "tool calls are always parsed"),
    "data.use_multiple_dataloader": (False, "list the datasets in data.train.data_path, each with a `weight`"),
    "env.math.verifier_type": ("math", "write the verifier as a function, for env.reward"),
    "env.math.stop_strings": (None, f"use {GENERATION}.stop_token_ids"),
    "env.should_mask_flagged_samples": (True, "an episode that Gym flags is always left out of the loss"),
    "logger.mlflow.run_id": (None, "a resume continues the run that `mlflow_id` in logger.log_dir names"),
    "logger.swanlab_enabled": (False, _LOGS),
}

# Sections that we lack. While their `enabled` is false, nothing in them counts.
LACKING_SECTIONS = {
    "on_policy_distillation": "this trainer runs GRPO only",
    "policy.draft": "no draft model is trained",
    "policy.reward_model_cfg": "this trainer runs GRPO only",
    f"{MEGATRON}.fp4_cfg": "training is in bfloat16 or float32",
}

# The sections that make a file a recipe for something else.
OTHER_ALGORITHMS = ("sft", "dpo", "rm", "ppo", "distillation", "eval")

TOOL_PARSERS = {
    "hermes": "hermes",
    "qwen3_coder": "qwen3_xml",
    "qwen3_xml": "qwen3_xml",
    "llama3_json": "llama3_json",
    "mistral": "mistral",
    "nemotron_json": "nemotron_json",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v3",
    "glm45": "glm45",
    "glm47": "glm45",
    "openai": "harmony",
    "gemma4": "gemma4",
    "lfm2": "lfm2",
}
THINK_PARSERS = (
    None,
    "deepseek_r1",
    "deepseek_v3",
    "qwen3",
    "nano_v3",
    "super_v3",
    "ultra_v3",
    "nemotron_v3",
    "glm45",
    "openai_gptoss",
    "gemma4",
)

# What they write for null.
NULLS: dict[str, tuple[Any, ...]] = {
    f"{GENERATION}.top_k": (-1, 0),
    "policy.tokenizer.chat_template": ("default",),
    "policy.max_grad_norm": (0,),
}

# The keys of ours that take their default where a recipe of theirs has null.
NEVER_NULL = _under(
    {
        "policy": "hf_config_overrides router_replay.enabled",
        MEGATRON: "freeze_moe_router",
        VLLM: "pipeline_parallel_size enable_expert_parallel",
    }
)

CHECKPOINT_METRICS = {
    "val_reward": "val:accuracy",
    "val:reward": "val:accuracy",
    "val:total_reward/mean": "val:accuracy",
    "train:total_reward/mean": "train:reward",
}
