"""The trainer's kernels against torch's own operations, and in a whole update."""

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from nemo_rl.kernels.branch_norm import branch_norm
from nemo_rl.kernels.pick import pick
from nemo_rl.kernels.swiglu import swiglu
from nemo_rl.kernels.tree_attention import tree_attention
from nemo_rl.kernels.tree_blocks import TreeBlocks
from tests.rig import megatron_cpu
from tests.rig.batches import make_agent_group
from tests.rig.targets import Target
from tests.rig.trainer import check_step

TREES = {
    "one token": ([1], [-1]),
    "whole blocks": ([128, 64, 64], [-1, 0, 0]),
    "a branch that is continued after others": ([150, 100, 5, 140, 40, 1, 70], [-1, 0, 0, 1, -1, 2, 4]),
    "deep and narrow": ([3] * 60, [-1, *(span // 2 * 2 for span in range(59))]),
}


def mask_of(lengths, prefixes):
    mask = torch.zeros(sum(lengths), sum(lengths), dtype=torch.bool)
    ends = np.cumsum(lengths)
    for span, end in enumerate(ends):
        seen = span
        while seen >= 0:
            mask[end - lengths[span] : end, ends[seen] - lengths[seen] : ends[seen]] = True
            seen = prefixes[seen]
    return mask.tril()


def check_attention(kernels, lengths, prefixes, heads, key_heads, width, scale=None):
    given = [kernels.random(sum(lengths), count, width).requires_grad_() for count in (heads, key_heads, key_heads)]
    blocks = TreeBlocks.of(np.array(lengths), np.array(prefixes), torch.device(kernels.device))
    got = tree_attention(*given, blocks, scale)
    mask = mask_of(lengths, prefixes).to(kernels.device)
    by_head = (each.float().transpose(0, 1) for each in given)
    wanted = scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True).transpose(0, 1)
    kernels.assert_close(got, wanted)
    gradient = kernels.random(*got.shape)
    gradients = (torch.cat(torch.autograd.grad(each, given, gradient), 1).float() for each in (got, wanted))
    kernels.assert_close(*gradients, roundings=2)


@pytest.mark.parametrize("name", TREES)
def test_tree_attention_and_its_gradient(kernels, name):
    check_attention(kernels, *TREES[name], heads=4, key_heads=2, width=32, scale=0.3)


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(1, 1, 16), (3, 1, 64), (12, 2, 128)])
def test_tree_attention_at_other_widths(kernels, heads, key_heads, width):
    lengths = [1600, 2500, 127, 900] if kernels.on_gpu else [70, 30, 9, 20]
    check_attention(kernels, lengths, [-1, 0, 0, 2], heads, key_heads, width)


def test_blocks_are_visited_if_a_token_needs_them_and_unmasked_only_if_all_do():
    random = np.random.default_rng(0)
    for _ in range(50):
        lengths = random.choice([1, 7, 64, 130], size=12)
        prefixes = np.array([random.integers(-1, span) for span in range(12)])
        blocks = TreeBlocks.of(lengths, prefixes, torch.device("cpu"))
        padding = len(blocks.order) - lengths.sum()
        mask = torch.nn.functional.pad(mask_of(lengths, prefixes), (0, padding, 0, padding))
        assert torch.equal(mask, (blocks.order <= blocks.order[:, None]) & (blocks.order[:, None] < blocks.reach))
        for rows, seen in ((blocks.by_query, mask), (blocks.by_key, mask.T)):
            tiles = seen.unflatten(0, (-1, 64)).unflatten(2, (-1, 64)).transpose(1, 2).flatten(2)
            assert sorted(rows[:, 0].tolist()) == list(range(len(tiles)))
            for row in rows.tolist():
                own, start, middle, end = row[:4]
                assert tiles[own, row[start:middle]].all()
                assert set(tiles[own].any(1).nonzero().flatten().tolist()) <= set(row[start:end])
                assert len(set(row[start:end])) == end - start


def test_swiglu_and_its_gradient(kernels):
    x = kernels.random(5, 1, 2 * 2100, scale=3).requires_grad_()
    gate, up = x.float().chunk(2, -1)
    got, wanted = swiglu(x), silu(gate) * up
    kernels.assert_close(got, wanted)
    gradient = kernels.random(*got.shape)
    kernels.assert_close(*(torch.autograd.grad(each, x, gradient)[0].float() for each in (got, wanted)))


@pytest.mark.parametrize(("width", "has_change"), [(48, False), (1536, True), (7168, True)])
def test_branch_norm_and_its_gradient(kernels, width, has_change):
    rows = 2000 if kernels.on_gpu else 60  # more than there are programs
    stream, change, gain = (kernels.random(*shape).requires_grad_() for shape in [(rows, 1, width)] * 2 + [(width,)])
    got = branch_norm(stream, change if has_change else None, gain, 0.1)
    total = stream.float() + has_change * change.float()
    wanted = (total, rms_norm(total, (width,), gain.float(), 0.1))
    for pair in zip(got, wanted, strict=True):
        kernels.assert_close(*pair)
    given = (stream, gain, change)[: 2 + has_change]
    gradients = [kernels.random(rows, 1, width) for _ in got]
    for ours, theirs in zip(*(torch.autograd.grad(each, given, gradients) for each in (got, wanted)), strict=True):
        kernels.assert_close(ours, theirs.float())


@pytest.mark.parametrize(("size", "temperature"), [(100, 1.0), (4096, 0.6), (5003, 1.3)])
def test_picked_logprobs_and_their_gradient(kernels, size, temperature):
    padded = kernels.random(6, size + 8, scale=4)
    padded[0, 2:] = -torch.inf  # as under a grammar
    logits = padded.requires_grad_()[:, :size]
    targets = torch.tensor([1, 0, size - 1, 50, size // 2, 7], device=kernels.device)
    got = pick(logits, targets, temperature)
    wanted = (logits.double() / temperature).log_softmax(1)[range(6), targets]
    torch.testing.assert_close(got, wanted.float(), atol=2e-5, rtol=0)
    gradient = kernels.random(6).float()
    kernels.assert_close(*(torch.autograd.grad(each, padded, gradient)[0].float() for each in (got, wanted)))


@pytest.mark.parametrize("backend", ["torch", "megatron"])
async def test_an_update_on_a_tree_is_the_oracles(kernels, backend, tiny_model, tmp_path, monkeypatch):
    if not kernels.on_gpu:
        megatron_cpu.install(monkeypatch.setattr)
        for module in ("torch.backend", "megatron.model", "head"):
            monkeypatch.setattr(f"nemo_rl.policy.{module}.has_kernels", lambda _: True)
    monkeypatch.setattr("nemo_rl.policy.attention._attend_run", None)
    target = Target(backend, "torch", kernels.device, str(kernels.dtype).removeprefix("torch."))
    await check_step(target, tiny_model, tmp_path, {"policy.compile": kernels.on_gpu}, 10_000, 0.3, make_agent_group)
