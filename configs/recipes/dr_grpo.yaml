# Dr. GRPO: neither a reply's length nor its group's spread scales the update.
defaults:
  - gsm8k
  - _self_

grpo:
  normalize_rewards: false

loss_fn:
  constant_denominator: true

logger:
  log_dir: logs/dr_grpo

checkpointing:
  checkpoint_dir: results/dr_grpo
