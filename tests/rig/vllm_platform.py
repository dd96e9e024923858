"""A platform under which vLLM's own processes run without a GPU. vLLM imports it before most of itself."""

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "tests.rig.vllm_worker.Worker"

    @classmethod
    def update_block_size_for_backend(cls, config):
        pass
