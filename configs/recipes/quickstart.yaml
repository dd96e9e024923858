# The small model learns to pick the largest of three numbers, scored by Gym's multiple-choice server.
defaults:
  - grpo
  - _self_
  - override env: nemo_gym

env:
  nemo_gym:
    config_paths: [resources_servers/mcqa/configs/mcqa.yaml]

data:
  train:
    data_path: ${shipped:examples/data/largest_train.jsonl}
  validation:
    data_path: ${shipped:examples/data/largest_validation.jsonl}

grpo:
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_num_steps: 12
  val_period: 0
  val_at_start: true
  val_at_end: true

policy:
  max_total_sequence_length: 512
  optimizer:
    kwargs:
      lr: 3.0e-5
  generation:
    max_new_tokens: 16

logger:
  log_dir: logs/quickstart/${policy.backend}-${policy.generation.backend}-seed${grpo.seed}

checkpointing:
  checkpoint_dir: results/quickstart/${policy.backend}-${policy.generation.backend}-seed${grpo.seed}
  save_period: 100
