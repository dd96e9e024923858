"""The measures of how well a step uses its GPUs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from nemo_rl import engine_load
from nemo_rl.models.files import ModelFiles
from nemo_rl.placement.census import Census
from nemo_rl.placement.flops import Flops, peak_flops
from tests.rig.configs import make_config


def test_the_operations_are_those_that_torch_counts(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(200)[None]).logits.sum().backward()
    flops = Flops.of(Census.of(ModelFiles(make_config({"policy.model_name": tiny_model}).policy).info), True)
    assert flops.total(200, 200, 200 * 200) == pytest.approx(counter.get_total_flops(), rel=0.01)  # Eager masks later.


def test_a_cards_variant_has_its_own_peak():
    assert peak_flops("NVIDIA H100 PCIe") < peak_flops("NVIDIA H100 80GB HBM3")
    assert peak_flops("Some other card") is None


def test_the_tail_is_the_time_with_a_tenth_of_the_requests(monkeypatch):
    now = 0
    monkeypatch.setattr(engine_load.time, "perf_counter", lambda: now)
    load = engine_load.EngineLoad()
    for now, requests in [(1, 100), (3, -89), (7, -1), (15, -10), (31, 5), (63, -5)]:  # noqa: B007
        load.add(requests)
    assert (load.idle_seconds, load.tail_seconds) == (1 + 16, 8)
