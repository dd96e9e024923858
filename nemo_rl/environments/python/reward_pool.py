"""The user's reward functions, called in processes of their own or, with `env.in_process`, in the driver."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.config.schema import EnvConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.environments.python.extras import Supplier, require_supplied, supplying
from nemo_rl.environments.python.in_process import InProcess
from nemo_rl.environments.python.process_pool import ProcessPool
from nemo_rl.environments.python.reward_forms import Form, RewardFunctions
from nemo_rl.environments.python.user_process import LoadError, ProcessDiedError, start_spawner, user_env
from nemo_rl.environments.scores import is_metric, with_part, with_reward
from nemo_rl.errors import InputError, NoRewardError, RolloutError
from nemo_rl.processes.children import Children
from nemo_rl.types import Json, Outcome, Prompt, Rollout

_SCRIPT = Path(__file__).with_name("reward_spawner.py")


class Caller(Protocol):
    """Where the functions run."""

    async def call(self, arguments: Sequence[Any], timeout_s: float) -> Json: ...


@dataclass(frozen=True)
class LoadedFunction:
    """What the driver knows of one function of `env.reward`."""

    index: int
    part: str | None  # its name, if it is in a list
    form: Form
    extras: Sequence[str]  # the parameters of `extras.py` that it names
    needs: Sequence[str]  # those of them that have no default

    def __str__(self) -> str:
        return f"the reward function {self.part}" if self.part else "the reward function"


class RewardPool:
    """Scores replies. Whatever goes wrong in a call fails its rollout, and is never a reward."""

    def __init__(
        self,
        caller: Caller,
        functions: Sequence[LoadedFunction],
        suppliers: Mapping[str, Supplier],
        timeout_s: float,
        redact: Redactor,
    ) -> None:
        for function in functions:
            require_supplied(function.needs, suppliers, str(function))
        self.functions = functions
        self._caller = caller
        self._suppliers = suppliers
        self._timeout_s = timeout_s
        self._redact = redact
        self._parts = [function.part for function in functions if function.part]
        self._entries: list[set[str]] = [set() for _ in functions]  # of the dicts that each has returned
        self._for_replies = [function for function in functions if function.form != "trl"]
        self._for_groups = [function for function in functions if function.form == "trl"]

    async def score_reply(self, rollout: Rollout, outcome: Outcome) -> Outcome:
        """Add what the functions make of one reply. Those in TRL's form are left to the outcome's `score_group`."""
        outcome = await self._score_alone(rollout.prompt, outcome)
        if self._for_groups:
            return replace(outcome, score_group=partial(self._score_group, rollout))
        return self._require_part(outcome)

    async def score(self, text: str, prompt: Prompt) -> float:
        """Return the unweighted reward of a text that no model wrote. Functions in TRL's form have no say in it."""
        outcome = await self._score_alone(prompt, Outcome([], 0.0, text=text))
        return outcome.reward

    async def _score_alone(self, prompt: Prompt, outcome: Outcome) -> Outcome:
        inputs = {
            "text": outcome.text,
            "row": prompt.data,
            "dataset": prompt.dataset,
            "has_output_key": prompt.has_output_key,
        }
        values = await self._call_each(self._for_replies, inputs)
        for function, value in zip(self._for_replies, values, strict=True):
            outcome = self._with_value(outcome, function, value)
        return outcome

    async def _score_group(self, rollout: Rollout, outcomes: Sequence[Outcome]) -> list[Outcome | RolloutError]:
        inputs = {
            "texts": [outcome.text for outcome in outcomes],
            "token_ids": [outcome.turns[-1].generation.token_ids for outcome in outcomes],
            "row": dict.fromkeys(rollout.prompt.columns) | rollout.prompt.data,  # as in a Hugging Face `Dataset`
            "messages": rollout.prompt.params["input"],
            "state": astuple(rollout.state),
        }
        answers = await self._call_each(self._for_groups, inputs)

        def finish(sample: int, outcome: Outcome) -> Outcome | RolloutError:
            try:
                for function, answer in zip(self._for_groups, answers, strict=True):
                    value = answer["values"][sample]
                    if value is None and not function.part:
                        raise NoRewardError(f"{function} returned None, so it does not apply to this row")
                    outcome = self._with_value(outcome, function, value)
                    outcome = _with_logged(outcome, answer["metrics"], answer["columns"][sample])
                return self._require_part(replace(outcome, score_group=None))
            except RolloutError as error:
                return error

        return [finish(sample, outcome) for sample, outcome in enumerate(outcomes)]

    def _with_value(self, outcome: Outcome, function: LoadedFunction, value: Any) -> Outcome:
        try:
            if function.part:
                return with_part(outcome, value, function.part, self._names_taken_from(function, value))
            return with_reward(outcome, value, str(function))
        except RolloutError as error:
            raise RolloutError(self._redact(str(error))) from None

    def _names_taken_from(self, function: LoadedFunction, value: Any) -> set[str]:
        """An entry that an earlier function has ever returned stays its own, also on a row that it does not score."""
        if isinstance(value, dict):
            self._entries[function.index].update(name for name, entry in value.items() if entry is not None)
        in_order = [*self._for_replies, *self._for_groups]
        return set(self._parts).union(*(self._entries[each.index] for each in in_order[: in_order.index(function)]))

    def _require_part(self, outcome: Outcome) -> Outcome:
        if self._parts and not outcome.summed:
            raise NoRewardError(f"no reward function applies to this row: {', '.join(self._parts)} returned None")
        return outcome

    async def _call_each(self, functions: Sequence[LoadedFunction], inputs: Json) -> list[Any]:
        """Call the functions side by side. A failure lets the others end, since cancelling one kills its process."""
        if len(functions) == 1:
            return [await self._call(functions[0], inputs)]
        values = await asyncio.gather(*(self._call(each, inputs) for each in functions), return_exceptions=True)
        for value in values:
            if isinstance(value, BaseException):
                raise value
        return values

    async def _call(self, function: LoadedFunction, inputs: Json) -> Any:
        with supplying(function.extras, self._suppliers) as extras:
            try:
                answer = await self._caller.call((function.index, inputs, extras), self._timeout_s)
            except TimeoutError:
                raise RolloutError(f"{function} was killed after env.reward_timeout_s={self._timeout_s:g}") from None
            except ProcessDiedError:
                raise RolloutError(f"{function}'s process died") from None
            except LoadError as error:
                raise RolloutError(self._redact(f"{function} cannot be loaded again: {error}")) from None
            if "error" in answer:
                raise RolloutError(self._redact(f"{function}: {answer['error']}" if function.part else answer["error"]))
        return answer["result"]


