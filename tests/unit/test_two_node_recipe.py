"""The plan for `qwen3_8b_two_nodes` against the figures in docs/slurm.md."""

import pytest

from nemo_rl.config.compose import load_config
from nemo_rl.placement.memory import GIB
from nemo_rl.placement.nodes import Gpu, Node
from nemo_rl.placement.plan import make_plan
from nemo_rl.types import ModelInfo


def qwen3_8b():
    layers, hidden, intermediate, kv, head, vocab = 36, 4096, 12288, 1024, 128, 151936
    layer = {
        **dict.fromkeys(("q", "o"), (hidden, hidden)),
        **dict.fromkeys(("k", "v"), (kv, hidden)),
        **dict.fromkeys(("gate", "up", "down"), (hidden, intermediate)),
        **dict.fromkeys(("q_norm", "k_norm"), (head,)),
        **dict.fromkeys(("attention_norm", "mlp_norm"), (hidden,)),
    }
    shapes = {f"layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {"embedding": (vocab, hidden), "head": (vocab, hidden), "norm": (hidden,)}
    return ModelInfo("", "", "qwen3", vocab, (), shapes, None, (None,) * layers, hidden, intermediate, kv)


def test_one_node_trains_the_other_generates_and_both_fit():
    node = Node(128, tuple(Gpu(str(index), 79 * GIB, 80 * GIB) for index in range(8)))
    plan = make_plan(load_config("qwen3_8b_two_nodes"), qwen3_8b(), [node, node])
    assert [place.node for _, place in (*plan.ranks, *plan.replicas)] == [0] * 8 + [1] * 8
    assert (qwen3_8b().num_parameters, plan.dp_size, plan.micro_batch_tokens) == (8_190_735_360, 4, 7084)
    assert plan.trainer_bytes / GIB == pytest.approx(7.6 + 15.3 + 11.4 + 24.0 + 3.0 + 4.4, abs=0.1)
    assert plan.engine_bytes / GIB == pytest.approx(15.3 + 31.5 + 2.8 + 2.7, abs=0.1)
