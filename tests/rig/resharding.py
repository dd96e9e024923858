"""The checks that the ranks' parts make up whole checkpoints and weight updates, for gloo and for NCCL."""

import json
import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import torch
from safetensors import safe_open

from nemo_rl.placement.places import Place
from nemo_rl.types import EngineSpec, GenerationRequest
from nemo_rl.weights.sync import BucketSync
from tests.rig import oracle
from tests.rig.batches import make_groups
from tests.rig.families import make_case
from tests.rig.layouts import ODD_VOCABULARY, assert_sent_what_is_saved, stored
from tests.rig.local_ranks import ManyRanks
from tests.rig.ranks import worst_gap
from tests.rig.trainer import ADAM

SETTINGS = ADAM | {"policy.optimizer.kwargs.eps": 1e-3, "loss_fn.reference_policy_kl_penalty": 0.1}
LR = 1e-2


def optimizer_state(folder):
    """Put the ranks' files together as docs/outputs.md says, with safetensors alone. Each number must be there once."""
    tensors = {}
    for file in folder.glob("rank_*.safetensors"):
        with safe_open(file, "pt") as reader:
            shapes = json.loads(reader.metadata()["whole_shapes"])
            for key in reader.keys():  # noqa: SIM118 (not a dict)
                name, *bounds = re.fullmatch(r"(.*)\[(\d+):(\d+),(\d+):(\d+)\]", key).groups()
                top, bottom, left, right = map(int, bounds)
                whole = tensors.setdefault(name, torch.full(shapes[name], torch.nan))
                part = whole.view(-1, whole.shape[-1] if whole.ndim > 1 else 1)[top:bottom, left:right]
                assert part.isnan().all(), key
                part.copy_(reader.get_tensor(key))
    assert tensors and not any(each.isnan().any() for each in tensors.values())
    return tensors


def contents(checkpoint):
    states = {state: optimizer_state(checkpoint / "optimizer" / state) for state in ("exp_avg", "exp_avg_sq")}
    return states | {"adapter": stored(checkpoint / "adapter"), "model": stored(checkpoint / "model")}


async def check_relay(target, case, legs, folder, common=None):
    """The first leg makes a step and saves. Each other resumes from the one before, and must save the same again.

    A leg is a back end and its settings. The first and the last then make the same second step: the first does so
    while its checkpoint is being written.
    """
    path = make_case(case, folder / "start", vocab_size=ODD_VOCABULARY)
    start = oracle.load(path)
    second_groups = make_groups(start, seed=1)

    def started(leg, checkpoint=None):
        backend, settings = leg
        settings = SETTINGS | (common or {}) | settings
        return ManyRanks.started(replace(target, policy=backend), path, folder, settings, checkpoint)

    checkpoint = folder / "first"
    async with started(legs[0]) as trainer:
        await trainer.step(make_groups(start), LR, tokens=130)
        sent = await trainer.engine_weights()
        await trainer.policy.begin_save(checkpoint)
        wanted_metrics = await trainer.step(second_groups, LR, tokens=130)
        await trainer.policy.finish_save()
        wanted = await trainer.model()
    assert_sent_what_is_saved(sent, checkpoint / "model", replace(target, policy=legs[0][0]))
    first = contents(checkpoint)

    for leg in legs[1:]:
        async with started(leg, checkpoint) as trainer:
            checkpoint = await trainer.save()
            sent = await trainer.engine_weights()
            assert_sent_what_is_saved(sent, checkpoint / "model", replace(target, policy=leg[0]))
            again = contents(checkpoint)
            if first["adapter"]:  # Each layout rounds the merged weights in its own way.
                torch.testing.assert_close(again["model"], first["model"])
                again["model"] = first["model"]
            torch.testing.assert_close(again, first, rtol=0, atol=0)
            if leg is legs[-1]:
                metrics = await trainer.step(second_groups, LR, tokens=130)
                tolerance = 1e-3 if target.exact else 0.2
                assert abs(metrics["kl_penalty"] / wanted_metrics["kl_penalty"] - 1) < tolerance
                assert oracle.relative_error(start, await trainer.model(), wanted) < tolerance


async def check_sync(target, start_engine, case, settings, folder, **changes):
    """The ranks send a step in many buckets: to an engine that reads their buffer, and then by broadcast."""
    path = make_case(case, folder / "start", **changes)
    before = oracle.load(path)
    prompt = list(range(3, 40))
    async with ManyRanks.started(target, path, folder, {"policy.max_grad_norm": 1.0} | settings) as trainer:
        info = trainer.files.info
        engine = await start_engine(EngineSpec(trainer.config, info, target.device, target.precision, 8, 2**28, 0.1))
        engine.place = Place(0, ())
        engines = SimpleNamespace(held=lambda drain: nullcontext(), with_living=lambda work: work([engine]))
        for version, broadcast in enumerate([False, True]):
            await trainer.step(make_groups(before, seed=version), lr=2.0)
            trained = await trainer.model()
            options = {"offload": False, "broadcast": broadcast, "in_flight_updates": False}
            await BucketSync(trainer.ranks, engines, info.weight_shapes, **options).publish(version)
            reply = await engine.generate(GenerationRequest(prompt, 24, seed=0))
            gaps = [worst_gap(model, prompt, reply) for model in (trained, before)]
            print(f"{broadcast=}: a logprob is off by {gaps[0]:.4f}, and by {gaps[1]:.4f} for the older weights")
            assert gaps[0] < target.logprob_tolerance < gaps[1]
            before = trained
