"""The shipped recipes for Nemotron Nano v3."""

import pytest
from safetensors.torch import load_file

from nemo_rl.config.compose import load_config
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node
from nemo_rl.placement.plan import make_plan
from nemo_rl.shipped import ROOT
from tests.rig.launch import Driver, read_lines
from tests.rig.plans import nano

BIAS = "backbone.layers.1.mixer.gate.e_score_correction_bias"
ROUTER = "backbone.layers.1.mixer.gate.weight"
TRAINED = (
    "backbone.layers.0.mixer.in_proj.weight",
    "backbone.layers.1.mixer.experts.7.up_proj.weight",
    "backbone.layers.3.mixer.k_proj.weight",
)


def test_the_real_model_fits_the_recipes_cluster(tmp_path):
    config = load_config("nano_v3")
    node = Node(128, tuple(Gpu(str(index), 79 * GIB, 80 * GIB) for index in range(config.cluster.gpus_per_node)))
    plan = make_plan(config, nano(tmp_path), [node] * config.cluster.num_nodes)
    assert plan.peak_bytes <= 79 * GIB
    assert plan.micro_batch_tokens >= config.policy.max_total_sequence_length


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_tiny_model_trains_and_resumes_through_gym_in_the_real_ones_kind_of_layout(tmp_path):
    megatron = load_config("nano_v3").policy.megatron_cfg.changed({"expert_model_parallel_size": 4})
    assert megatron.sequence_parallel
    assert (megatron.tensor_model_parallel_size, megatron.context_parallel_size) == (2, 2)
    command = [ROOT / "examples/run_grpo.py", "--config", "nano_v3_tiny", "policy.backend=megatron"]
    command += [f"policy.megatron_cfg.{key}={value}" for key, value in megatron]
    command += ["policy.num_workers=4", "cluster.gpus_per_node=0", "data.validation.data_path=null"]
    command += ["policy.generation.max_new_tokens=24", "policy.optimizer.kwargs.lr=1e-3"]  # so that some replies score

    for last_step in (1, 2):
        with Driver([*command, f"grpo.max_num_steps={last_step}"], tmp_path) as driver:
            assert driver.wait(900) == 0
            assert f"at step {last_step - 1}" in driver.output

    metrics = read_lines(tmp_path / "logs/nano_v3_tiny/metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    for line in metrics:
        assert line["train/grad_norm"] > 0
        assert line["train/token_mult_prob_error"] < 1.001  # At step 2, the engine has the checkpoint's weights.

    start = load_file(ROOT / "examples/tiny_nano/model.safetensors")
    end = {}
    for file in (tmp_path / "results/nano_v3_tiny/step_2/model").glob("*.safetensors"):
        end |= load_file(file)
    change = {name: (end[name] - start[name]).abs().max().item() for name in start}
    assert all(change[name] > 0 for name in TRAINED)
    assert change[ROUTER] == 0
    assert change[BIAS] == pytest.approx(
        2 * megatron.moe_router_bias_update_rate
    )  # Once before the resume, once after.
