"""What a training rank is started with."""

import time

import pytest
import torch.distributed as dist

from nemo_rl.policy.backend import join_ranks
from nemo_rl.types import PolicySpec
from nemo_rl.weights.transport import open_store
from tests.rig.configs import make_config
from tests.rig.plans import config_with


@pytest.mark.timeout(60)
def test_the_rendezvous_waits_as_long_as_the_config_says(monkeypatch):
    """Its store has a limit of its own, of 300 s."""
    monkeypatch.setattr(dist, "init_process_group", lambda store, **_: store.get("a rank that never comes"))
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    spec = PolicySpec(make_config({"cluster.worker_timeout_s": 0.5}), None, "cpu", "float32", world_size=2)
    started = time.monotonic()
    with pytest.raises(dist.DistStoreError):
        join_ranks(spec, open_store("127.0.0.1"))
    assert time.monotonic() - started >= 0.5


def test_only_tensor_parallel_ranks_start_their_kernels_in_order():
    from nemo_rl.workers.ray_cluster import rank_env  # The import sets Ray's variables in this process.

    assert rank_env(config_with({"tp": 2}).policy) == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert rank_env(config_with({"policy.backend": "torch"}).policy) == rank_env(config_with({"pp": 2}).policy) == {}
