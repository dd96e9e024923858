# GSPO: one ratio for each episode, clipped tightly.
defaults:
  - gsm8k
  - _self_

loss_fn:
  sequence_level_importance_ratios: true
  token_level_loss: false
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4

policy:
  train_global_batch_size: 128

logger:
  log_dir: logs/gspo

checkpointing:
  checkpoint_dir: results/gspo
