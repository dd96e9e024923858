"""Times the training of one step of the `agent` workload as a tree of tokens, and as a sequence for each turn."""

import argparse
import time

import numpy as np
import torch
from workloads import AGENT_TURNS, GROUP_SIZE, TOOL_RESULT_TOKENS, WORKLOADS

from nemo_rl.algorithm.packing import Packing, Sample, pack
from nemo_rl.config.compose import load_config
from nemo_rl.models.files import ModelFiles
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.types import PolicySpec, Segment

WORKLOAD = WORKLOADS["agent"]
PROMPT_TOKENS = 100
KEPT_TOKENS = 8  # of a reply, once its thinking is dropped


def random_samples(prompts: int, vocab_size: int) -> list[Sample]:
    random = np.random.default_rng(0)
    samples = []
    for group in range(prompts):
        prompt = random.integers(vocab_size, size=PROMPT_TOKENS)
        for _ in range(GROUP_SIZE):
            history = prompt
            segments = []
            for _ in range(AGENT_TURNS):
                ids = np.append(history, random.integers(vocab_size, size=WORKLOAD.max_new_tokens))
                segments.append(Segment(ids, np.arange(len(ids)) >= len(history), np.zeros(len(ids), np.float32)))
                history = np.append(history, random.integers(vocab_size, size=KEPT_TOKENS + TOOL_RESULT_TOKENS))
            samples.append(Sample(segments, random.normal(), 1e-5, group=group))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=WORKLOAD.prompts)
    parser.add_argument("--micro-batch-tokens", type=int, default=16384)
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    backend, device, precision = ("megatron", "cuda", "bfloat16") if on_gpu else ("torch", "cpu", "float32")
    settings = [f"policy.backend={backend}", f"policy.max_total_sequence_length={WORKLOAD.context}"]
    config = load_config("grpo", [f"policy.model_name={arguments.model}", "data.train.data_path=unused", *settings])
    model = ModelFiles(config.policy).info
    worker = PolicyWorker(PolicySpec(config, model, device, precision), None, None)
    samples = random_samples(arguments.prompts, model.vocab_size)
    for name, as_tree in (("tree", True), ("sequences", False)):
        batches = pack(samples, Packing(arguments.micro_batch_tokens, share_prompts=as_tree))
        worker.update(batches[:2], lr=0.0)  # to compile
        started = time.perf_counter()
        worker.update(batches, lr=0.0)
        print(f"{name}: training_s={time.perf_counter() - started:.2f} tokens={sum(len(b.token_ids) for b in batches)}")


if __name__ == "__main__":
    main()
