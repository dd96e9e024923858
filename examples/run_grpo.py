"""Train with GRPO: `uv run examples/run_grpo.py [--config NAME_OR_FILE] [key=value ...]`."""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
