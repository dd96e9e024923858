# The quick start, generating the next batch while this one trains.
defaults:
  - quickstart
  - _self_

grpo:
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 1
    in_flight_weight_updates: true

loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2.0

logger:
  log_dir: logs/quickstart_async/${policy.backend}-${policy.generation.backend}-seed${grpo.seed}

checkpointing:
  checkpoint_dir: results/quickstart_async/${policy.backend}-${policy.generation.backend}-seed${grpo.seed}
