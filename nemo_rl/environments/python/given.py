"""The functions that are given to `nemo_rl.train`, and the references by which its config names them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_rl.config.schema import EnvConfig
from nemo_rl.environments.python.extras import extras_named_by
from nemo_rl.environments.python.in_process import lending
from nemo_rl.environments.python.pickling import pickle_function
from nemo_rl.environments.python.reward_forms import RewardFunction
from nemo_rl.environments.python.spawner import require_signature, signature_of
from nemo_rl.errors import InputError

type Function = Callable[..., Any]
type Rewards = Function | Sequence[Function | str]  # A text is a reference, as in `env.reward`.


@dataclass(frozen=True)
class Given:
    parameter: str  # of `nemo_rl.train`
    functions: Mapping[str, Function]  # by reference
    overrides: Sequence[str]

    def provide(self, env: EnvConfig) -> AbstractContextManager[None]:
        """Put the functions where their references say: in pickles, or with `env.in_process`, in memory."""
        if env.in_process:
            return lending(self.functions)
        for reference, function in self.functions.items():
            Path(reference.rpartition(":")[0]).write_bytes(pickle_function(function, self.parameter))
        return nullcontext()


def give(reward: Rewards | None, agent: Function | None, folder: Path) -> Given:
    """Check the functions' parameters, and name files in `folder` for them."""
    if reward is not None and agent is not None:
        raise InputError("reward: cannot be combined with agent, which returns the reward itself")
    try:
        if agent is not None:
            return _give_agent(agent, folder)
        return Given("reward", {}, ()) if reward is None else _give_rewards(reward, folder)
    except TypeError as error:
        raise InputError(f"{'reward' if agent is None else 'agent'}: {error}") from None


def _give_agent(agent: Function, folder: Path) -> Given:
    require_signature(agent, "client", "row", keywords=extras_named_by(signature_of(agent)))
    reference = f"{folder}/agent.pickle:function"
    overrides = ["env=python", f"env.agent={_quoted(reference)}", f"env.reward={_quoted(EnvConfig().reward)}"]
    return Given("agent", {reference: agent}, overrides)


def _give_rewards(reward: Rewards, folder: Path) -> Given:
    listed: Sequence[Any] = reward if isinstance(reward, list | tuple) else [reward]
    is_list = listed is reward
    functions = {}
    references = []
    for index, each in enumerate(listed):
        if is_list and isinstance(each, str):
            references.append(each)
            continue
        name = _name_of(each)
        RewardFunction(each, name if is_list else "")
        references.append(f"{folder}/reward_{index}.pickle:{name}")
        functions[references[-1]] = each
    value = _quoted(references if is_list else references[0])
    return Given("reward", functions, ["env=python", f"env.reward={value}", "env.agent=null"])


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))  # A lambda's is `<lambda>`.


def _quoted(value: str | Sequence[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
