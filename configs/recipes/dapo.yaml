# DAPO: a higher upper clip, dynamic sampling, and a penalty on overlong replies.
defaults:
  - gsm8k
  - _self_

grpo:
  use_dynamic_sampling: true
  reward_shaping:
    enabled: true
    overlong_buffer_length: 128

loss_fn:
  ratio_clip_max: 0.28
  ratio_clip_c: 10

policy:
  train_global_batch_size: 128

logger:
  log_dir: logs/dapo

checkpointing:
  checkpoint_dir: results/dapo
