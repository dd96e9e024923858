"""The check that two real ranks make one rank's update, and that what they save resumes on one."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_rl.algorithm.packing import Packing
from nemo_rl.models.files import ModelFiles
from nemo_rl.placement.plan import make_plan
from nemo_rl.training import train
from nemo_rl.types import Episode, GenerationRequest, Group, Segment
from nemo_rl.workers.group import start_workers
from tests.rig import oracle
from tests.rig.batches import make_groups
from tests.rig.configs import make_config
from tests.rig.families import make_case
from tests.rig.targets import Target
from tests.rig.trainer import ADAM, Trainer

TENSOR = {"policy.megatron_cfg.tensor_model_parallel_size": 2}
PIPELINE = {"policy.megatron_cfg.pipeline_model_parallel_size": 2}
SEQUENCE = TENSOR | {"policy.megatron_cfg.sequence_parallel": True}
CONTEXT = {"policy.megatron_cfg.context_parallel_size": 2}
EXPERT = {"policy.megatron_cfg.expert_model_parallel_size": 2}
_SETTINGS = {
    **ADAM,
    "policy.optimizer.kwargs.eps": 1e-3,
    "policy.max_grad_norm": 1.0,
    "loss_fn.reference_policy_kl_penalty": 0.1,
}
_ONE_RANK = Target("torch", "torch", "cpu", "float32")
_ODD_VOCABULARY = 273  # which tensor parallelism has to pad
_LR = 1e-2


async def check_two_ranks(cluster, target, case, settings, folder):
    """One rank makes a step, two make the next two and publish them, and one rank makes the last."""
    path = make_case(case, folder / "start", vocab_size=_ODD_VOCABULARY)
    alone = {**_SETTINGS, **{key: value for key, value in settings.items() if "lora" in key}}
    batches = [make_groups(oracle.load(path), seed=seed) for seed in range(4)]
    batches[2] = [replace(batches[2][1], episodes=batches[2][1].episodes[2:3])]  # One rank is left with nothing.
    tolerance = 1e-4 if target.exact else 0.1

    one = await Trainer.start(_ONE_RANK, path, folder, alone)
    await one.step(batches[0], _LR)
    before = await one.model()
    two = {"policy.model_name": path, "policy.num_workers": 2, "cluster.gpus_per_node": None}
    config = make_config(target.settings, _SETTINGS, two, settings)
    files = ModelFiles(config.policy)
    plan = make_plan(config, files.info, cluster.nodes)
    workers = await start_workers(cluster, plan, await one.save())
    await workers.weights.publish(0)

    for groups in batches[1:3]:  # At 90 tokens, the ranks' shares are uneven.
        packing = Packing(90, plan.dp_size, share_prompts=files.info.plain_reason is None)
        got = await train(workers.policy, groups, _LR, packing, config.policy, config.loss_fn)
        wanted = await one.step(groups, _LR)
        bounds = {"rel": 1e-3, "abs": 1e-5} if target.exact else {"rel": 0.1, "abs": 0.02}
        for name in ("loss", "grad_norm", "kl_penalty", "token_mult_prob_error"):
            assert got[name] == pytest.approx(wanted[name], **bounds)
    saved = folder / "two"
    saved.mkdir()
    await workers.policy.begin_save(saved)
    await workers.policy.finish_save()
    files.save(saved / "model", "float32")
    trained = oracle.load(saved / "model")
    assert oracle.relative_error(before, trained, await one.model()) < tolerance

    await workers.weights.publish(1)
    reply = await workers.engine.generate(GenerationRequest([5, 6, 7], 8, seed=0))
    assert worst_gap(trained, [5, 6, 7], reply) < tolerance < worst_gap(before, [5, 6, 7], reply)

    resumed = await Trainer.start(_ONE_RANK, path, folder, alone, checkpoint=saved)
    for trainer in (one, resumed):
        await trainer.step(batches[3], _LR)
    assert oracle.relative_error(before, await resumed.model(), await one.model()) < tolerance


async def sample_and_train(cluster, target, settings, folder):
    """Two ranks train a tiny Nemotron-H for five steps on what the engine samples. Returns the logprob errors."""
    path = make_case("nemotron_h", folder / "start", initializer_range=0.05)
    two = {"policy.model_name": path, "policy.num_workers": 2, "cluster.gpus_per_node": None}
    bias = {"policy.megatron_cfg.moe_router_bias_update_rate": 0.02}
    config = make_config(target.settings, ADAM, two, bias, settings)
    workers = await start_workers(cluster, make_plan(config, ModelFiles(config.policy).info, cluster.nodes), None)
    errors = []
    for step in range(5):
        await workers.weights.publish(step)
        prompt = list(range(3 + step, 40))
        requests = [GenerationRequest(prompt, 48, seed=8 * step + index) for index in range(8)]
        episodes = []
        for index, reply in enumerate(await asyncio.gather(*map(workers.engine.generate, requests))):
            ids = np.array(prompt + reply.token_ids)
            logprobs = np.pad(np.array(reply.logprobs, np.float32), (len(prompt), 0))
            segment = Segment(ids, np.arange(len(ids)) >= len(prompt), logprobs)
            episodes.append(Episode("ok", (segment,), advantage=index - 3.5))
        groups = [Group(step, step, step, tuple(episodes))]
        metrics = await train(workers.policy, groups, 3e-3, Packing(300), config.policy, config.loss_fn)
        assert metrics["grad_norm"] > 0
        errors.append(metrics["token_mult_prob_error"])
    return errors


@torch.no_grad()
def worst_gap(model, prompt, reply):
    sampled = [False] * len(prompt) + [True] * len(reply.token_ids)
    wanted = oracle.logprobs(model, prompt + reply.token_ids, sampled)
    return float((wanted - torch.tensor(reply.logprobs)).abs().max())
