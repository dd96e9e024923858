"""Measures what a load, a save, a weight sync and a resume add to each rank's host memory, and a save's stall.

It exits with 1 if one of them adds more than the rank's own shard and 256 MiB. With the tree of version 0.1.0 first on
PYTHONPATH, it times that version's save instead. Megatron on a CPU needs tests/rig/cpu_site on PYTHONPATH.
"""

import argparse
import asyncio
import ctypes
import gc
import importlib.util
import json
import math
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from nemo_rl.config.schema import Config
from nemo_rl.types import PolicySpec

MIB = 2**20
ALLOWANCE = 256 * MIB
IS_FIRST_RELEASE = importlib.util.find_spec("nemo_rl.runtime") is not None
SHAPES = {  # layers, hidden size, feed-forward size, heads and vocabulary
    "0.5b": (24, 896, 4864, 14, 151936),  # Qwen2.5-0.5B
    "small": (8, 512, 4096, 8, 32000),
    "warm-up": (4, 64, 64, 4, 512),
}


@dataclass
class Measured:
    what: str
    seconds: float = 0
    rise: int = 0  # of the rank's resident memory, at its peak, in bytes
    own_shard: int = 0  # in bytes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a model's folder or name")
    parser.add_argument("--shape", choices=SHAPES, default="0.5b")
    parser.add_argument("--backend", choices=["torch", "megatron"], default="torch")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="the ranks share one GPU")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tensor-ranks", type=int, default=1)
    parser.add_argument("--pipeline-ranks", type=int, default=1)
    parser.add_argument("--folder", help="on the disk that is to be timed")
    return parser.parse_args()


def write_model(shape: str, tokenizer: str, folder: Path) -> None:
    layers, hidden, feed_forward, heads, vocabulary = SHAPES[shape]
    config = Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).named_parameters()
    config.save_pretrained(folder)
    weights = {name: torch.full(each.shape, 0.01, dtype=torch.bfloat16) for name, each in tensors}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def make_spec(arguments: argparse.Namespace, model: Path, rank: int) -> PolicySpec:
    files = importlib.import_module("nemo_rl.runtime.model" if IS_FIRST_RELEASE else "nemo_rl.models.files")
    layout = {
        "tensor_model_parallel_size": arguments.tensor_ranks,
        "pipeline_model_parallel_size": arguments.pipeline_ranks,
    }
    policy = {"model_name": str(model), "backend": arguments.backend, "compile": False, "megatron_cfg": layout}
    config = Config.model_validate({"policy": policy})
    precision = "bfloat16" if arguments.device == "cuda" else "float32"
    return PolicySpec(config, files.ModelFiles(config.policy).info, arguments.device, precision, rank, arguments.ranks)