def _with_logged(outcome: Outcome, metrics: Mapping[str, float], columns: Json) -> Outcome:
    """Add what was given to TRL's `log_metric` and `log_extra`. It never takes the place of a part."""
    numbers = {name: value for name, value in metrics.items() if is_metric(value)}
    return replace(outcome, rewards={**numbers, **outcome.rewards}, info=columns | outcome.info)


async def start_reward_pool(
    config: EnvConfig, children: Children, stack: AsyncExitStack, suppliers: Mapping[str, Supplier] | None = None
) -> RewardPool:
    """Returns once one process has loaded `env.reward`, while more start. Closing `stack` ends them all."""
    try:
        caller, about = await _load(config, children, stack)
    except LoadError as error:
        references = ", ".join(config.reward_functions)
        raise InputError(children.redact(f"env.reward: cannot load {references}: {error}")) from None
    functions = [LoadedFunction(index, part, **about[index]) for index, part in enumerate(_part_names(config))]
    return RewardPool(caller, functions, suppliers or {}, config.reward_timeout_s, children.redact)


async def _load(config: EnvConfig, children: Children, stack: AsyncExitStack) -> tuple[Caller, Any]:
    """Returns where the functions run, and what they say of themselves."""
    if config.in_process:
        loaded = InProcess(config.reward_functions, RewardFunctions)
        return loaded, loaded.about
    env = user_env(config.max_processes)
    spawner = await start_spawner("reward function", config.reward_functions, env, children, stack, _SCRIPT)
    first = await spawner.spawn()
    processes = ProcessPool(spawner, first, config.max_processes)
    stack.push_async_callback(processes.close)
    return processes, first.about


def _part_names(config: EnvConfig) -> list[str | None]:
    """Name each function of a list. Of two that have the same name, the second is `NAME_2`."""
    if isinstance(config.reward, str):
        return [None]
    names: list[str | None] = []
    uses: Counter[str] = Counter()
    for reference in config.reward:
        name = reference.rpartition(":")[2]
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return names
