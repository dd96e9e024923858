"""GRPO for language models. The command line and the config are the public surface; these modules are not."""
