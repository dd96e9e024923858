# Qwen3-8B on two nodes of eight H100s: the first trains and the second generates. docs/slurm.md works out its memory.
defaults:
  - gsm8k
  - _self_

cluster:
  num_nodes: 2
  gpus_per_node: 8

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 4096
  megatron_cfg:
    tensor_model_parallel_size: 2
  generation:
    max_new_tokens: 3072  # It thinks before it answers.
    colocated:
      enabled: false

logger:
  log_dir: logs/qwen3_8b_two_nodes

checkpointing:
  checkpoint_dir: results/qwen3_8b_two_nodes
