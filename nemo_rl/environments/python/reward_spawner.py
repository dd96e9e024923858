"""`spawner.py` for reward functions. Usage: reward_spawner.py FILE_OR_MODULE:FUNCTION... SOCKET"""

import sys

from nemo_rl.environments.python.reward_forms import RewardFunctions
from nemo_rl.environments.python.spawner import main

if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1], load=RewardFunctions)
