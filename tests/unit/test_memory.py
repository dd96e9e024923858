"""The estimates of memory, against sums done on paper for Nemotron 3 Nano and Qwen3-8B, and what autograd keeps."""

import numpy as np
import pytest
import torch

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.placement.activations import token_bytes
from nemo_rl.placement.census import Census
from nemo_rl.placement.memory import GIB, engine_memory, trainer_memory
from nemo_rl.types import Segment
from tests.rig import megatron_cpu
from tests.rig.families import make_case
from tests.rig.plans import NANO_LAYERS, config_with, described, nano, plan_for
from tests.rig.targets import Target
from tests.rig.trainer import Trainer

PARAMETERS = 31.58e9
IN_EXPERTS = 29.37e9


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return nano(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    return described(tmp_path_factory.mktemp("dense"), "qwen3", num_hidden_layers=36, **sizes)


def trainer(model, settings, ranks=16, has_reference=False):
    config = config_with(settings | {"loss_fn.reference_policy_kl_penalty": 0.1 * has_reference})
    return trainer_memory(config, Census.of(model), ranks)


def engine(model, settings):
    return engine_memory(config_with(settings), Census.of(model), places=1)


@pytest.mark.parametrize(
    ("layout", "dense_share", "expert_share"),
    [
        ({}, 1, 1),
        ({"cp": 4}, 1, 1),
        ({"tp": 2}, 1 / 2, 1),
        ({"ep": 8}, 1, 1 / 8),
        ({"ep": 4, "etp": 2}, 1, 1 / 8),
        ({"tp": 2, "cp": 4, "ep": 8}, 1 / 2, 1 / 8),
    ],
)
def test_a_rank_holds_its_share_of_the_experts_and_of_the_rest(hybrid, layout, dense_share, expert_share):
    held = (PARAMETERS - IN_EXPERTS) * dense_share + IN_EXPERTS * expert_share
    memory = trainer(hybrid, layout)
    assert memory.state == pytest.approx(2 * held + 12 * PARAMETERS / 16, rel=0.005)
    assert 4 * held < memory.gradients < 4 * held + 6 * GIB
    assert trainer(hybrid, layout, has_reference=True).at_rest - memory.at_rest == pytest.approx(2 * held, rel=0.005)


def test_the_fullest_of_uneven_stages_counts(dense, hybrid):
    layer = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 12288
    first = 5 * layer + 151936 * 4096
    assert trainer(dense, {"pp": 8}, ranks=8).state == pytest.approx(14 * first, rel=0.001)
    most_expert_layers = max(NANO_LAYERS[start : start + 13].count("E") for start in range(0, 52, 13))
    experts = 14 * IN_EXPERTS * most_expert_layers / 23
    assert experts < trainer(hybrid, {"pp": 4}, ranks=4).state < experts + 14 * (PARAMETERS - IN_EXPERTS) / 2


def test_offloading_moves_megatrons_masters_and_moments_and_torchs_moments(dense):
    for backend, moved in (("megatron", 12), ("torch", 8)):
        plain = trainer(dense, {"policy.backend": backend}, ranks=4)
        offloaded = trainer(dense, {"policy.backend": backend, "policy.optimizer_cpu_offload": True}, ranks=4)
        assert plain.state - offloaded.state == offloaded.on_host == pytest.approx(moved * 8.19e9 / 4, rel=0.001)


def test_lora_needs_gradients_and_moments_for_its_adapter_only(dense):
    layer = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 12288)
    adapter = 8 * 36 * layer
    memory = trainer(dense, {"policy.lora_cfg.enabled": True}, ranks=1)
    assert 4 * adapter <= memory.gradients - GIB < 5 * adapter
    assert memory.state == pytest.approx(2 * 8.19e9 + 14 * adapter, rel=0.005)
    assert trainer(dense, {"policy.lora_cfg.enabled": True}, ranks=1, has_reference=True) == memory


