"""A vLLM worker around the simulated GPU."""

import os

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from tests.unit.test_vllm_bursts import Runner


class Worker(WorkerBase):
    def init_device(self):
        self.model_runner = Runner()

    def load_model(self):
        if os.environ.get("WORKER_FAILS"):
            raise RuntimeError("no such GPU")

    def get_kv_cache_spec(self):
        return {"layer": FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)}

    def determine_available_memory(self):
        return 2**16

    def initialize_from_config(self, config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, step):
        self.model_runner.execute_model(step, None)
        return None if step.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar):
        return self.model_runner.sample_tokens(grammar).get_output()
