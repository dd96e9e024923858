# Two turns against a Gym environment of our own, in examples/gym/. It runs on a laptop.
defaults:
  - quickstart
  - _self_

env:
  nemo_gym:
    root: ${shipped:examples/gym}
    config_paths: [running_max.yaml]

data:
  train:
    data_path: ${shipped:examples/data/running_max_train.jsonl}
  validation:
    data_path: ${shipped:examples/data/running_max_validation.jsonl}

logger:
  log_dir: logs/multi_turn

checkpointing:
  checkpoint_dir: results/multi_turn
