# docs/tutorial.md: goes on from the first stage's checkpoint with numbers of two digits, and stays close to it.
defaults:
  - tutorial
  - _self_

data:
  train:
    data_path:
      - name: tens
        data_path: ${shipped:examples/data/largest_train.jsonl}
        split_validation_size: 0.05

judge:
  model_name: null

loss_fn:
  reference_policy_kl_penalty: 0.01

grpo:
  max_num_steps: 4

logger:
  log_dir: logs/tutorial_stage_2

checkpointing:
  checkpoint_dir: results/tutorial_stage_2
  resume_from: results/tutorial/step_8
