"""What every model family must do, on each back end that has it."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import pytest_asyncio
import torch
import transformers
from peft import PeftModel

from nemo_rl.algorithm.packing import Sample, pack
from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.errors import InputError
from nemo_rl.models.families import family_of
from nemo_rl.models.files import ModelFiles
from nemo_rl.types import EngineSpec, GenerationRequest
from nemo_rl.weights import transport
from nemo_rl.weights.buckets import BUCKET_ELEMENTS
from tests.rig import megatron_cpu, oracle, vllm_model
from tests.rig.batches import for_oracle, make_groups
from tests.rig.configs import make_config
from tests.rig.families import ALL, CASES, ON_MEGATRON, make_case
from tests.rig.targets import Target
from tests.rig.trainer import Trainer

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("families")]
SETTINGS = {"policy.optimizer.kwargs.momentum": 0.5}
LR = 0.1


def on_cpu(backend):
    return Target(backend, "torch", "cpu", "float32")


@dataclass
class Stepped:
    """A trainer after one step, beside the oracle's model before and after the same step."""

    name: str
    target: Target
    path: str
    trainer: Trainer
    metrics: dict
    checkpoint: Path
    start: torch.nn.Module
    wanted: torch.nn.Module


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[(name, "torch") for name in ALL] + [(name, "megatron") for name in ON_MEGATRON],
    ids="-".join,
)
async def stepped(request, tmp_path_factory):
    name, backend = request.param
    folder = tmp_path_factory.mktemp(name)
    path = make_case(name, folder / "start")
    start, wanted = oracle.load(path), oracle.load(path)
    groups = make_groups(start)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUCKET_ELEMENTS, "cpu", 1)  # As small as can be, so that buckets part a layer.
        if backend == "megatron":
            megatron_cpu.install(patch.setattr)
        trainer = await Trainer.start(on_cpu(backend), path, folder, SETTINGS)
        metrics = await trainer.step(groups, LR, tokens=10_000)
        oracle.train(wanted, for_oracle(groups), trainer.config, torch.optim.SGD(wanted.parameters(), LR))
        yield Stepped(name, on_cpu(backend), path, trainer, metrics, await trainer.save(), start, wanted)


@pytest.fixture(scope="module")
def vllm_process():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


def manifests(worker):
    """Stages one bucket after another."""
    manifest = worker.stage_bucket(True)
    while manifest:
        yield manifest
        manifest = worker.stage_bucket(False)


async def test_the_gradient_is_the_oracles(stepped):
    assert oracle.relative_error(stepped.start, oracle.load(stepped.checkpoint / "model"), stepped.wanted) < 1e-4
    # Beside the replies, the batch repeats a 20-token prompt, a 7-token one, and the first 3 tokens of that.
    shares_prompts = not (family_of(ALL[stepped.name][0]).plain_reason or stepped.name == "sliding_window")
    assert stepped.metrics["computed_tokens"] == (153 if shares_prompts else 223)


async def test_the_checkpoint_loads_whole_and_gives_the_trainers_logprobs(stepped):
    folder, trainer = stepped.checkpoint / "model", stepped.trainer
    [segment] = make_groups(stepped.start, seed=1)[1].episodes[2].segments
    [own] = await trainer.policy.logprobs(pack([Sample([segment], 1.0, 1.0)], trainer.packing(10_000)))
    for name in {"AutoModelForCausalLM", *transformers.AutoConfig.from_pretrained(folder).architectures}:
        model, report = getattr(transformers, name).from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"] and not report["mismatched_keys"]
        oracle.without_a_floor_on_dt(model)
        with torch.no_grad():
            assert own == pytest.approx(oracle.logprobs(model, segment.token_ids, segment.sampled).numpy(), abs=1e-4)
    assert oracle.stored_shapes(folder) == oracle.stored_shapes(stepped.path)


