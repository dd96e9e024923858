# Generation runs ahead of training, and weights change under running requests.
defaults:
  - gsm8k
  - _self_

grpo:
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 2
    in_flight_weight_updates: true

loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_type: tis
  truncated_importance_sampling_ratio: 2.0

logger:
  log_dir: logs/async_grpo

checkpointing:
  checkpoint_dir: results/async_grpo
