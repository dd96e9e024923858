"""`spawner.py` for an agent: each call takes its programs with it when it ends.

Usage: agent_spawner.py FILE_OR_MODULE:FUNCTION SOCKET
"""

import os
import sys
from typing import Any

import psutil

from nemo_rl.environments.python.agent_function import AgentFunction  # It imports openai, which the forks then share.
from nemo_rl.environments.python.programs import find_programs, mark_programs, own_programs
from nemo_rl.environments.python.spawner import Source, main


class Agent:
    """The user's function, as the driver calls it."""

    def __init__(self, source: Source) -> None:
        mark_programs()
        self._reaper = psutil.Process().parents()[1]  # The first is the spawner.
        self._function = AgentFunction(source)
        [programs] = find_programs(self._reaper, [os.getpid()]).values()  # Those of the import serve all calls.
        self.about = {**self._function.about, "programs": [each.pid for each in programs]}

    async def __call__(self, number: int, *arguments: Any) -> Any:
        with own_programs(number, self._reaper):
            return await self._function(*arguments)


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1], load=Agent)
