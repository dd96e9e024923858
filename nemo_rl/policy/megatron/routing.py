"""What routers take from a micro-batch, and what they leave: the sampler's experts, loads, and the balancing loss.

A token counts once for each sequence that it is part of. So loads and losses are those of unshared prompts.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nemo_rl.algorithm.tree import path_to
from nemo_rl.config.schema import MegatronConfig
from nemo_rl.policy.backend import Sums
from nemo_rl.policy.megatron.splits import sequence_piece
from nemo_rl.types import Floats, MicroBatch
from nemo_rl.upload import upload


class BatchRouting:
    """Each layer's results are kept under its number, since a layer that is recomputed comes a second time."""

    def __init__(self, batch: MicroBatch, device: torch.device, replay: bool, update: "UpdateRouting | None") -> None:
        """`update` is None in a pass that has no gradient."""
        self._batch = batch
        self._device = device
        self._replay = replay and batch.routes is not None
        self._update = update
        if update:
            update.batches.append(self)
        self._shares: dict[int, Tensor] = {}  # [scopes, experts] the part of a scope's tokens that prefers each
        self.loads: dict[int, Tensor] = {}  # [experts]
        self.losses: dict[int, Tensor] = {}
        self.mismatches: dict[int, Tensor] = {}  # [2] the tokens that it would have routed otherwise, and all replayed

    def replayed(self, layer: int, chosen: Tensor) -> Tensor:
        """Replace a router's own choice [tokens, top k] with the sampler's, where that is known."""
        if not self._replay:
            return chosen
        given = self._routes[:, layer].long()
        known = given[:, 0] >= 0
        if self._update:
            differs = (given.sort().values != chosen.sort().values).any(1)
            self.mismatches[layer] = torch.stack([known & differs, known]).float() @ self._multiplicity
        return torch.where(known[:, None], given, chosen)

    def count(self, layer: int, chosen: Tensor, experts: int) -> None:
        """Note the experts' loads, for moving their bias."""
        if self._update and self._update.config.moe_router_bias_update_rate:
            self.loads[layer] = self._multiplicity @ _marked(chosen, experts)

    def with_balancing_loss(self, layer: int, scores: Tensor, weights: Tensor) -> Tensor:
        """Return `weights` [tokens, top k], whose backward pass will then add the gradient of the balancing loss.

        It is the Switch Transformer's: the number of experts, times the sum over them of the share of the choices that
        each would get without a bias, times its mean probability.
        """
        update = self._update
        if not (update and update.config.has_balancing_loss):
            return weights
        top_k = weights.shape[1]
        experts = scores.shape[1]
        probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
        if layer not in self._shares:
            counts = update.counts_in_scope(layer, self._scopes @ _marked(probabilities.topk(top_k).indices, experts))
            self._shares[layer] = counts / counts.sum(1, keepdim=True).clamp(min=1)
        loss = (self._shares[layer] * (self._scopes @ probabilities)).sum() * experts / max(update.targets, 1)
        self.losses[layer] = loss.detach()
        return MoEAuxLossAutoScaler.apply(weights, update.config.moe_aux_loss_coeff * loss)

    @cached_property
    def _routes(self) -> Tensor:
        assert self._batch.routes is not None
        return upload(self._batch.routes[sequence_piece(len(self._batch.routes))], self._device)

    @cached_property
    def _multiplicity(self) -> Tensor:
        """[tokens] The number of sequences that each of this rank's tokens is part of."""
        return self._by_token(_sequences(self._batch).sum(0))

    @cached_property
    def _scopes(self) -> Tensor:
        """[scopes, tokens] How often each token counts in each set of tokens that is balanced by itself."""
        assert self._update
        if self._update.config.moe_router_load_balancing_type == "seq_aux_loss":
            return self._by_token(_sequences(self._batch))
        return self._multiplicity[None]

    def _by_token(self, by_span: Floats) -> Tensor:
        lengths = self._batch.span_lengths
        spans = np.arange(len(lengths)).repeat(lengths)
        return upload(by_span[..., spans[sequence_piece(len(spans))]], self._device)


class UpdateRouting:
    """The routing of all of an update's micro-batches. All ranks must make one together, and call it together."""

    def __init__(self, config: MegatronConfig, batches: Sequence[MicroBatch], device: torch.device) -> None:
        self.config = config
        self.batches: list[BatchRouting] = []
        self._device = device
        self._replays = batches[0].routes is not None
        self._counts_so_far: dict[int, Any] = defaultdict(float)
        self.targets = 0  # of the whole update, on all ranks; counted only if something needs it
        if self._replays or config.has_balancing_loss:
            own = torch.tensor(sum(len(batch.targets) for batch in batches), device=device)
            self.targets = int(_summed(own, parallel_state.get_data_parallel_group()))

    def counts_in_scope(self, layer: int, counts: Tensor) -> Tensor:
        """Add the other ranks' counts to this one's. The global loss also adds the update's earlier micro-batches'."""
        if self.config.moe_router_load_balancing_type != "global_aux_loss":
            return _summed(counts, parallel_state.get_tensor_and_context_parallel_group())
        self._counts_so_far[layer] = self._counts_so_far[layer] + _summed(counts, _ranks_of_this_stage())
        return self._counts_so_far[layer]

    def bias_change(self, layer: int) -> Tensor:
        """Return the step that takes a layer's expert bias toward an even load."""
        load = _summed(torch.stack([batch.loads[layer] for batch in self.batches]).sum(0), _ranks_of_this_stage())
        return self.config.moe_router_bias_update_rate * (load.mean() - load).sign()

    def report(self, expert_layers: int) -> Sums:
        """Return the sums for the log, the same on all ranks."""
        sums = {}
        if self.config.has_balancing_loss:
            sums["moe_aux_loss"] = self._total((batch.losses for batch in self.batches), ()) / expert_layers
        if self._replays:
            differing, replayed = self._total((batch.mismatches for batch in self.batches), (2,))
            # The log divides a sum by the targets.
            sums["router_mismatch"] = differing / replayed.clamp(min=1) * self.targets
        return sums

    def _total(self, by_batch: Iterable[dict[int, Tensor]], shape: tuple[int, ...]) -> Tensor:
        values = (value for by_layer in by_batch for value in by_layer.values())
        return _summed(sum(values, torch.zeros(shape, device=self._device)), dist.group.WORLD)


def _sequences(batch: MicroBatch) -> Floats:
    """Return [sequences, spans], with a 1 for each span of a sequence. Padding is in none."""
    prefixes = batch.span_prefixes.tolist()
    members = np.zeros((len(batch.last_spans), len(prefixes)), np.float32)
    for row, last in zip(members, batch.last_spans.tolist(), strict=True):
        row[path_to(last, prefixes)] = 1
    return members


def _marked(chosen: Tensor, experts: int) -> Tensor:
    return torch.zeros(len(chosen), experts, device=chosen.device).scatter_(1, chosen, 1.0)


def _ranks_of_this_stage() -> Any:
    return parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)


def _summed(tensor: Tensor, group: Any) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(tensor, group=group)
    return tensor
