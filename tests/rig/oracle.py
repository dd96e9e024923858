"""GRPO once more, slowly: one sequence at a time through transformers' own forward pass, in float64.

It shares no code with the package.
"""

import statistics
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def load(path):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64, **plain).eval()
    model.get_input_embeddings().padding_idx = None
    without_a_floor_on_dt(model)
    return model


def without_a_floor_on_dt(model):
    """As vLLM computes Nemotron-H."""
    for module in model.modules():
        if type(module).__name__ == "NemotronHMamba2Mixer":
            module.time_step_limit = (0.0, float("inf"))
    return model


def stored_shapes(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor.shape for file in files for name, tensor in load_file(file).items()}


def allowed_by(mask, count):
    bits = int.from_bytes(zlib.decompress(mask), "little")
    return [token for token in range(count) if bits >> token & 1]


def logprobs(model, token_ids, sampled, temperature=1.0, top_k=None, top_p=1.0, masks=None):
    ids = [int(token) for token in token_ids]
    logits = model(torch.tensor([ids]), use_cache=False).logits[0].double() / temperature
    result = []
    for position in (index for index, flag in enumerate(sampled) if flag):
        row = logits[position - 1]
        if masks is not None and masks[position]:
            bias = torch.full_like(row, -torch.inf)
            bias[allowed_by(masks[position], len(row))] = 0
            row = row + bias
        if top_k is None and top_p == 1:
            result.append(row[ids[position]] - row.logsumexp(0))
            continue
        ranked = row.argsort(descending=True)[:top_k].tolist()
        allowed, mass = {ids[position]}, 0.0
        for token, probability in zip(ranked, row[ranked].softmax(0).tolist(), strict=True):
            if mass < top_p or top_p == 1:
                allowed.add(token)
            mass += probability
        result.append(row[ids[position]] - row[sorted(allowed)].logsumexp(0))
    return torch.stack(result) if result else torch.zeros(0, dtype=torch.float64)


def routes(model, ids):
    """[tokens, layers, top k]: each router's choice in ascending order, and 0 in a layer that has none."""
    config = model.config
    result = torch.zeros(len(ids), config.num_hidden_layers, config.num_experts_per_tok, dtype=torch.int64)

    def note(layer, output):
        [result[:, layer]] = [each for each in output if not each.is_floating_point()]

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: note(int(name.split(".")[2]), output))
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Router")
    ]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return result.sort().values.numpy()


def advantages(rewards, leave_one_out=False, normalize=True):
    result = []
    for index, reward in enumerate(rewards):
        peers = [other for i, other in enumerate(rewards) if not (leave_one_out and i == index)]
        spread = statistics.stdev(peers) if len(peers) > 1 else 0
        result.append((reward - statistics.mean(peers)) / (spread + 1e-6 if normalize and spread else 1))
    return result


def gdpo_advantages(groups, weights, leave_one_out=False, normalize=True):
    """Each group is a list of its episodes' parts, as dicts. Returns one list for the whole step."""
    sums = []
    for group in groups:
        for index, parts in enumerate(group):
            total = 0.0
            for name in parts:
                holders = [i for i, other in enumerate(group) if name in other]
                if len(holders) > 1:
                    values = advantages([group[i][name] for i in holders], leave_one_out, normalize)
                    total += weights.get(name, 1) * values[holders.index(index)]
            sums.append(total)
    return [(total - statistics.mean(sums)) / statistics.stdev(sums) for total in sums]


def reinforce_advantages(groups, minus_baseline=True):
    """Each group is a list of `(reward, a cost for each token)`. Returns each episode's advantages, token by token."""
    episodes = []
    for group in groups:
        baseline = statistics.mean(reward for reward, _ in group) if minus_baseline else 0
        episodes += [[reward - baseline - cost for cost in costs] for reward, costs in group]
    tokens = [value for episode in episodes for value in episode]
    mean, variance = statistics.mean(tokens), max(statistics.pvariance(tokens), 1e-8)
    return [[(value - mean) / variance**0.5 for value in episode] for episode in episodes]