async def test_the_torch_engine_samples_from_the_weights_that_we_send(stepped):
    trainer = stepped.trainer
    engine = await TorchEngine.start(EngineSpec(trainer.config, trainer.files.info, "cpu", "float32"))
    await engine.connect(trainer.worker.offer_links(1, False))
    await engine.begin_update()
    for manifest in manifests(trainer.worker):
        await engine.load_bucket(manifest)
    await engine.finish_update(1)
    prompt = list(range(3, 20))
    reply = await engine.generate(GenerationRequest(prompt, 6, seed=0))
    with torch.no_grad():
        sampled = [False] * len(prompt) + [True] * len(reply.token_ids)
        wanted = oracle.logprobs(stepped.wanted, prompt + reply.token_ids, sampled)
    assert reply.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


async def test_vllms_model_takes_all_that_we_send_and_needs_no_more(stepped, vllm_process, tmp_path):
    if stepped.name not in CASES:
        pytest.skip("only a variant")
    trainer, buckets = stepped.trainer, []
    receiver = transport.Receiver(trainer.worker.offer_links(1, False)[0], torch.device("cpu"))
    for manifest in manifests(trainer.worker):
        receiver.receive(manifest, lambda tensors: buckets.append([(name, x.clone()) for name, x in tensors]))
    # The names in this folder are those of transformers' own `save_pretrained`.
    [architecture] = transformers.AutoConfig.from_pretrained(stepped.path).architectures
    getattr(transformers, architecture).from_pretrained(stepped.checkpoint / "model").save_pretrained(tmp_path)
    spec = EngineSpec(trainer.config, trainer.files.info, "cpu", "float32", kv_bytes=2**28, memory_share=0.1)
    missing, differing, count = vllm_process.submit(vllm_model.load_twice, spec, buckets, tmp_path).result()
    assert missing == [] and differing == [] and count > 10


async def test_a_resumed_trainer_makes_the_same_next_step(stepped, tmp_path):
    """It resumes on the torch back end, whichever saved. This moves the trainer on, so it comes last."""
    resumed = await Trainer.start(on_cpu("torch"), stepped.path, tmp_path, SETTINGS, checkpoint=stepped.checkpoint)
    groups = make_groups(stepped.start, seed=2)
    for trainer in (stepped.trainer, resumed):
        await trainer.step(groups, LR, tokens=10_000)
    assert oracle.relative_error(stepped.start, await resumed.model(), await stepped.trainer.model()) < 1e-4


@pytest.mark.parametrize("name", [*CASES, "gpt2"])
async def test_lora_with_the_default_targets_makes_the_oracles_update(name, tmp_path):
    path = make_case(name, tmp_path / "start")
    base, trainer = (
        oracle.load(path),
        await Trainer.start(on_cpu("torch"), path, tmp_path, {"policy.lora_cfg.enabled": True}),
    )
    wanted = PeftModel.from_pretrained(oracle.load(path), await trainer.save() / "adapter", is_trainable=True)
    groups = make_groups(base)
    sgd = torch.optim.SGD([each for each in wanted.parameters() if each.requires_grad], LR)
    oracle.train(wanted.double().eval(), for_oracle(groups), trainer.config, sgd)
    metrics = await trainer.step(groups, LR, tokens=10_000)
    assert np.isfinite(metrics["grad_norm"])
    assert oracle.relative_error(base, await trainer.model(), wanted.merge_and_unload()) < 1e-3


@pytest.mark.parametrize("name", [name for name in ALL if name not in ON_MEGATRON])
async def test_megatron_refuses_the_others_by_name(name, tmp_path):
    with pytest.raises(
        InputError, match=f"policy.backend: megatron trains .* not {ALL[name][0].removesuffix('_text')}"
    ):
        await Trainer.start(on_cpu("megatron"), make_case(name, tmp_path), tmp_path)


@pytest.mark.parametrize(("name", "idle"), [("llama", 2), ("qwen3_moe", 1), ("nemotron_h", 0)])
async def test_a_key_that_needs_what_the_model_lacks_draws_a_warning(name, idle, tmp_path, caplog):
    keys = {"moe_router_bias_update_rate": 0.1, "moe_aux_loss_coeff": 0.1}
    settings = {f"policy.megatron_cfg.{key}": value for key, value in keys.items()}
    ModelFiles(
        make_config(on_cpu("megatron").settings, {"policy.model_name": make_case(name, tmp_path)}, settings).policy
    )
    assert [key for key in keys if f"{key}: no effect, since the model" in caplog.text] == list(keys)[:idle]
