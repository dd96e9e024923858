"""Wires a run together, and takes it apart again: success, error and signal all unwind the same exit stack."""

import asyncio
import importlib.util
import logging
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import filelock

from nemo_rl.algorithm.packing import Packing
from nemo_rl.checkpoint import Checkpoints
from nemo_rl.concurrency import in_thread, together
from nemo_rl.config.schema import Config
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.prompts import load_prompts
from nemo_rl.environments.gym_env import GymEnvironment
from nemo_rl.environments.python_env import PythonEnvironment
from nemo_rl.errors import InputError
from nemo_rl.gateway.chat import Chat
from nemo_rl.gateway.chat_format import ChatFormat
from nemo_rl.gateway.server import Gateway
from nemo_rl.grpo import Loop, planned_steps
from nemo_rl.protocols import Environment
from nemo_rl.rollout.dealer import Dealer
from nemo_rl.rollout.episodes import Player
from nemo_rl.runtime.children import Children
from nemo_rl.runtime.fleet import Fleet
from nemo_rl.runtime.plan import make_plan
from nemo_rl.tracking.files import write_config
from nemo_rl.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_POLICIES = {
    "torch": "nemo_rl.policy.torch_policy:TorchPolicy",
    "megatron": "nemo_rl.policy.megatron_policy:MegatronPolicy",
}
_ENGINES = {"torch": "nemo_rl.engines.torch_engine:TorchEngine", "vllm": "nemo_rl.engines.vllm_engine:VllmEngine"}
_CLOSE_TIMEOUT_S = 30
_OTHER_DESCRIPTORS = 128


async def _shutdown_environments(environments: dict[str, Environment]) -> None:
    """The only way that environments close: each once, however often this is called, and whatever the others do."""
    closing = [_close(f"environment {name}", environments.pop(name).close) for name in list(environments)]
    await asyncio.gather(*closing)


async def _close(name: str, close: Callable[[], Awaitable[None]]) -> None:
    try:
        await asyncio.wait_for(close(), _CLOSE_TIMEOUT_S)
    except Exception as error:
        log.warning("%s did not close cleanly: %r", name, error)


