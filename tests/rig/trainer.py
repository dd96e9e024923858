"""One training rank in this process, and the check of its step against the oracle's."""

import itertools

import numpy as np
import pytest
import torch

from nemo_rl.algorithm.packing import Packing
from nemo_rl.checkpoint.receipts import require_whole
from nemo_rl.models.files import ModelFiles
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.training import train
from nemo_rl.types import PolicySpec
from tests.rig import oracle
from tests.rig.batches import for_oracle, make_groups
from tests.rig.configs import make_config

ADAM = {"policy.optimizer.name": "torch.optim.AdamW", "policy.optimizer.kwargs.weight_decay": 0.1}


class _DirectPolicy:
    def __init__(self, worker):
        self._worker = worker

    async def logprobs(self, batches, *, reference=False):
        return self._worker.logprobs(batches, reference)

    async def accumulate(self, batches, keep):
        return self._worker.accumulate(batches, keep)

    async def update(self, batches, lr, keep=0.0):
        return self._worker.update(batches, lr, keep)


class Trainer:
    folders = itertools.count()
    dp_size = 1

    @classmethod
    async def start(cls, target, path, folder, settings=None, checkpoint=None):
        self = cls()
        self.config = make_config(target.settings, {"policy.model_name": path}, settings or {})
        self.files, self.folder = ModelFiles(self.config.policy), folder
        spec = PolicySpec(self.config, self.files.info, target.device, self.config.policy.precision)
        self.worker = PolicyWorker(spec, None, checkpoint)
        self.policy = _DirectPolicy(self.worker)
        return self

    def packing(self, tokens):
        return Packing(
            tokens, self.dp_size, self.files.info.plain_reason is None, self.config.loss_fn.needs_whole_episodes
        )

    async def step(self, groups, lr, tokens=64):
        return await train(self.policy, groups, lr, self.packing(tokens), self.config.policy, self.config.loss_fn)

    async def write(self, folder):
        self.worker.begin_save(folder)
        require_whole(await self.worker.finish_save())

    async def save(self):
        folder = self.folder / f"saved{next(self.folders)}"
        folder.mkdir()
        await self.write(folder)
        self.files.save(folder / "model", "float32")
        return folder

    async def model(self):
        return oracle.load(await self.save() / "model")


async def check_step(target, path, folder, settings, tokens=64, lr=0.3, make_groups=make_groups):
    """Makes one step of SGD, and returns its metrics."""
    start, wanted = oracle.load(path), oracle.load(path)
    groups, trainer = make_groups(start), await Trainer.start(target, path, folder, settings)
    metrics = await trainer.step(groups, lr, tokens)
    kwargs = trainer.config.policy.optimizer.kwargs
    sgd = torch.optim.SGD(wanted.parameters(), lr, kwargs.momentum, weight_decay=kwargs.weight_decay)
    losses, norms = zip(*oracle.train(wanted, for_oracle(groups), trainer.config, sgd, start), strict=True)
    assert oracle.relative_error(start, await trainer.model(), wanted) < target.update_tolerance
    assert metrics["grad_norm"] == pytest.approx(np.mean(norms), rel=target.update_tolerance)
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=target.update_tolerance)
    return metrics
