# GRPO on grade-school maths, on one GPU. The algorithms' recipes are short diffs over this one.
defaults:
  - grpo
  - _self_

data:
  train:
    data_path: hf://datasets/openai/gsm8k/main/train-*.parquet
  validation:
    data_path: hf://datasets/openai/gsm8k/main/test-*.parquet
  default:
    input_key: question

grpo:
  num_prompts_per_step: 64
  num_generations_per_prompt: 8
  max_num_epochs: 3
  val_at_start: true
  val_at_end: true

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  backend: megatron
  optimizer:
    kwargs:
      lr: 2.0e-6
  generation:
    backend: vllm
    max_new_tokens: 512

logger:
  log_dir: logs/gsm8k

checkpointing:
  checkpoint_dir: results/gsm8k
