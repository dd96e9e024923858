"""Starts a model, its environments and the gateway between them, for `train`, `check` and `eval` alike."""

import asyncio
import importlib.util
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl.concurrency import both, together
from nemo_rl.config.schema import EnvConfig, PolicyConfig
from nemo_rl.data.prompts import Prompts
from nemo_rl.engines.limits import require_engine_support
from nemo_rl.environments.gym.environment import GymEnvironment
from nemo_rl.environments.gym.served_model import ServedModel
from nemo_rl.environments.python.agent_environment import AgentEnvironment
from nemo_rl.environments.python.environment import PythonEnvironment
from nemo_rl.environments.routing import EnvironmentRouter
from nemo_rl.errors import InputError
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.endpoint import open_endpoint
from nemo_rl.gateway.judging import JUDGE, Judge, JudgeKeys
from nemo_rl.gateway.server import Gateway
from nemo_rl.job import Job
from nemo_rl.judge.remote import RemoteJudge
from nemo_rl.protocols import Engine, Environment
from nemo_rl.rollout.penalties import Penalties
from nemo_rl.rollout.runner import RolloutRunner, RunLength

if TYPE_CHECKING:
    from nemo_rl.models.files import ModelFiles


@dataclass(frozen=True)
class DriverModel:
    """What the driver holds of the model: everything but its weights."""

    files: "ModelFiles"
    chat_format: ChatFormat


def load_model_info(config: PolicyConfig, needs_weights: bool = True) -> DriverModel:
    """Fetch the model, and read its config, tokenizer and chat template. This blocks for seconds."""
    from nemo_rl.models.files import ModelFiles  # It imports torch, which must not hold up the rest of the start.

    files = ModelFiles(config, needs_weights)
    require_engine_support(config, files.info)
    return DriverModel(files, ChatFormat(files.tokenizer, files.info, config))


def require_back_ends(config: PolicyConfig) -> None:
    """Refuse a trainer or an engine whose package is not installed."""
    for key, name in {"policy.backend": config.backend, "policy.generation.backend": config.generation.backend}.items():
        if not importlib.util.find_spec(name):
            raise InputError(f"{key}: {name} is not installed; add `--extra {name}` to `uv run`")


@dataclass(frozen=True)
class StartedModel[W]:
    """A model that is ready to generate, and the workers that were started for it."""

    model: DriverModel
    engine: Engine
    workers: W
    judge: Judge | None = None  # if the run serves one


async def start_rollouts[W](
    job: Job,
    start_model: Callable[[], Awaitable[StartedModel[W]]],
    data: Sequence[Prompts | None],
    length: RunLength | None = None,
    trained_datasets: Sequence[str] = (),
) -> tuple[RolloutRunner, StartedModel[W]]:
    """Start the environments that `data` needs and the job's model, and join them by a gateway."""
    config = job.config
    chat: asyncio.Future[Chat] = asyncio.get_running_loop().create_future()
    endpoint = open_endpoint(config.policy.generation.gateway)
    job.redact.add(endpoint.token)
    gateway_cleanup = job.add_component("gateway")  # Added first, so that it outlives the environment.
    gateway_cleanup.callback(endpoint.close)
    judge_keys = JudgeKeys(endpoint.url)
    suppliers = {JUDGE: judge_keys.issue} if config.judge.model_name else {}

    parts = [part for prompts in data if prompts for part in prompts.by_environment()]

    def make_environment(env: EnvConfig) -> Environment:
        if env.agent:
            return AgentEnvironment(env, endpoint.url, chat, job.children, suppliers)
        if env.name == "python":
            return PythonEnvironment(env, chat, job.children, suppliers)
        gyms_rows = [prompts for each, prompts in parts if each.name == "nemo_gym"]
        agents = {name: where for prompts in gyms_rows for name, where in prompts.agents.items()}
        served_model = ServedModel.at(endpoint, config.policy, config.grpo.in_flight, bool(config.judge.model_name))
        return GymEnvironment(env, served_model, chat, agents, job.children)

    wanted = {env.label: env for env, _ in parts}
    environments = {label: make_environment(env) for label, env in wanted.items()}
    for label, environment in environments.items():
        job.add_environment(label, environment)

    async def serve() -> StartedModel[W]:
        started = await start_model()
        limits = {"seed": config.grpo.seed, "max_turns": config.grpo.max_rollout_turns}
        chat.set_result(Chat(started.engine, started.model.chat_format, config.policy, **limits))
        judge = started.judge
        if config.judge.url:
            judge = await gateway_cleanup.enter_async_context(aclosing(RemoteJudge(config.judge, job.redact)))
        gateway = Gateway(endpoint, chat.result(), config.policy, judge, judge_keys)
        gateway_cleanup.push_async_callback(gateway.close)
        await gateway.start()
        return started

    # A mistake in the user's file is reported before any worker starts. Gym takes about as long to start as the model.
    await together(*(environments[label].start() for label, env in wanted.items() if env.name == "python"))
    gym = [environments[label].start() for label, env in wanted.items() if env.name == "nemo_gym"]
    _, started = await both(together(*gym), serve())
    router = EnvironmentRouter(environments)
    penalties = Penalties(config.reward_penalties, config.env.nemo_gym, config.grpo, started.model.chat_format.codec)
    max_new_tokens = config.policy.max_new_tokens
    runner = RolloutRunner(router, penalties, config.env, config.grpo, max_new_tokens, length, trained_datasets)
    job.stack.callback(runner.weights.report_unused)  # The job may end before a step's rewards have arrived.
    return runner, started