def episode_loss(cur, prev, gen, ref, advantages, options):
    """One episode's loss for each token, from one advantage or a list. `options` is the `loss_fn` section."""
    gspo = options.sequence_level_importance_ratios
    kind, low = options.truncated_importance_sampling_type, options.truncated_importance_sampling_ratio_min or 0
    high = options.truncated_importance_sampling_ratio
    losses = []
    for t, advantage in enumerate(advantages if isinstance(advantages, list) else [advantages] * len(cur)):
        ratio = ((cur - prev).mean() if gspo else cur[t] - prev[t]).exp()
        clipped = min(max(ratio, 1 - options.ratio_clip_min), 1 + options.ratio_clip_max)
        loss = max(-advantage * ratio, -advantage * clipped)
        if options.ratio_clip_c and advantage < 0:
            loss = min(loss, -advantage * options.ratio_clip_c)
        if options.use_cispo:
            loss = -advantage * torch.as_tensor(clipped, dtype=torch.float64).detach() * cur[t]
        if options.disable_ppo_ratio:
            loss = -advantage * cur[t]
        if options.use_importance_sampling_correction:
            weight = float(((prev - gen).sum() if gspo else prev[t] - gen[t]).exp())
            judged = float((prev - gen).mean().exp()) if kind == "seq-mask-tis" else weight
            if kind == "tis":
                weight = min(max(weight, low), high)
            elif kind and not low <= judged <= high:
                weight = 0
            loss = weight * loss
        if options.reference_policy_kl_penalty and not options.use_kl_in_reward:
            loss = loss + options.reference_policy_kl_penalty * _kl(cur[t], gen[t], ref[t], options)
        losses.append(loss + 0 * cur[t])
    return torch.stack(losses)


def _kl(cur, gen, ref, options):
    gap, weight = ref - cur, (cur - (gen if options.use_on_policy_kl_approximation else cur.detach())).exp()
    if abs(gap) > options.kl_input_clamp_value:
        gap, weight = gap.detach().sign() * options.kl_input_clamp_value, weight.detach()
    value = weight * {"k1": -gap, "k2": gap**2 / 2, "k3": gap.exp() - 1 - gap}[options.reference_policy_kl_type]
    return min(max(value, -options.kl_output_clamp_value), options.kl_output_clamp_value)


def train(model, episodes, config, optimizer, reference=None):
    """One GRPO step in place, on `(segments, advantage)` pairs whose segments are dicts. Returns losses and norms."""
    sampling, options = config.policy.generation, config.loss_fn

    def score(scorer, segments):
        settings = (sampling.temperature, sampling.top_k, sampling.top_p)
        return torch.cat([logprobs(scorer, s["token_ids"], s["sampled"], *settings, s.get("masks")) for s in segments])

    with torch.no_grad():
        before = [(score(model, s), score(reference, s) if reference else None) for s, _ in episodes]
    size, report = config.policy.train_global_batch_size or len(episodes), []
    for start in range(0, len(episodes), size):
        losses = []
        for (segments, advantage), (prev, ref) in list(zip(episodes, before, strict=True))[start : start + size]:
            gen = [float(x) for s in segments for x, flag in zip(s["logprobs"], s["sampled"], strict=True) if flag]
            gen = torch.tensor(gen, dtype=torch.float64)
            losses.append(episode_loss(score(model, segments), prev, gen, ref, advantage, options))
        if options.constant_denominator:
            loss = torch.cat(losses).sum() / (len(losses) * sampling.max_new_tokens)
        else:
            loss = torch.cat(losses).mean() if options.token_level_loss else sum(x.mean() for x in losses) / len(losses)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.policy.max_grad_norm or float("inf"))
        optimizer.step()
        report.append((loss.item(), norm.item()))
    return report


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def relative_error(start, got, wanted):
    """Of the change of the weights."""
    moved = flat(wanted) - flat(start)
    assert moved.norm() > 0
    return float((flat(got) - flat(wanted)).norm() / moved.norm())
