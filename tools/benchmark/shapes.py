"""Random models with the shapes of real ones. They cost the same to run, and need no download."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MEAN_REASONING_TOKENS = 1000

_QWEN_1_5B = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
# A shape without a `vocab_size` has the tokenizer's.
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        **_QWEN_1_5B,
        "num_hidden_layers": 4,
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_attention_heads": 4,
    },
    "1.5b": _QWEN_1_5B,  # Qwen2.5-1.5B's layers
    "reasoner": {**_QWEN_1_5B, "vocab_size": 151936},  # all of that model, with replies of random lengths
    "7b": {  # Qwen2.5-7B
        "model_type": "qwen2",
        "num_hidden_layers": 28,
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "moe": {  # four layers of Qwen3-30B-A3B
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def random_model(shape: str, tokenizer_path: str, parent: Path) -> str:
    """Write a model under `parent`, unless it is already there, and return its folder."""
    folder = parent / f"shape-{shape}"
    if not (folder / "tokenizer.json").exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as helper:  # whose end frees the GPU
            helper.submit(_write, shape, tokenizer_path, folder).result()
    return str(folder)


def _write(shape: str, tokenizer_path: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id}
    config = AutoConfig.for_model(**tokens | SHAPES[shape], eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if shape == "reasoner":
            _make_it_stop(model, torch.randint(config.vocab_size, (2, MEAN_REASONING_TOKENS)))
    model.save_pretrained(folder, max_shard_size="4GB")
    tokenizer.save_pretrained(folder)
    _name_every_id(folder / "tokenizer.json", config.vocab_size)


def _make_it_stop(model: Any, sample: Any) -> None:
    """Give the stop token the same small chance everywhere, so that the lengths of replies are geometric.

    The first channel of the residual stream is the same for all tokens, and no layer writes to it. The final norm's
    gain on that channel then acts as a bias, which the tied head gives the stop token twice and the others once.
    """
    stop = model.config.eos_token_id
    embeddings = model.model.embed_tokens.weight
    embeddings[stop] = 0
    embeddings[:, 0] = 1
    embeddings[stop, 0] = 2
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.down_proj.weight[0] = 0
    hidden = model.model(sample).last_hidden_state[:, MEAN_REASONING_TOKENS // 10 :].flatten(0, 1).float()
    others = (hidden[:, 1:] @ embeddings[:, 1:].float().T).logsumexp(1)
    gain = (others.mean() - math.log(MEAN_REASONING_TOKENS)) / hidden[:, 0].mean()
    for _ in range(20):  # Newton's method on the logarithm of the mean chance
        chance = (gain * hidden[:, 0] - others).sigmoid().mean()
        gain -= (chance * MEAN_REASONING_TOKENS).log() / hidden[:, 0].mean()
    model.model.norm.weight[0] = gain


def _name_every_id(tokenizer_file: Path, count: int) -> None:
    """A trainer that samples only the ids that its tokenizer knows would otherwise stop sooner."""
    tokenizer = json.loads(tokenizer_file.read_text())
    known = tokenizer["model"]["vocab"]
    known |= {f"<unused{token}>": token for token in range(len(known), count)}
    tokenizer_file.write_text(json.dumps(tokenizer))
