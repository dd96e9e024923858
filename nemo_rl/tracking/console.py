"""A progress bar, a short line for each step, and warnings that a curve alone would not give."""

import logging
import re
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from nemo_rl.errors import abridged
from nemo_rl.types import Group

log = logging.getLogger(__name__)

_STEP_LINE = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/grad_norm": "grad {:.3g}",
    "train/token_mult_prob_error": "logprob error {:.3f}",
    "train/mean_gen_tokens_per_sample": "length {:.0f}",
    "timing/train/total_step_time": "{:.1f}s",
    "validation/accuracy": "validation accuracy {:.3f}",
    "validation/standard_error": "(standard error {:.3f})",
}
_STALL_WARNING_PERIOD = 3  # steps in a row that learn nothing
_HIGH_LOGPROB_ERROR = 1.1


class ConsoleLog:
    def __init__(self, steps_done: int, total_steps: int, shows_bar: bool = True) -> None:
        console = Console()
        self._bar = Progress(
            "steps",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            # In a file it would appear once, after the closing lines.
            disable=not (shows_bar and console.is_interactive),
            refresh_per_second=1,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=steps_done)
        self._stalled_steps = 0
        self._bar.start()

    def show(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        parts = [text.format(metrics[name]) for name, text in _STEP_LINE.items() if name in metrics]
        self._bar.console.out(f"step {step}  {'  '.join(parts)}", highlight=False)
        for line in _dataset_lines(metrics):
            self._bar.console.out(line, highlight=False)
        self._bar.update(self._task, completed=step)
        _warn_of_lost_rollouts(metrics, groups)
        if step > 0:  # Step 0 is only a validation.
            self._warn_of_stall(metrics, groups)
            _warn_of_logprob_error(metrics)

    def close(self) -> None:
        self._bar.stop()

    def _warn_of_stall(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        has_advantages = metrics.get("train/advantages/min") or metrics.get("train/advantages/max")
        if has_advantages and metrics["train/global_valid_toks"]:
            self._stalled_steps = 0
            return
        self._stalled_steps += 1
        if self._stalled_steps % _STALL_WARNING_PERIOD == 0:
            log.warning("Nothing has been learnt for %d steps: %s.", self._stalled_steps, _stall_cause(metrics, groups))


def _dataset_lines(metrics: Mapping[str, float]) -> list[str]:
    """Gives the validation score of each dataset, if there are several."""
    lines = []
    for key, rows in metrics.items():
        match = re.fullmatch(r"validation/(?!rewards/)(.+)/num_rows", key)
        prefix = key.removesuffix("num_rows")
        if match and f"{prefix}accuracy" in metrics:
            error = metrics.get(f"{prefix}standard_error")
            spread = "" if error is None else f" (standard error {error:.3f})"
            lines.append(
                f"  {match[1]}: {metrics[f'{prefix}accuracy']:.3f}{spread} on {rows:.0f} row{'s' * (rows != 1)}"
            )
    return lines if len(lines) > 1 else []


def _stall_cause(metrics: Mapping[str, float], groups: Sequence[Group]) -> str:
    distinct_rewards = [{episode.reward for episode in group.episodes if episode.num_sampled} for group in groups]
    rejected_as_equal = metrics["train/num_rejected_groups"] and all(len(rewards) == 1 for rewards in distinct_rewards)
    if metrics["train/global_valid_toks"] or rejected_as_equal:
        return "no reward spread within any group. The task is too hard or too easy, or the reward is constant"
    return "no trainable token. Prompts are too long, or every episode is truncated and filtered, or masked"


def _warn_of_lost_rollouts(metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
    failures = [(group, episode) for group in groups for episode in group.episodes if episode.status == "failed"]
    if failures:
        group, episode = failures[0]
        error = abridged(episode.error or "")
        log.warning("%d rollouts failed, and were left out. Row %d: %s", len(failures), group.row, error)
    for phase in ("train", "validation"):
        if count := metrics.get(f"{phase}/num_overlong_prompts"):
            log.warning("%d %s prompts are too long for policy.max_total_sequence_length.", count, phase)
    if count := metrics.get("validation/num_failed"):
        log.warning("%d validation rollouts failed, and are not in the accuracy.", count)


def _warn_of_logprob_error(metrics: Mapping[str, float]) -> None:
    error = metrics.get("train/token_mult_prob_error", 1.0)
    if error <= _HIGH_LOGPROB_ERROR:
        return
    if metrics["train/max_trajectory_age"]:
        cause = "lag: lower grpo.async_grpo.max_trajectory_age_steps or the learning rate, and correct for it"
    else:
        cause = (
            "token drift (an agent that changes ids, or calls another model), a missed weight sync, or "
            "tokens at the edge of top-p or top-k"
        )
    log.warning("Sampler and trainer disagree: logprob error %.3g. The likely cause is %s.", error, cause)
