"""Times Megatron's forward and backward pass over one micro-batch of random tokens, and measures its memory."""

import argparse
import os
import tempfile
import time
import uuid
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.config.compose import load_config
from nemo_rl.models.files import ModelFiles
from nemo_rl.policy.megatron.backend import MegatronBackend
from nemo_rl.types import MicroBatch, PolicySpec, Segment

WARM_UP_PASSES = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--context-ranks", type=int, default=1, help="they share one GPU, so only memory is telling")
    parser.add_argument("--one-by-one", action="store_true", help="then measure again, with a product for each expert")
    return parser.parse_args()


def random_batch(sequences: int, length: int, vocab_size: int) -> MicroBatch:
    rows = np.random.default_rng(0).integers(vocab_size, size=(sequences, length))
    segments = [Segment(row, np.arange(length) > 0, np.zeros(length, np.float32)) for row in rows]
    [batch] = pack([Sample([segment], 1.0, 1 / rows.size) for segment in segments], Packing(rows.size))
    return batch


def measure(backend: MegatronBackend, batch: MicroBatch, passes: int) -> str:
    seconds = []
    for _ in range(WARM_UP_PASSES + passes):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        resting_bytes = torch.cuda.memory_allocated()
        started = time.perf_counter()
        backend.backward([batch], keep=0.0, is_last=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    activation_gib = (torch.cuda.max_memory_allocated() - resting_bytes) / 2**30
    return f"pass_s={median(seconds[WARM_UP_PASSES:]):.4f} activation_gib={activation_gib:.2f}"


def run_rank(rank: int, arguments: argparse.Namespace, store_path: str) -> None:
    # NCCL refuses two ranks on one GPU only if it takes them for one host.
    os.environ.update(NCCL_HOSTID=uuid.uuid4().hex, NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    ranks = arguments.context_ranks
    settings = {
        "policy.model_name": arguments.model,
        "policy.backend": "megatron",
        "policy.optimizer.name": "torch.optim.SGD",
        "policy.max_total_sequence_length": arguments.length,
        "policy.megatron_cfg.context_parallel_size": ranks,
        "data.train.data_path": "unused",
    }
    config = load_config("grpo", [f"{key}={value}" for key, value in settings.items()])
    model = ModelFiles(config.policy).info
    spec = PolicySpec(config, model, "cuda", "bfloat16", rank, ranks)
    backend = MegatronBackend(spec, dist.FileStore(store_path, ranks), resumes=False)
    batch = random_batch(arguments.sequences, arguments.length, model.vocab_size)
    print(f"rank {rank}: {measure(backend, batch, arguments.passes)}", flush=True)
    if arguments.one_by_one:
        from nemo_rl.policy.megatron import experts

        experts.grouped_product = experts.one_by_one
        print(f"rank {rank}, one by one: {measure(backend, batch, arguments.passes)}")
    dist.destroy_process_group()


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, f"{folder}/store"), arguments.context_ranks)


if __name__ == "__main__":
    main()
