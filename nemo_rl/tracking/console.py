"""A progress bar, a short line for each step, and warnings that a curve alone would not give."""

import logging
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from nemo_rl.types import Group

log = logging.getLogger(__name__)

_LINE = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:+.4f}",
    "train/grad_norm": "grad {:.3g}",
    "train/token_mult_prob_error": "logprob error {:.3f}",
    "train/mean_gen_tokens_per_sample": "length {:.0f}",
    "timing/train/total_step_time": "{:.1f}s",
    "validation/accuracy": "validation accuracy {:.3f}",
}
_STALLED_STEPS = 3
_HIGH_LOGPROB_ERROR = 1.1


class Display:
    def __init__(self, done: int, total: int) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        console = Console()
        self._bar = Progress(
            "steps",
            *columns,
            console=console,
            disable=not console.is_interactive,  # In a file it would appear once, after the closing lines.
            refresh_per_second=1,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._stalled = 0
        self._bar.start()

    def show(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        parts = [text.format(metrics[name]) for name, text in _LINE.items() if name in metrics]
        self._bar.console.out(f"step {step}  {'  '.join(parts)}", highlight=False)
        self._bar.update(self._task, completed=step)
        failed = [(group.row, e.error) for group in groups for e in group.episodes if e.status == "failed"]
        if failed:
            log.warning("%d rollouts failed, and were left out. Row %d: %.500s", len(failed), *failed[0])
        for part in ("train", "validation"):
            if count := metrics.get(f"{part}/num_overlong_prompts"):
                log.warning("%d %s prompts are too long for policy.max_total_sequence_length.", count, part)
        if count := metrics.get("validation/num_failed"):
            log.warning("%d validation rollouts failed, and are not in the accuracy.", count)
        if step:
            self._diagnose(metrics, groups)

    def close(self) -> None:
        self._bar.stop()

    def _diagnose(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        spread = metrics.get("train/advantages/min") or metrics.get("train/advantages/max")
        self._stalled = 0 if spread and metrics["train/global_valid_toks"] else self._stalled + 1
        if self._stalled and self._stalled % _STALLED_STEPS == 0:
            all_equal = all(len({e.reward for e in group.episodes if e.num_sampled}) == 1 for group in groups)
            cause = (
                "no reward spread within any group. The task is too hard or too easy, or the reward is constant"
                if metrics["train/global_valid_toks"] or (metrics["train/num_rejected_groups"] and all_equal)
                else "no trainable token. Prompts are too long, or every episode is truncated and filtered, or masked"
            )
            log.warning("Nothing has been learnt for %d steps: %s.", self._stalled, cause)
        if (error := metrics.get("train/token_mult_prob_error", 1.0)) > _HIGH_LOGPROB_ERROR:
            cause = (
                "lag: lower grpo.async_grpo.max_trajectory_age_steps or the learning rate, and correct for it"
                if metrics["train/max_trajectory_age"]
                else "token drift (an agent that changes ids, or calls another model), a missed weight sync, or "
                "tokens at the edge of top-p or top-k"
            )
            log.warning("Sampler and trainer disagree: logprob error %.3g. The likely cause is %s.", error, cause)
