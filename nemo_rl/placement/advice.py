"""Says what a plan expects, and looks for a layout that fits where it does not."""

import logging
from collections import Counter
from collections.abc import Sequence

from nemo_rl.config.schema import Config, MegatronConfig, VllmConfig
from nemo_rl.placement.census import Census
from nemo_rl.placement.layouts import Changes, working_layouts
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Node
from nemo_rl.placement.places import divide, in_teams
from nemo_rl.placement.plan import Plan, find_room
from nemo_rl.placement.savings import Choice, choose
from nemo_rl.types import ModelInfo

log = logging.getLogger(__name__)


def describe_gpus(plan: Plan) -> str:
    assert plan.choice
    memory = plan.choice.memory
    judge = f", beside {memory.judge_bytes / GIB:.0f} for the judge" if memory.judge_bytes else ""
    return (
        f"about {plan.peak_bytes / GIB:.0f} of {memory.budget / GIB:.0f} GiB a GPU: "
        f"{plan.trainer_bytes / GIB:.0f} for the trainer "
        f"({len(plan.ranks)} ranks, micro-batches of {plan.micro_batch_tokens} tokens) and "
        f"{plan.engine_bytes / GIB:.0f} for engines ({len(plan.replicas)} replicas)"
        f"{', taking turns' if plan.offload else ''}{judge}"
    )


def describe_savings(config: Config, choice: Choice) -> str:
    """Say what the plan has turned on that `config` left open. Without any, return nothing."""
    decided = choice.config.policy
    done = []
    if decided.recomputes and not config.policy.recomputes:
        done.append("recomputes layers (policy.activation_checkpointing)")
    if decided.optimizer_cpu_offload and not config.policy.optimizer_cpu_offload:
        done.append("keeps the optimizer in host memory (policy.optimizer_cpu_offload)")
    if config.checkpointing.enabled and not choice.saves_in_background:
        done.append("waits while each checkpoint is written, since the host has no room for a snapshot")
    return f"To fit, the trainer {', and '.join(done)}. That changes its speed, not its results." if done else ""


def describe_shortage(choice: Choice) -> str:
    """Say what a choice that does not fit is short of."""
    memory = choice.memory
    needs = []
    if memory.least > memory.budget:
        needs.append(f"{memory.least / GIB:.0f} GiB of a GPU that has {memory.budget / GIB:.0f}")
    if choice.host_bytes > choice.host_budget:
        needs.append(f"{choice.host_bytes / GIB:.0f} GiB of a host that can give {choice.host_budget / GIB:.0f}")
    return f"needs {' and '.join(needs)}"


def log_plan(config: Config, plan: Plan) -> None:
    if not plan.choice:
        return
    log.info("Memory: %s; %.0f GiB a host.", describe_gpus(plan), plan.choice.host_bytes / GIB)
    if savings := describe_savings(config, plan.choice):
        log.info(savings)
    if plan.choice.fullness > 1:
        log.warning("This run may not fit: it %s. `nemo-rl check` looks for a layout.", describe_shortage(plan.choice))


def propose_layout(config: Config, model: ModelInfo, nodes: Sequence[Node], judge: ModelInfo | None) -> str:
    """Name the nearest layout that fits these nodes, or say why none does."""
    changes, choice = best_layout(config, model, nodes, judge)
    if choice.fullness > 1:
        ways_out = ["more GPUs", "a shorter policy.max_total_sequence_length"]
        if not config.policy.lora_cfg.enabled:
            ways_out.append("LoRA")
        return f"No layout fits: the best {describe_shortage(choice)}. Use {', or '.join(ways_out)}."
    overrides = " ".join(f"policy.{key}={str(value).lower()}" for key, value in changes.items())
    return f"The nearest layout that fits: {overrides}"


def best_layout(
    config: Config, model: ModelInfo, nodes: Sequence[Node], judge: ModelInfo | None
) -> tuple[Changes, Choice]:
    """Search the layouts. One that has room to spare, and the optimizer on its GPUs, beats a nearer one."""
    census = Census.of(model)
    unsplit = config.policy.changed({"megatron_cfg": MegatronConfig(), "generation.vllm_cfg": VllmConfig()})
    training, gpus = divide(unsplit, config.cluster, nodes, model)
    judge_census = Census.of(judge) if judge else None
    engine_gpus = list(Counter(place.node for place in gpus).values())
    tried = []
    for changes in working_layouts(config.policy, model, len(training), engine_gpus):
        changed = config.changed({"policy": config.policy.changed(changes)})
        generating = in_teams(gpus, changed.policy.generation.vllm_cfg.gpus)
        choice = choose(changed, census, find_room(changed, nodes, training, generating, judge_census))
        offloads = choice.config.policy.optimizer_cpu_offload and not config.policy.optimizer_cpu_offload
        if choice.fullness <= 1 and choice.memory.is_roomy and not offloads:
            return changes, choice
        tried.append((changes, choice))
    return min(tried, key=lambda each: (max(each[1].fullness, 1), not each[1].memory.is_roomy))
