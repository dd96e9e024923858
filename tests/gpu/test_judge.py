"""A policy and a judge on one GPU, both on vLLM, for one of Gym's own servers. Trainer and engine take turns."""

import os

import pytest

from nemo_rl.shipped import ROOT
from tests.gpu.conftest import MODEL
from tests.rig.judged import check_three_judged_steps, gym_settings
from tests.rig.launch import Experiment

SETTINGS = {
    "env.nemo_gym.venv": os.environ.get("GYM_VENV"),
    "cluster.gpus_per_node": 1,
    "cluster.gpu_memory_gib": 20,
    "policy.compile": False,
    "policy.optimizer.kwargs.lr": 1e-5,
    "policy.generation.backend": "vllm",
    "policy.generation.max_new_tokens": 48,
    "policy.generation.colocated.offload": True,
    "policy.generation.vllm_cfg.enforce_eager": True,
    "judge.vllm_cfg.enforce_eager": True,
}


@pytest.mark.slow
def test_a_gym_server_completes_three_steps_with_our_judge_on_the_policys_gpu(tmp_path):
    run = Experiment(tmp_path, MODEL, gym_settings("equivalence_llm_judge", MODEL) | SETTINGS)
    with run.start(env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "4"}) as driver:
        assert driver.wait(400) == 0
        print(driver.output)
    check_three_judged_steps(run)
    assert "KV cache" in next(run.logs.rglob("judge_0.log")).read_text()  # vLLM says how large it is.
    print(run.episodes()[0]["info"]["judge_evaluations"][0]["response"]["output"])
