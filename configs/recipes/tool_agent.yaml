# An agent that calls tools over several turns, async, on one GPU. The environment is one of Gym's own.
defaults:
  - async_grpo
  - _self_
  - override env: nemo_gym

env:
  nemo_gym:
    num_copies: 4
    config_paths: [resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml]

data:
  train:
    data_path: ${shipped:examples/data/counter_train.jsonl}
  validation:
    data_path: null
  default:
    input_key: null

grpo:
  num_prompts_per_step: 16
  max_rollout_turns: 8

policy:
  max_total_sequence_length: 2048
  generation:
    max_new_tokens: 256

logger:
  log_dir: logs/tool_agent

checkpointing:
  checkpoint_dir: results/tool_agent
