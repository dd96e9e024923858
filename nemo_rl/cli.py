"""The command line: `nemo-rl train`, and `examples/run_grpo.py`, which is the same."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from nemo_rl.config.compose import load_config, recipe_names
from nemo_rl.config.secrets import Redactor
from nemo_rl.errors import ComponentError, InputError

log = logging.getLogger("nemo_rl")


class _Handler(logging.Handler):
    redact: Callable[[str], str] = str

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(label + self.redact(self.format(record)), file=sys.stderr)  # looked up late: the progress bar wraps it


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(prog="nemo-rl", description="GRPO for language models.")
    train = parser.add_subparsers(dest="command", required=True).add_parser("train", help="train, or resume training")
    train.add_argument("--config", default="quickstart", help=f"a YAML file, or one of: {', '.join(recipe_names())}")
    train.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; see docs/config.md")
    arguments, later = parser.parse_known_args(argv)  # Overrides may stand on both sides of --config.
    if flags := [word for word in later if word.startswith("-")]:
        train.error(f"unrecognized arguments: {' '.join(flags)}")
    code = _train(arguments.config, arguments.overrides + later)
    # Everything has been closed. A thread that is still inside torch must not hold up or abort the interpreter's end.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _train(recipe: str, overrides: Sequence[str]) -> int:
    sys.dont_write_bytecode = False  # as for our children
    log.addHandler(handler := _Handler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # until the run has something to close
        signal.signal(number, lambda number, _: os._exit(128 + number))
    try:
        config = load_config(recipe, overrides)
        handler.redact = redact = Redactor(config)
        from nemo_rl.run import run

        return run(config, redact)
    except InputError as error:
        log.error("%s", error)
        return 2
    except ComponentError as error:
        log.error("%s", error, exc_info=error.__cause__)
        return 1
    except Exception:
        log.exception("driver: an unexpected failure")
        return 1
