"""Chooses the quickest way to run that fits the GPUs and the hosts."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nemo_rl.config.schema import Config
from nemo_rl.errors import InputError
from nemo_rl.placement.census import Census
from nemo_rl.placement.judges import Judges
from nemo_rl.placement.memory import GIB, MOST_SEQUENCES, TrainerMemory, engine_memory, trainer_memory
from nemo_rl.placement.places import Place
from nemo_rl.placement.sharing import GpuMemory, Sharing

# What the processes themselves take of a host, with their libraries.
_DRIVER_AND_RAY = 4 * GIB
_RANK_PROCESS = 4 * GIB
_ENGINE_PROCESSES = 5 * GIB  # for each of a replica's GPUs
_USABLE_HOST_SHARE = 0.95  # Ray ends workers beyond that.


@dataclass(frozen=True)
class Room:
    """What a run has: its places, and the memory of the smallest GPU and host among them."""

    training: Sequence[Place]  # empty if nothing is trained
    generating: Sequence[Place]
    gpu_budget: int
    gpu_bytes: int  # of the whole card
    host_budget: float  # infinite if it is not known
    cores_per_node: int
    judges: Judges


@dataclass(frozen=True)
class Choice:
    config: Config  # with `policy.activation_checkpointing` and `policy.optimizer_cpu_offload` decided
    memory: GpuMemory
    host_bytes: int  # on the fullest node
    host_budget: float  # what may be used there
    saves_in_background: bool  # whether the hosts have room for a snapshot of the trainer

    @property
    def fullness(self) -> float:
        """The larger of the shares that it needs of a GPU and of a host. Up to 1, it fits."""
        return max(self.memory.least / self.memory.budget, self.host_bytes / self.host_budget)


def choose(config: Config, census: Census, room: Room) -> Choice:
    """Return the first way that has room to spare, or else the roomiest that fits, or else the nearest to it."""
    choices = []
    for choice in _choices(config, census, room):
        if choice.memory.is_roomy and choice.fullness <= 1:
            return choice
        choices.append(choice)
    return min(choices, key=lambda choice: (max(choice.fullness, 1), choice.memory.enough))


def _choices(config: Config, census: Census, room: Room) -> Iterator[Choice]:
    """Yield each way that the config leaves open, from the quickest to the slowest."""
    policy = config.policy
    engine = engine_memory(config, census, len(room.generating))
    utilization = policy.generation.vllm_cfg.gpu_memory_utilization
    asked_bytes = int(utilization * room.gpu_bytes) if utilization else None
    host_budget = room.host_budget * _USABLE_HOST_SHARE
    for offloads in _open(policy.optimizer_cpu_offload):
        for recomputes in _open(policy.recomputes or policy.activation_checkpointing):
            savings = {"activation_checkpointing": recomputes, "optimizer_cpu_offload": offloads}
            decided = config.changed({"policy": policy.changed(savings)})
            trainer = trainer_memory(decided, census, len(room.training)) if room.training else TrainerMemory()
            for sharing in _sharings(config):
                memory = GpuMemory(room.gpu_budget, sharing, trainer, engine, 1, asked_bytes, room.judges.gpu_bytes)
                memory = replace(memory, replicas=_replicas_per_gpu(config, census, memory, room))
                snapshots = _host_bytes(memory, room, snapshots=True) <= host_budget
                yield Choice(decided, memory, _host_bytes(memory, room, snapshots), host_budget, snapshots)


def _open(setting: bool | None) -> tuple[bool, ...]:
    return (False, True) if setting is None else (setting,)


def _sharings(config: Config) -> list[Sharing]:
    colocated = config.policy.generation.colocated
    turns = [Sharing.TURNS, Sharing.TURNS_IN_PLACE]
    if not colocated.enabled:
        return [Sharing.APART]
    if config.grpo.lag or colocated.offload is False:
        return [Sharing.TOGETHER]
    return turns if colocated.offload else [Sharing.TOGETHER, *turns]


def _host_bytes(memory: GpuMemory, room: Room, snapshots: bool) -> int:
    """Add up the fullest node. Pinned copies count throughout, since they are kept from turn to turn."""
    trainer = memory.trainer
    parked = trainer.state if memory.sharing is Sharing.TURNS else 0
    rank = _RANK_PROCESS + trainer.on_host + parked + trainer.snapshot * snapshots
    sleeps = memory.sharing.takes_turns and bool(room.training)
    engine = _ENGINE_PROCESSES + memory.engine.sleeping_copy * sleeps
    by_node = Counter({0: _DRIVER_AND_RAY + room.judges.host_bytes})
    for place in room.training:
        by_node[place.node] += rank
    for place in room.generating:
        by_node[place.node] += engine * memory.replicas * len(place.gpus)
    for _, place in room.judges.replicas:
        by_node[place.node] += _ENGINE_PROCESSES * len(place.gpus)
    return max(by_node.values())


def _replicas_per_gpu(config: Config, census: Census, memory: GpuMemory, room: Room) -> int:
    """Count the replicas on one GPU. A small model is bound by its engine's CPU loop, so several use a GPU better."""
    generation = config.policy.generation
    grpo = config.grpo
    places = len(room.generating)
    if generation.num_replicas:
        if generation.num_replicas > places and not generation.colocated.enabled:  # NCCL takes one member a GPU.
            raise InputError("policy.generation.num_replicas: at most one for each GPU unless colocated")
        return math.ceil(generation.num_replicas / places)
    if generation.backend != "vllm" or not generation.colocated.enabled:
        return 1
    size = census.size
    is_on_v1 = census.has_experts and not (census.model.vllm_v2 and config.policy.allows_vllm_v2)
    if is_on_v1 or census.model.plain_reason or generation.vllm_cfg.enforce_eager:  # It may get no bursts.
        useful = 4 if size < 1e9 else 2 if size < 4e9 else 1
    elif grpo.lag and grpo.in_flight <= MOST_SEQUENCES * places:
        useful = 1  # The trainer fills the gaps that one engine leaves, and a second would only slow it.
    else:
        useful = 2 if size < 1e9 else 1
    cores_per_gpu = room.cores_per_node * len({place.node for place in room.generating}) // places
    most = min(useful, cores_per_gpu // 3, grpo.in_flight // (64 * places))
    together = replace(memory, sharing=Sharing.TOGETHER)
    return next((count for count in range(most, 1, -1) if replace(together, replicas=count).is_roomy), 1)