class Run:
    def __init__(self, config: Config, redact: Redactor) -> None:
        self._config, self._redact, self._started = config, redact, time.monotonic()
        self._prompts, self._validation = load_prompts(config.data)
        self._stop, self._looping, self._signal = asyncio.Event(), False, 0

    async def execute(self) -> int:
        """Returns the exit code, unless it raises."""
        async with AsyncExitStack() as stack:
            work = asyncio.create_task(self._work(stack))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number, work)
            with suppress(asyncio.CancelledError):
                await work
        return 128 + self._signal if self._signal else 0

    def _on_signal(self, number: int, work: asyncio.Task[None]) -> None:
        """Only the work is ever cancelled, so no signal cuts the way down short."""
        self._signal = self._signal or number
        if number != signal.SIGINT and self._looping and self._config.checkpointing.enabled:
            log.warning("%s: saving, and then stopping.", signal.Signals(number).name)
            self._stop.set()
        elif not work.cancelling():
            work.cancel()

    async def _work(self, stack: AsyncExitStack) -> None:
        config, checkpoints = self._config, self._claim_folders(stack)
        start, seed = checkpoints.start, config.grpo.seed if config.data.shuffle else None
        dealer = Dealer(len(self._prompts), config.grpo.max_num_epochs, seed, start.dealt, start.pending)
        if start.step >= config.grpo.max_num_steps or not dealer.left:
            await in_thread(self._study_model, checkpoints)
            log.info("Nothing is left to train: %s is the end of this run.", checkpoints.latest)
            return
        fleet, environment = await self._start(stack, checkpoints)
        log.info("Ready after %.0f s, at step %d.", time.monotonic() - self._started, start.step)
        rows, tokenizer = len(self._prompts), self._files.tokenizer
        tracker = Tracker(config, self._redact, start.step, planned_steps(config, rows), rows, dealer, tokenizer)
        stack.push_async_callback(tracker.close)
        shares_prompts = self._files.info.plain_reason is None
        loop = Loop(
            config=config,
            prompts=self._prompts,
            validation=self._validation,
            dealer=dealer,
            player=Player(environment, config),
            policy=fleet.policy,
            engine=fleet.engine,
            weights=fleet.weights,
            packing=Packing(
                self._plan.micro_batch_tokens,
                self._plan.num_shares,
                shares_prompts,
                config.loss_fn.needs_whole_episodes,
            ),
            tracker=tracker,
            checkpoints=checkpoints,
            describe=self._describe,
        )
        if (seconds := config.checkpointing.must_save_after_s) is not None:
            asyncio.get_running_loop().call_later(self._started + seconds - time.monotonic(), self._stop.set)
        self._looping = True
        await fleet.supervise(loop.run(self._stop))
        log.info("The logs are in %s.", config.logger.log_dir)
        if checkpoints.latest:
            log.info("The model is in %s.", checkpoints.latest / "model")

    async def _start(self, stack: AsyncExitStack, checkpoints: Checkpoints) -> tuple[Fleet, Environment]:
        """The environment, the trainer and the engines start side by side."""
        config = self._config
        children, gateway = Children(config, self._redact), Gateway(config.policy)
        self._redact.add(gateway.token)
        fleet, environments = Fleet(config, children), dict[str, Environment]()
        stack.push_async_callback(_close, "workers", fleet.close)
        stack.push_async_callback(_close, "gateway", gateway.close)
        stack.push_async_callback(_shutdown_environments, environments)

        chat: asyncio.Future[Chat] = asyncio.get_running_loop().create_future()
        if config.env.name == "python":
            environments["python"] = PythonEnvironment(config.env, chat, children)
        else:
            wanted = (self._validation.agents if self._validation else {}) | self._prompts.agents
            environments["nemo_gym"] = GymEnvironment(config, chat, gateway, wanted, children)

        async def start_workers() -> None:
            chat_format, nodes = await together(in_thread(self._study_model, checkpoints), fleet.reserve())
            self._plan = make_plan(config, self._files.info, nodes)
            classes = _POLICIES[config.policy.backend], _ENGINES[config.policy.generation.backend]
            await fleet.start(self._plan, *classes, checkpoints.latest)
            chat.set_result(Chat(fleet.engine, chat_format, config))
            await gateway.serve(chat.result())

        await together(environments[config.env.name].start(), start_workers())
        return fleet, environments[config.env.name]

    def _claim_folders(self, stack: AsyncExitStack) -> Checkpoints:
        config = self._config
        folders = {Path(config.logger.log_dir).resolve(): "logger.log_dir"}
        if config.checkpointing.enabled:
            folders[Path(config.checkpointing.checkpoint_dir).resolve()] = "checkpointing.checkpoint_dir"
        for folder, key in folders.items():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"{key}: another run is using {folder}") from None
            except OSError as error:
                raise InputError(f"{key}: {error}") from None
        checkpoints = Checkpoints(config.checkpointing)
        checkpoints.require(
            {
                "data.train.data_path": self._prompts.fingerprint,
                "data.shuffle": config.data.shuffle,
                "grpo.seed": config.grpo.seed,
                "policy.optimizer.name": config.policy.optimizer.name,
                "policy.lora_cfg": config.policy.lora_cfg.model_dump() if config.policy.lora_cfg.enabled else None,
            }
        )
        return checkpoints

    def _study_model(self, checkpoints: Checkpoints) -> ChatFormat:
        from nemo_rl.runtime.model import ModelFiles  # imports torch

        policy = self._config.policy
        self._files = ModelFiles(policy)
        checkpoints.require({"policy.model_name": self._files.info.fingerprint})
        return ChatFormat(self._files.tokenizer, self._files.info, policy)

    def _describe(self, checkpoint: Path) -> None:
        self._files.save(checkpoint / "model", self._plan.ranks[0][0].precision)
        write_config(checkpoint, self._redact.config())


def run(config: Config, redact: Redactor) -> int:
    """Returns the exit code, unless it raises."""
    backends = {"policy.backend": config.policy.backend, "policy.generation.backend": config.policy.generation.backend}
    for key, name in backends.items():
        if not importlib.util.find_spec(name):
            raise InputError(f"{key}: {name} is not installed; add `--extra {name}` to `uv run`")
    config = _within_descriptor_limit(config)
    if config.grpo.lag and not config.loss_fn.use_importance_sampling_correction:
        log.warning("Async rollouts come from older weights: consider loss_fn.use_importance_sampling_correction=true.")
    return asyncio.run(Run(config, redact).execute())


def _within_descriptor_limit(config: Config) -> Config:
    """A rollout holds a connection to Gym, and Gym holds one to the gateway. Raise the limit, or else run fewer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 3 * config.env.max_concurrency + _OTHER_DESCRIPTORS
    if soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 <= limit < wanted:
        return config
    rollouts = max((limit - _OTHER_DESCRIPTORS) // 3, 1)
    log.warning("With a limit of %d open files, at most %d rollouts run at once. See `ulimit -n`.", limit, rollouts)
    return config.model_copy(update={"env": config.env.model_copy(update={"max_concurrency": rollouts})})
