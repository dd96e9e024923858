# GRPO as first published: a KL term, and each episode weighs the same.
defaults:
  - gsm8k
  - _self_

loss_fn:
  token_level_loss: false
  reference_policy_kl_penalty: 0.04

logger:
  log_dir: logs/grpo_kl

checkpointing:
  checkpoint_dir: results/grpo_kl
