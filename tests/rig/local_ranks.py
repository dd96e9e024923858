"""Many Megatron ranks with no Ray. They are forked from a process that has made the imports, so they start quickly."""

import asyncio
import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager

import torch
import torch.distributed as dist

from nemo_rl.concurrency import together
from nemo_rl.models.files import ModelFiles
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.types import PolicySpec
from nemo_rl.weights.buckets import BUCKET_ELEMENTS, tensors_in
from nemo_rl.workers.ranks import Ranks
from tests.rig import megatron_cpu
from tests.rig.configs import make_config
from tests.rig.trainer import Trainer

_KEYS = {
    "tp": "tensor_model_parallel_size",
    "sp": "sequence_parallel",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "recompute": "activation_checkpointing",
}
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "nemo_rl.policy.megatron.backend", "peft"])
_CONTEXT = multiprocessing.get_context("spawn") if torch.cuda.device_count() else _FORKS  # CUDA forbids forks.
_worker = None  # in a rank's process


def layout(ranks, **sizes):
    return {"policy.num_workers": ranks} | {f"policy.megatron_cfg.{_KEYS[key]}": each for key, each in sizes.items()}


def _start(spec, store, checkpoint):
    global _worker
    torch.set_num_threads(1)
    BUCKET_ELEMENTS.update(cpu=1, cuda=1)  # so that a tiny model takes many
    if spec.device == "cpu":
        megatron_cpu.install()
    else:  # NCCL refuses two ranks on one GPU only if it takes them for one host.
        os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    _worker = PolicyWorker(spec, dist.FileStore(store, spec.world_size), checkpoint)


def _call(method, *arguments):
    result = getattr(_worker, method)(*arguments)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def _engine_weights():
    sent = {}
    manifest = _worker.stage_bucket(True)
    while manifest:
        tensors = tensors_in(manifest, _worker._sender._buffer)
        sent |= {name: tensor.to("cpu", torch.float32, copy=True).numpy() for name, tensor in tensors}
        manifest = _worker.stage_bucket(False)
    return sent


class _Rank:
    def __init__(self):
        self.process = ProcessPoolExecutor(1, _CONTEXT)

    async def run(self, function, *arguments):
        return await asyncio.wrap_future(self.process.submit(function, *arguments))

    def __getattr__(self, method):
        return lambda *arguments: self.run(_call, method, *arguments)


class ManyRanks(Trainer):
    @classmethod
    @asynccontextmanager
    async def started(cls, target, path, folder, settings, checkpoint=None):
        self = cls()
        self.config = make_config(target.settings, {"policy.model_name": path, "cluster.gpus_per_node": None}, settings)
        self.files, self.folder = ModelFiles(self.config.policy), folder
        parallel, count = self.config.policy.megatron_cfg, self.config.policy.num_workers
        stage_ranks = parallel.tensor_model_parallel_size * parallel.context_parallel_size
        self.dp_size = count // stage_ranks // parallel.pipeline_model_parallel_size
        self.ranks = [_Rank() for _ in range(count)]
        self.policy = Ranks(self.ranks, self.dp_size, stage_ranks)
        store = str(folder / f"store{next(self.folders)}")
        specs = [
            PolicySpec(self.config, self.files.info, target.device, target.precision, rank, count)
            for rank in range(count)
        ]
        try:
            await together(
                *(rank.run(_start, spec, store, checkpoint) for rank, spec in zip(self.ranks, specs, strict=True))
            )
            yield self
        finally:
            for rank in self.ranks:  # After one has failed, the others wait for it in a collective.
                for process in rank.process._processes.values():
                    process.kill()
                rank.process.shutdown()

    async def engine_weights(self):
        """As the last rank has them."""
        return (await together(*(rank.run(_engine_weights) for rank in self.ranks)))[-1]

    async def write(self, folder):
        await self.policy.begin_save(folder)
        await self.policy.finish_save()
