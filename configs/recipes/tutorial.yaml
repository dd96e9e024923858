# docs/tutorial.md: two weighted datasets, a reward in parts, a judge, and greedy validation by dataset.
defaults:
  - grpo
  - _self_

data:
  train:
    data_path:
      - name: digits
        data_path: ${shipped:examples/data/largest_digit_train.jsonl}
        weight: 3
      - name: things
        data_path: ${shipped:examples/data/things.jsonl}
        weight: 1
        split_validation_size: 0.25
        reward:  # in place of env.reward
          - ${shipped:examples/tutorial/rewards.py}:judged
          - ${shipped:examples/tutorial/rewards.py}:brief
  validation:
    data_path:
      - name: digits
        data_path: ${shipped:examples/data/largest_digit_validation.jsonl}

env:
  reward:
    - ${shipped:examples/tutorial/rewards.py}:correct
    - ${shipped:examples/tutorial/rewards.py}:brief
  reward_weights:
    brief: 0.25

judge:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 8
  val_period: 4
  val_at_start: true
  val_pass_above: 0.5  # Being brief is not enough to pass.

policy:
  max_total_sequence_length: 512
  optimizer:
    kwargs:
      lr: 3.0e-5
  generation:
    max_new_tokens: 12
    val_temperature: 0

logger:
  log_dir: logs/tutorial

checkpointing:
  checkpoint_dir: results/tutorial
  save_period: 100
