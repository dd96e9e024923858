"""The work that both trainers are timed on: groups of 8, temperature 1, one update a step, no KL term."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    prompts: int
    worked_examples: int
    max_new_tokens: int
    context: int

    def rows(self, gsm8k: Path, count: int) -> list[dict[str, object]]:
        """Each prompt uses up its own stretch of the file, so that no two share a prefix."""
        problems = [json.loads(line) for line in gsm8k.read_text().splitlines()]
        rows: list[dict[str, object]] = []
        for start in range(0, count * (self.worked_examples + 1), self.worked_examples + 1):
            stretch = [problems[(start + i) % len(problems)] for i in range(self.worked_examples + 1)]
            parts = [f"Question: {each['question']}\nAnswer: {each['answer']}" for each in stretch[:-1]]
            text = "\n\n".join([*parts, f"Question: {stretch[-1]['question']}"])
            rows.append({"prompt": [{"role": "user", "content": text}]})
        return rows


WORKLOADS = {"short": Workload(64, 0, 256, 1024), "long": Workload(32, 8, 128, 3072), "cpu": Workload(4, 0, 32, 512)}


def noise(text: str, row: object = None) -> float:
    """A reward with nothing to learn: every group has a spread, so none is skipped, and lengths do not drift."""
    return zlib.crc32(text.encode()) % 1000 / 1000


def random_model(shape: str, tokenizer_path: str, folder: Path) -> str:
    """With the small model's vocabulary. The layers of `1.5b` are Qwen2.5-1.5B's."""
    if not (folder := folder / f"shape-{shape}").joinpath("tokenizer.json").exists():
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

        tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
        sizes = dict(zip(names, {"1.5b": (28, 1536, 8960, 12), "tiny": (4, 256, 1024, 4)}[shape], strict=True))
        tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
        config = Qwen2Config(
            vocab_size=len(tokenizer), num_key_value_heads=2, tie_word_embeddings=True, **sizes, **tokens
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)