def release_memory() -> None:
    """Otherwise the next measurement could reuse what the allocator has kept."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def measuring(what: str, results: list[Measured]) -> Iterator[Measured]:
    release_memory()
    dist.barrier()
    process = psutil.Process()
    before = process.memory_info().rss
    result = Measured(what)
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            result.rise = max(result.rise, process.memory_info().rss - before)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    started = time.perf_counter()
    cpu_before = time.process_time()
    yield result
    result.rise = max(result.rise, process.memory_info().rss - before)
    dist.barrier()
    result.seconds = time.perf_counter() - started
    done.set()
    watcher.join()
    results.append(result)
    if dist.get_rank() == 0:
        print(
            f"{what}: {result.seconds:.2f} s, {time.process_time() - cpu_before:.2f} s of rank 0's CPU", file=sys.stderr
        )


def make_moments(optimizers: list[torch.optim.Optimizer]) -> None:
    """Give Adam the state that it has after an update."""
    for optimizer in optimizers:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            optimizer.state[parameter] = {name: torch.full_like(parameter, 1e-3) for name in ("exp_avg", "exp_avg_sq")}


def size_of(tensors: list[Any]) -> int:
    storages = (getattr(each, "_local_tensor", each).untyped_storage() for each in tensors)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def measure_start(what: str, spec: PolicySpec, checkpoint: Path | None, results: list[Measured]) -> Any:
    """A rank's own shard is all that it then holds of the weights and the optimizer's state."""
    from nemo_rl.policy.worker import PolicyWorker

    with measuring(what, results) as result:
        worker = PolicyWorker(spec, None, checkpoint)
    held, gradient_buffers = worker._backend.resident()
    for optimizer in worker._backend.optimizers():
        held += [each for group in optimizer.param_groups for each in group["params"]]
        held += [each for state in optimizer.state.values() for each in state.values()]
    result.own_shard = size_of(held)
    if spec.device == "cpu":  # Megatron makes them at its start, on the device. They are no part of a load.
        result.rise -= size_of(gradient_buffers)
    for buffer in gradient_buffers:  # Nothing here uses them.
        buffer.untyped_storage().resize_(0)
    return worker


def measure(spec: PolicySpec, checkpoint: Path) -> list[Measured]:
    results: list[Measured] = []
    elements = sum(map(math.prod, spec.model.weight_shapes.values())) // spec.world_size
    worker = measure_start("load", spec, None, results)
    with measuring("sync, with no engine", results) as result:
        manifest = worker.stage_bucket(first=True)
        while manifest:
            manifest = worker.stage_bucket(first=False)
    result.own_shard = getattr(torch, spec.precision).itemsize * elements
    del worker._sender  # so that four ranks fit a smaller machine
    optimizers = worker._backend.optimizers()
    make_moments(optimizers)
    masters = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    own_state = 3 * sum(getattr(each, "_local_tensor", each).nbytes for each in masters)  # with two moments
    worker._updates = 1
    for which in ("first", "second"):
        if spec.rank == 0:
            shutil.rmtree(checkpoint, ignore_errors=True)
        with measuring(f"{which} save, until written", results) as written:
            with measuring(f"{which} save, until an update may be applied", results) as copied:
                with measuring(f"{which} save, until training goes on", results) as begun:
                    worker.begin_save(checkpoint)
                worker._writer.wait_for_snapshot()
            asyncio.run(worker.finish_save())
        for result in (begun, copied, written):
            result.own_shard = own_state
    del worker
    measure_start("resume", spec, checkpoint, results)
    return results


def measure_first_release(spec: PolicySpec, checkpoint: Path) -> list[Measured]:
    backend = spec.config.policy.backend
    worker = getattr(importlib.import_module(f"nemo_rl.policy.{backend}_policy"), f"{backend.title()}Policy")(spec)
    worker.load(None, None)
    make_moments(worker.optimizers())
    worker._updates = 1
    checkpoint.mkdir(exist_ok=True)
    results: list[Measured] = []
    with measuring("save, until training goes on", results):
        worker.save(checkpoint)
        dist.barrier()
        for path in checkpoint.rglob("*.safetensors") if spec.rank == 0 else ():  # as its driver does
            with path.open("rb") as file:
                os.fsync(file.fileno())
    return results


def run_rank(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    # NCCL refuses two ranks on one GPU only if it takes them for one host.
    os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(psutil.cpu_count() // arguments.ranks, 1))
    store = dist.FileStore(str(folder / "store"), arguments.ranks)
    backend = "nccl" if arguments.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=arguments.ranks)
    for shape in ("warm-up", arguments.shape):  # The first makes the imports and the communicators.
        spec = make_spec(arguments, folder / shape, rank)
        results = (measure_first_release if IS_FIRST_RELEASE else measure)(spec, folder / f"{shape}-saved")
    (folder / f"rank_{rank}.json").write_text(json.dumps([asdict(each) for each in results]))
    dist.destroy_process_group()


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        for shape in ("warm-up", arguments.shape):
            write_model(shape, arguments.tokenizer, folder / shape)
        make_spec(arguments, folder / arguments.shape, 0)  # The ranks inherit its imports.
        release_memory()
        method = "spawn" if arguments.device == "cuda" else "fork"
        torch.multiprocessing.start_processes(run_rank, (arguments, folder), arguments.ranks, start_method=method)
        by_rank = [[Measured(**each) for each in json.loads(path.read_text())] for path in folder.glob("rank_*.json")]
    worst = [
        replace(max(ranks, key=lambda each: each.rise - each.own_shard), seconds=max(each.seconds for each in ranks))
        for ranks in zip(*by_rank, strict=True)
    ]
    for each in worst:
        memory = f"rise_mib={each.rise // MIB} own_shard_mib={each.own_shard // MIB}"
        print(f"{each.what}: seconds={each.seconds:.2f} {memory}")
    return int(not IS_FIRST_RELEASE and any(each.rise > each.own_shard + ALLOWANCE for each in worst))


if __name__ == "__main__":
    raise SystemExit(main())
