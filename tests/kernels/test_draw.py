"""Tokens come as often as their logits say."""

import torch

from nemo_rl.kernels.draw import draw

SIZE = 2 * 2048 + 100


def sample(kernels, logits, seeds, positions, temperatures=None):
    """Row i has the settings that stand last but i."""
    temperatures = torch.ones(len(seeds)) if temperatures is None else temperatures
    owners = torch.arange(len(seeds), dtype=torch.int32).flip(0)
    given = (owners, temperatures.flip(0), seeds.flip(0), positions)
    tokens, logprobs = draw(logits, *(each.to(kernels.device) for each in given))
    assert torch.allclose(logprobs, logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0], atol=1e-4)
    return tokens.cpu()


def test_frequencies_follow_the_probabilities_over_seeds_and_over_positions(kernels):
    count = 50_000 if kernels.on_gpu else 250
    logits = torch.zeros(SIZE)  # Half of the probability lies on a few tokens, and half on all the others.
    likely = torch.tensor([0, 1, 2047, 2048, 4096, SIZE - 1])
    logits[likely] = torch.tensor([7.5, 5, 6, 6.5, 7, 5.5])
    bins = torch.arange(SIZE) // 1024
    bins[likely] = 5 + torch.arange(6)
    wanted = count * torch.zeros(11).index_add(0, bins, logits.softmax(0))
    rows = logits.to(kernels.device, kernels.dtype).expand(count, -1)
    varied, fixed = torch.arange(count), torch.full((count,), 7)
    for seeds, positions in ((varied, fixed), (fixed, varied)):
        got = torch.bincount(bins[sample(kernels, rows, seeds, positions)], minlength=11)
        assert ((got - wanted) ** 2 / wanted).sum() < 35  # Chi-squared with 10 degrees exceeds it once in 8,000.


def test_a_row_depends_only_on_its_own_seed_and_position(kernels):
    logits = kernels.random(6, SIZE)
    seeds, positions = torch.tensor([1, -(2**63), 2**62, 4, 5, 6]), torch.arange(6) * 1000
    tokens = sample(kernels, logits, seeds, positions)
    assert torch.equal(sample(kernels, logits[2:5], seeds[2:5], positions[2:5]), tokens[2:5])
    assert (sample(kernels, logits, seeds + 2**32, positions) != tokens).all()


def test_greedy_takes_the_likeliest_token_and_not_the_likeliest_block(kernels):
    logits = kernels.random(2, SIZE)
    logits[0, SIZE - 1] = logits[1, 3000] = 5
    assert sample(kernels, logits, torch.arange(2), torch.arange(2), torch.zeros(2)).tolist() == [SIZE - 1, 3000]


def test_a_token_that_is_filtered_out_is_never_drawn(kernels):
    logits = torch.full((40, SIZE), -torch.inf, device=kernels.device, dtype=kernels.dtype)
    logits[:, [2050, SIZE - 2]] = -50
    assert set(sample(kernels, logits, torch.arange(40), torch.arange(40)).tolist()) == {2050, SIZE - 2}
