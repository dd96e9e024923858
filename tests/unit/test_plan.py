import pytest

from nemo_rl.errors import InputError
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node
from nemo_rl.placement.plan import make_plan
from nemo_rl.types import ModelInfo
from tests.rig.configs import make_config

APART = {"policy.generation.colocated.enabled": False}
ONE_EACH = {"policy.generation.num_replicas": 4}


def plan(settings, nodes=1, gpus=1, parameters=1.4e9):
    shapes = {f"layers.{index}.all": (int(parameters) // 28,) for index in range(28)}
    model = ModelInfo("", "", "qwen2", 50000, (), shapes, None, (None,) * 28, 1536, 8960, 256)
    config = make_config({"policy.backend": "megatron", "policy.generation.backend": "vllm"}, settings)
    cards = tuple(Gpu(str(index), 79 * GIB, 80 * GIB) for index in range(gpus))
    return make_plan(config, model, [Node(16, cards, f"node{index}") for index in range(nodes)])


def places(workers):
    return [(place.node, *place.gpus) for _, place in workers]


@pytest.mark.parametrize(
    ("settings", "nodes", "gpus", "ranks", "replicas"),
    [
        ({}, 1, 1, [(0, 0)], [(0, 0)]),
        ({"policy.generation.vllm_cfg.enforce_eager": True}, 1, 1, [(0, 0)], [(0, 0)] * 2),
        (ONE_EACH, 2, 2, [(0, 0), (0, 1), (1, 0), (1, 1)], [(0, 0), (0, 1), (1, 0), (1, 1)]),
        ({"policy.num_workers": 2, **ONE_EACH}, 1, 4, [(0, 0), (0, 1)], [(0, 0), (0, 1)] * 2),
        (APART, 1, 4, [(0, 0), (0, 1)], [(0, 2), (0, 3)]),
        ({**APART, "policy.generation.colocated.resources.gpus_per_node": 1}, 1, 3, [(0, 0), (0, 1)], [(0, 2)]),
        ({**APART, "policy.generation.vllm_cfg.tensor_parallel_size": 2}, 2, 2, [(0, 0), (0, 1)], [(1, 0, 1)]),
        ({**APART, "policy.generation.colocated.resources.num_nodes": 2}, 3, 1, [(0, 0)], [(1, 0), (2, 0)]),
        ({**APART, "policy.generation.backend": "torch", "policy.num_workers": 2}, 2, 0, [(0,), (0,)], [(1,)]),
    ],
)
def test_ranks_and_replicas_are_placed(settings, nodes, gpus, ranks, replicas):
    made = plan(settings, nodes, gpus)
    assert (places(made.ranks), places(made.replicas)) == (ranks, replicas)
    assert all(spec.address == f"node{place.node}" for spec, place in made.ranks)


@pytest.mark.parametrize(
    ("settings", "gpus", "key"),
    [
        (APART, 1, "colocated.enabled"),
        ({}, 0, "vllm needs an NVIDIA GPU"),
        ({"policy.num_workers": 3}, 2, "policy.num_workers"),
        ({"policy.megatron_cfg.tensor_model_parallel_size": 2}, 3, "must divide the 3 ranks"),
        ({"policy.megatron_cfg.expert_model_parallel_size": 4}, 2, "has no experts"),
        ({"policy.generation.vllm_cfg.tensor_parallel_size": 2}, 3, "tensor_parallel_size"),
        ({"cluster.gpu_memory_gib": 16, "grpo.async_grpo.enabled": True}, 1, "do not fit"),
    ],
)
def test_what_cannot_be_placed_is_refused_by_name(settings, gpus, key):
    with pytest.raises(InputError, match=key):
        plan(settings, gpus=gpus)


@pytest.mark.parametrize(("lag", "gpus", "each"), [(0, 1, 2), (1, 1, 1), (2, 1, 2), (2, 2, 1)])
def test_in_async_a_small_model_gets_a_second_replica_only_when_one_cannot_run_every_rollout(lag, gpus, each):
    settings = {"grpo.num_prompts_per_step": 64, "grpo.num_generations_per_prompt": 8}
    settings |= {"grpo.async_grpo.enabled": bool(lag), "grpo.async_grpo.max_trajectory_age_steps": max(lag, 1)}
    made = plan(settings, gpus=gpus, parameters=1.35e8)
    assert len(made.replicas) == each * gpus
    assert sum(spec.max_sequences for spec, _ in made.replicas) >= 512 * (lag + 1)


def test_async_accepts_small_micro_batches_where_sync_would_take_turns():
    tight = {"cluster.gpu_memory_gib": 45, "policy.max_total_sequence_length": 512}
    assert plan(tight).offload
    made = plan({**tight, "grpo.async_grpo.enabled": True})
    assert not made.offload and 1024 <= made.micro_batch_tokens < 4096 and made.peak_bytes < 45 * GIB


def test_trainer_and_engines_take_turns_only_when_they_do_not_fit_together():
    roomy, tight = plan({}), plan({"cluster.gpu_memory_gib": 36})
    assert not roomy.offload and roomy.peak_bytes == roomy.trainer_bytes + roomy.engine_bytes < 79 * GIB
    assert tight.offload and tight.peak_bytes < 36 * GIB


@pytest.mark.parametrize(
    ("settings", "in_background"),
    [
        ({"cluster.host_memory_gib": 64}, True),
        ({"cluster.host_memory_gib": 32}, False),  # The run needs 26 GiB, and a snapshot 16 more.
        ({"cluster.host_memory_gib": 64, "policy.lora_cfg.enabled": True}, False),
    ],
)
def test_a_run_on_a_cpu_keeps_a_snapshot_only_where_it_has_room(settings, in_background):
    [(rank, _)] = plan({"policy.backend": "torch", "policy.generation.backend": "torch", **settings}, gpus=0).ranks
    assert rank.saves_in_background == in_background
