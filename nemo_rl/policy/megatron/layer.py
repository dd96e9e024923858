"""One layer of Megatron's stack, of any kind that a family can describe."""

from typing import Any

from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from nemo_rl.models.layers import Attention, Dense, Experts, LatentAttention, Layer, Mamba
from nemo_rl.policy.megatron.attention import LatentSelfAttention, self_attention
from nemo_rl.policy.megatron.experts import Mixture
from nemo_rl.policy.megatron.inputs import LayerInputs
from nemo_rl.policy.megatron.mamba import MambaMixer
from nemo_rl.policy.megatron.parts import BranchNorm, dense_network, with_bias


class DecoderLayer(nn.Module):
    def __init__(self, config: Any, shape: Layer, index: int, window: int | None, **_: Any) -> None:
        """`index` counts from the first layer of the whole model."""
        super().__init__()
        self._shape = shape
        self.layer_number = index + 1
        if shape.mixer:
            self.input_layernorm = BranchNorm(config)
        match shape.mixer:
            case Attention():
                self.self_attention = self_attention(config, shape.mixer, index, window)
            case LatentAttention():
                self.self_attention = LatentSelfAttention(config, shape.mixer)
            case Mamba():
                self.mixer = MambaMixer(config, shape.mixer)
        if shape.feed_forward:
            self.pre_mlp_layernorm = BranchNorm(config)
        match shape.feed_forward:
            case Dense():
                self.mlp = dense_network(config)
            case Experts():
                self.mlp = Mixture(config, shape.feed_forward, index)

    def forward(self, hidden_states: Tensor, packed_seq_params: LayerInputs, **_: Any) -> tuple[Tensor, None]:
        """The hidden states are [tokens, 1, width]."""
        stream = hidden_states
        change: Any = None
        if self._shape.mixer:
            stream, normalised = self.input_layernorm(stream, change)
            change = self._mix(normalised, packed_seq_params)
        if self._shape.feed_forward:
            stream, normalised = self.pre_mlp_layernorm(stream, change)
            change = self._feed_forward(normalised, packed_seq_params)
        hidden = stream + change
        # A pipeline stage frees its output once it is sent, which it cannot do with a view.
        return make_viewless_tensor(hidden, hidden.requires_grad, keep_graph=True), None

    def _mix(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        if isinstance(self._shape.mixer, Mamba):
            return self.mixer(hidden, inputs)
        return with_bias(*self.self_attention(hidden, attention_mask=None, packed_seq_params=inputs))

    def _feed_forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        if isinstance(self._shape.feed_forward, Experts):
            return self.mlp(hidden, inputs)
        return with_bias(*self.mlp(hidden))
