"""The command line. `examples/run_grpo.py` is `nemo-rl train`. Each command imports only what it needs."""

import argparse
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from nemo_rl.config.paths import expand
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.shipped import recipe_names

if TYPE_CHECKING:
    from nemo_rl.config.schema import Config

log = logging.getLogger("nemo_rl")


class _Command(NamedTuple):
    """A command that runs on a config. Its function takes the config, a redactor and its options."""

    function: str  # `module:name`, imported only when it is called; it returns the exit code
    summary: str
    options: tuple[str, ...] = ()


_COMMANDS = {
    "train": _Command("nemo_rl.run:run", "train, or resume training"),
    "check": _Command(
        "nemo_rl.commands.check:check", "find what would go wrong, before any queue", options=("no_weights",)
    ),
    "eval": _Command(
        "nemo_rl.commands.evaluate:evaluate",
        "score a model or a checkpoint on an environment",
        options=("checkpoint", "samples"),
    ),
    "prefetch": _Command("nemo_rl.commands.prefetch:prefetch", "fetch and build all that an offline run needs"),
    "gym-host": _Command("nemo_rl.commands.gym_host:host", "serve Gym to a trainer in another container"),
}


class _StderrHandler(logging.Handler):
    """Prints the log, with secrets masked once a config has said what they are."""

    def __init__(self) -> None:
        super().__init__()
        self.redact: Callable[[str], str] = str

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # `sys.stderr` is looked up each time, because the progress bar replaces it.
        print(label + self.redact(self.format(record)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command and end the process: with 2 for wrong input, and with 1 for any other failure."""
    arguments = _parse_arguments(argv)
    sys.dont_write_bytecode = False  # Without cached bytecode, every start would compile torch anew.
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    _exit_on_signals()
    try:
        code = _dispatch(arguments, handler)
    except InputError as error:
        log.error("%s", error)
        code = 2
    except ComponentError as error:
        log.error("%s", error, exc_info=error.__cause__)
        code = 1
    except Exception:
        log.exception("driver: an unexpected failure")
        code = 1
    # Everything has been closed. A thread that is still inside torch must not hold up or abort the interpreter's end.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _parser() -> argparse.ArgumentParser:
    recipes = f"Recipes: {', '.join(recipe_names())}."
    parser = argparse.ArgumentParser(prog="nemo-rl", description="GRPO for language models.", epilog=recipes)
    parser.set_defaults(multirun=False, cfg=None, config_only=False)
    commands = parser.add_subparsers(dest="command", required=True)

    summaries = {name: command.summary for name, command in _COMMANDS.items()}
    summaries["convert"] = "print a recipe, NeMo-RL's too, as a short one of ours"
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=recipes)
        command.add_argument("--config", default="quickstart", help="a YAML file, ours or NeMo-RL's, or a recipe")
        command.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; see docs/config.md")

    train = commands.choices["train"]
    train.add_argument("-m", "--multirun", action="store_true", help="run each combination of key=a,b in turn")
    train.add_argument("--cfg", choices=["job"], help="print the composed config, and do not train")

    check = commands.choices["check"]
    check.add_argument("--config-only", action="store_true", help="look only at the config and the architecture")
    check.add_argument("--no-weights", action="store_true", help="do not load the model to play a real group")

    evaluate = commands.choices["eval"]
    evaluate.add_argument("--checkpoint", type=_path, help="a step_N folder, or the folder above for the latest")
    evaluate.add_argument("--samples", type=int, help="for each row; default: grpo.val_num_generations_per_prompt")

    report = commands.add_parser("report", help="write one HTML page about some runs")
    report.add_argument("runs", nargs="+", type=_path, metavar="RUN", help="a logger.log_dir")
    report.add_argument("-o", "--output", type=_path, default=Path("report.html"))
    report.add_argument(
        "--steps", help="the steps whose rollouts to show, as in 7,100-110; default: evenly spaced ones"
    )
    return parser


def _path(text: str) -> Path:
    return Path(expand(text))


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. Overrides may stand on both sides of a flag, which argparse alone does not allow."""
    parser = _parser()
    arguments, left_over = parser.parse_known_args(argv)
    takes_overrides = "overrides" in arguments
    stray = [word for word in left_over if word.startswith("-") or not takes_overrides]
    if stray:
        parser.error(f"unrecognized arguments: {' '.join(stray)}")
    if takes_overrides:
        arguments.overrides += left_over
    return arguments


def _exit_on_signals() -> None:
    """Make a signal end the process at once. A run, which has things to close, installs handlers of its own."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: os._exit(128 + number))


def _dispatch(arguments: argparse.Namespace, handler: _StderrHandler) -> int:
    if arguments.command == "report":
        return _report(arguments)
    if arguments.command == "convert":
        return _convert(arguments)
    return _run_on_configs(arguments, handler)


def _run_on_configs(arguments: argparse.Namespace, handler: _StderrHandler) -> int:
    """Run the command on its config, or on each config of a sweep until one fails."""
    from omegaconf import OmegaConf

    from nemo_rl.compat.load import load_recipe
    from nemo_rl.config.secrets import Redactor
    from nemo_rl.config.sweep import load_sweep

    command = _COMMANDS[arguments.command]
    options = {name: getattr(arguments, name) for name in command.options}
    load = partial(load_recipe, arguments.config)
    configs = load_sweep(load, arguments.overrides) if arguments.multirun else [load(arguments.overrides)]
    for config in configs:
        redact = Redactor(config)
        handler.redact = redact
        if arguments.cfg:
            separator = "---\n" if arguments.multirun else ""
            _print_yaml(separator + OmegaConf.to_yaml(redact.config()))
        elif arguments.config_only:
            return _check_config(config)
        else:
            code: int = pkgutil.resolve_name(command.function)(config, redact, **options)
            if code:
                return code
            _exit_on_signals()
    return 0


def _check_config(config: "Config") -> int:
    """Finish `check --config-only`, with whatever can be told of the model without the network."""
    from nemo_rl.commands.architecture import check_architecture

    print("The config is valid.")
    finding = check_architecture(config.policy, download=False)
    if finding.level != "ok":
        print(finding.line("architecture"))
    return 2 if finding.level == "PROBLEM" else 0


def _convert(arguments: argparse.Namespace) -> int:
    from nemo_rl.compat.convert import convert

    _print_yaml(convert(arguments.config, arguments.overrides))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from nemo_rl.report import write_report

    write_report(arguments.runs, arguments.output, arguments.steps)
    log.info("The report is in %s.", arguments.output)
    return 0


def _print_yaml(text: str) -> None:
    """Print in UTF-8 whatever the locale is, so that the output can be saved as a recipe."""
    sys.stdout.buffer.write(text.encode())
