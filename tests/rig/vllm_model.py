"""vLLM's real model classes, built on the CPU. Run this in a process of its own: it changes vLLM's platform."""

import functools
import os
import tempfile

import torch


@functools.cache
def _use_the_cpu():
    # A CPU has no kernels for latent attention. Without them vLLM builds plain attention around the same weights.
    os.environ["VLLM_MLA_DISABLE"] = "1"
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()

    from vllm.model_executor.layers.fused_moe import config as experts_config
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # It would import vLLM anew for each architecture.
    # No model is run here, so what it would need for that is not checked.
    for kernel in ("silu_and_mul", "gelu_tanh_and_mul"):
        setattr(torch.ops._C, kernel, None)
    experts_config.current_platform = type("WithUngatedExperts", (CpuPlatform,), {"is_xpu": lambda _: True})()


def load(spec):
    """Return the spec's model, as vLLM's own loader fills it."""
    _use_the_cpu()
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    from nemo_rl.engines.vllm_engine import engine_args

    config = engine_args(spec).create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        _join(1, 1, 0, None)
        model = _build(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def load_twice(spec, buckets, reference, rank=0, store=None):
    """Updates one model with `buckets`, and has vLLM's own loader fill another from the folder `reference`.

    Returns the parameters that the update reports as missing, those that differ, and how many there are.
    If the spec has several ranks, each calls this in a fresh process, and they meet at the file `store`.
    """
    _use_the_cpu()
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    from nemo_rl.engines.vllm_engine import engine_args
    from nemo_rl.engines.vllm_weights import WeightUpdate

    arguments = engine_args(spec)
    arguments.model = str(reference)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        parallel = config.parallel_config
        _join(parallel.tensor_parallel_size, parallel.pipeline_parallel_size, rank, store)
        updated, loaded = _build(config), _build(config)
        get_model_loader(config.load_config).load_weights(loaded, config.model_config)
        update = WeightUpdate(updated)
        for bucket in buckets:
            update.load(bucket)
        missing = update.finish()
    own = dict(updated.named_parameters())
    differing = [name for name, wanted in loaded.named_parameters() if not torch.equal(own[name], wanted)]
    return missing, differing, len(own)


@functools.cache
def _join(tensor_size, pipeline_size, rank, store):
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    store = store or f"{tempfile.mkdtemp()}/store"
    init_distributed_environment(tensor_size * pipeline_size, rank, f"file://{store}", rank, "gloo")
    initialize_model_parallel(tensor_size, pipeline_size)


def _build(config):
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.compilation_config.static_forward_context.clear()  # or the second model's layers would be duplicates
    with set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)  # which equals nothing, so one that is left unset differs
    return model
