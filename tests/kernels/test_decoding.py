"""The kernels of a decoding step against torch, and the whole step on vLLM's own models against transformers."""

import pytest
import torch
from torch.nn.functional import silu

from nemo_rl.kernels.paged_attention import attend, cut
from nemo_rl.kernels.thin_product import gated_product, product
from nemo_rl.models.files import ModelFiles
from nemo_rl.types import EngineSpec
from tests.rig import oracle, vllm_model
from tests.rig.configs import make_config
from tests.rig.families import make_case

PAGE = 32
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
    "original_max_position_embeddings": 4096,
}


def empty_cache(kernels, pages, key_heads, width):
    """As vLLM lays it out. Whatever is read from a slot that was never written spoils the result."""
    shape = (pages, PAGE, key_heads, 2 * width)
    return torch.full(shape, torch.nan, device=kernels.device, dtype=kernels.dtype).transpose(1, 2)


@pytest.mark.parametrize("rows", [1, 17, 64, 128, 129])
def test_products(kernels, rows):
    real = [(1536, 8960), (17920, 1536), (2048, 1536), (960, 576)]
    for outputs, inputs in [(128, 64), (128, 2368), (640, 128), (1280, 64), *real * kernels.on_gpu]:
        x, weight = kernels.random(rows, inputs), kernels.random(outputs, inputs, scale=inputs**-0.5)
        wanted = x.float() @ weight.float().T
        kernels.assert_close(product(x, weight).sum(0), wanted)
        if outputs % 128 == 0:
            kernels.assert_close(gated_product(x, weight), silu(wanted[:, : outputs // 2]) * wanted[:, outputs // 2 :])


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 2, 128), (9, 3, 64), (2, 2, 16), (20, 1, 32)])
def test_attention_over_sequences_of_very_different_lengths(kernels, heads, key_heads, width):
    lengths = [1, 64, 65, 40_000 if kernels.on_gpu else 1500, 0, 130, *[200] * 300 * kernels.on_gpu, 0]
    longest = max(lengths) // PAGE + 1
    cache = empty_cache(kernels, sum(lengths) // PAGE + len(lengths), key_heads, width)
    free = iter(torch.randperm(len(cache)).tolist())
    pages = torch.zeros(len(lengths), longest, dtype=torch.int32, device=kernels.device)
    queries = kernels.random(len(lengths), heads, width, scale=3)
    wanted = torch.zeros_like(queries, dtype=torch.float32)
    for row, length in enumerate(lengths):
        own = torch.tensor([next(free) for _ in range(0, length, PAGE)], dtype=torch.int32, device=kernels.device)
        pages[row, : len(own)] = own
        tokens = torch.arange(length, device=kernels.device)
        written = kernels.random(length, key_heads, 2 * width)
        cache[own[tokens // PAGE], :, tokens % PAGE] = written
        keys, values = written.float().repeat_interleave(heads // key_heads, 1).chunk(2, 2)
        shares = torch.einsum("hw,thw->ht", 0.1 * queries[row].float(), keys).softmax(1)
        wanted[row] = torch.einsum("ht,thw->hw", shares, values)
    stretches = cut(torch.tensor(lengths, dtype=torch.int32, device=kernels.device), key_heads)
    assert stretches.of_row[3, 1] > 1
    got = attend(queries, cache, pages, stretches, 0.1)
    for row, length in enumerate(lengths):
        kernels.assert_close(got[row], wanted[row]) if length else torch.testing.assert_close(got[row], 0 * got[0])


def stack_of(kernels, path):
    config = make_config({"policy.model_name": path, "policy.max_total_sequence_length": 256})
    spec = EngineSpec(config, ModelFiles(config.policy).info, "cpu", "float32", kv_bytes=2**28, memory_share=0.1)
    return vllm_model.load(spec).model.to(kernels.device, kernels.dtype)


@pytest.mark.parametrize("case", ["llama", "llama3_rotary", "qwen2", "qwen3", "yarn"])
def test_a_model_decodes_as_transformers_does(kernels, case, tmp_path):
    path = make_case(case, tmp_path, **SIZES)
    stack = stack_of(kernels, path)
    from nemo_rl.engines.vllm_decode import FusedStack, can_fuse

    assert can_fuse(stack)
    for layer in stack.layers:
        layer.self_attn.attn.kv_cache = empty_cache(kernels, 5, 2, 32)
    tokens = torch.randint(3, 250, (3, PAGE + 2))
    pages = torch.tensor([[4, 1], [2, 3], [0, 0]], dtype=torch.int32)
    states = []
    for position in range(PAGE + 2):  # The third row is padding.
        positions = torch.full((3,), position)
        lengths = torch.tensor([position + 1, position + 1, 0], dtype=torch.int32)
        slots = (pages[:, position // PAGE].long() * PAGE + position % PAGE).where(lengths > 0, -1)
        inputs = (tokens[:, position], positions, lengths, pages, slots)
        with torch.no_grad():
            states.append(FusedStack(stack).decode(*(each.to(kernels.device) for each in inputs)).cpu())
    with torch.no_grad():
        wanted = oracle.load(path).model(tokens[:2]).last_hidden_state
    kernels.assert_close(torch.stack(states, 1)[:2], wanted.float(), roundings=6)
    assert stack.layers[0].self_attn.attn.kv_cache[0].isnan().all()


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama_untied_with_biases", {}),
        ("llama", {"head_dim": 48}),
        ("llama", {"rope_parameters": LONGROPE}),
        ("llama", {"hidden_size": 96}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_layers_that_differ_are_left_to_vllm(kernels, case, changes, tmp_path):
    stack = stack_of(kernels, make_case(case, tmp_path, **SIZES | changes))
    from nemo_rl.engines.vllm_decode import can_fuse

    assert not can_fuse(stack)
