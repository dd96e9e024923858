"""All that the benchmark changes in verl 0.9.1. Its processes import this as the model's `external_lib`."""

from functools import partial
from typing import Any

from transformers import AttentionInterface
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.models.transformers import monkey_patch
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.workers.engine.fsdp import transformer_impl
from verl_kernels import label_logprobs, packed_attention
from vllm.sampling_params import RequestOutputKind

# If any TRL is installed, verl imports a class from it that TRL 1.20 no longer has. Only a critic would use it.
monkey_patch.is_trl_available = lambda: False

# Without flash-attn, a packed row would get a dense mask, and its logprobs a Python loop over the tokens.
AttentionInterface.register("packed", packed_attention)
transformer_impl.logprobs_from_logits = lambda logits, labels, inplace_backward: label_logprobs(logits, labels)

# verl looks for finished rollouts every 2 s, which would add a second to the mean step. No setting changes that.
QuickReplayBuffer = partial(ReplayBuffer, poll_interval=0.05)


@register("ids_only")
class IdsOnlyLoop(SingleTurnAgentLoop):
    """Spares vLLM the text and the output after each token, neither of which verl reads."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        savings = {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        return await super().run(sampling_params | savings, **row)