def test_sequence_and_context_parallelism_divide_all_of_the_activations(dense):
    whole = trainer(dense, {}).per_token
    norms = (36 + 1) * 4 * 4096 * 2  # One more layer's worth is the gradients.
    assert trainer(dense, {"tp": 2}).per_token == norms + (whole - norms) / 2
    assert trainer(dense, {"tp": 2, "sp": True}).per_token == whole / 2
    assert trainer(dense, {"tp": 2, "sp": True, "cp": 4}).per_token == whole / 8


def test_experts_with_tensor_parallelism_imply_sequence_parallelism(hybrid):
    assert trainer(hybrid, {"tp": 2}).per_token == trainer(hybrid, {}).per_token / 2


def test_a_hybrids_cache_has_keys_for_its_attention_layers_and_a_state_for_its_mamba_layers(hybrid):
    def cache(context, **layout):
        return engine(hybrid, {"policy.max_total_sequence_length": 50_000 + context, **layout}).least_cache / 2

    keys_and_values = 6 * 2 * 256 * 2
    assert cache(3000) - cache(2000) == 1000 * keys_and_values
    assert cache(3000, vllm_tp=8) - cache(2000, vllm_tp=8) == 1000 * keys_and_values / 2  # It has 2 key heads.
    states = 23 * 64 * 64 * 128 * 4
    assert states < engine(hybrid, {}).per_sequence < 1.5 * states


def test_an_engine_runs_no_more_sequences_than_its_cache_has_states_for(hybrid):
    layout = {"tp": 2, "ep": 8, "pp": 2, "grpo.num_prompts_per_step": 4096}
    spec, _ = plan_for(hybrid, layout, nodes=4).replicas[0]
    assert 64 < spec.max_sequences < spec.kv_bytes / (23 * 64 * 64 * 128 * 4) < 1024


def test_an_engines_stages_and_tensor_ranks_divide_its_weights(hybrid):
    weights = engine(hybrid, {"vllm_tp": 2, "vllm_pp": 2, "vllm_ep": True}).weights
    assert weights == pytest.approx(2 * PARAMETERS / 4 * 12 / 11.5, rel=0.01)  # A stage has 12 of 23 expert layers.


def kept_bytes(worker, tokens):
    """Add up the memory of what autograd saves in a pass over one sequence."""
    ids = np.arange(tokens) % 250
    segment = Segment(token_ids=ids, sampled=np.arange(tokens) >= tokens - 8, logprobs=np.zeros(tokens, np.float32))
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        worker.update(pack([Sample([segment], advantage=1.0, weight=1.0)], Packing(tokens)), lr=0.0)
    return sum(storage.nbytes() for storage in storages.values())


EIGHTH_OF_NANO = {
    "hidden_size": 336,
    "head_dim": 128,
    "num_key_value_heads": 1,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 1,
    "chunk_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 232,
    "moe_shared_expert_intermediate_size": 464,
}
EIGHTH_OF_QWEN3_30B = {
    "hidden_size": 256,
    "head_dim": 128,
    "num_key_value_heads": 1,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 96,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("nemotron_h", {**EIGHTH_OF_NANO, "layers_block_type": ["mamba", "moe", "attention", "moe"]}),
        ("nemotron_h", {**EIGHTH_OF_NANO, "layers_block_type": ["mamba", "mamba", "attention", "mamba"]}),
        ("qwen3_moe", EIGHTH_OF_QWEN3_30B),
    ],
)
async def test_a_tokens_activations_are_about_what_megatron_keeps(tmp_path, monkeypatch, family, sizes):
    megatron_cpu.install(monkeypatch.setattr)
    path = make_case(family, tmp_path, **sizes)
    started = await Trainer.start(Target("megatron", "torch", "cpu", "bfloat16"), path, tmp_path)
    kept = (kept_bytes(started.worker, 256) - kept_bytes(started.worker, 128)) / 128
    assert 0.9 < token_bytes(Census.of(started.files.info), 2) / kept < 1.3
