"""Models that come with more than weights, or with weights that we cannot train."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from nemo_rl.engines.torch_engine import TorchEngine
from nemo_rl.errors import InputError
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.names import tensors_of
from nemo_rl.shipped import ROOT
from nemo_rl.types import EngineSpec
from tests.rig import megatron_cpu, oracle
from tests.rig.batches import make_groups
from tests.rig.families import make_case
from tests.rig.targets import Target
from tests.rig.trainer import Trainer

ON_CPU = Target("torch", "torch", "cpu", "float32")
OWN_CODE = """
from transformers import LlamaForCausalLM

from .scale import SCALE


class ScaledForCausalLM(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * SCALE
        return output
"""


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "awq"])
async def test_quantized_weights_are_refused_by_their_method(method, tmp_path):
    path = make_case("llama", tmp_path)
    edit_config(path, quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"policy.model_name: its weights are quantized \\({method}"):
        await Trainer.start(ON_CPU, path, tmp_path)


async def test_the_manuals_way_from_fp8_gives_a_model_that_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = make_case("llama", tmp_path / "quantized", hidden_size=128, intermediate_size=128, head_dim=64)
    original, file = oracle.load(path), Path(path, "model.safetensors")
    tensors = load_file(file)
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 128 for size in tensors[name].shape], 0.01)
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    save_file(tensors, file)
    with pytest.raises(InputError, match="8-bit floats"):  # even though its config does not say so
        await Trainer.start(ON_CPU, path, tmp_path)
    edit_config(path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    [snippet] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    exec(snippet)
    trainer = await Trainer.start(ON_CPU, str(tmp_path / "plain"), tmp_path)
    assert torch.allclose(oracle.flat(await trainer.model()), oracle.flat(original), rtol=0.07, atol=1e-4)


def test_the_manuals_table_has_each_family_as_it_is():
    rows = re.findall(r"\| `(\w+)` \| (yes|no) \| (yes|no) \|", (ROOT / "docs/models.md").read_text())
    said = {name: (megatron == "yes", shared == "yes") for name, megatron, shared in rows}
    assert said == {name: (bool(each.megatron), not each.plain_reason) for name, each in FAMILIES.items()}


async def test_a_tensor_that_the_files_lack_is_named(tmp_path):
    file = Path(make_case("llama", tmp_path), "model.safetensors")
    save_file({name: x for name, x in load_file(file).items() if "layers.1.mlp.up_proj" not in name}, file)
    with pytest.raises(InputError, match=r"lack model\.layers\.1\.mlp\.up_proj\.weight"):
        await Trainer.start(ON_CPU, str(tmp_path), tmp_path)


async def test_a_checkpoint_has_the_code_that_came_with_its_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    path = make_case("llama", tmp_path / "start")
    Path(path, "modeling_scaled.py").write_text(OWN_CODE)
    Path(path, "scale.py").write_text("SCALE = 3.0\n")
    edit_config(path, auto_map={"AutoModelForCausalLM": "modeling_scaled.ScaledForCausalLM"})
    trainer = await Trainer.start(ON_CPU, path, tmp_path, {"policy.trust_remote_code": True})
    saved = AutoModelForCausalLM.from_pretrained(await trainer.save() / "model", trust_remote_code=True)
    tokens = torch.arange(3, 20)[None]
    assert torch.allclose(saved(tokens).logits.double(), 3 * oracle.load(path)(tokens).logits, atol=1e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_text", "gemma3_multimodal"])
async def test_a_checkpoint_with_the_names_that_the_model_has_in_memory_resumes(name, tmp_path):
    """Format 1 has those for these families."""
    path = make_case(name, tmp_path / "start")
    trainer = await Trainer.start(ON_CPU, path, tmp_path)
    await trainer.step(make_groups(oracle.load(path)), 0.1)
    checkpoint, trained = await trainer.save(), await trainer.model()
    for file in checkpoint.glob("model/model*.safetensors*"):
        file.unlink()
    in_memory = {name: tensor.detach().float().contiguous() for name, tensor in tensors_of(trained).items()}
    save_file(in_memory, checkpoint / "model/model.safetensors")
    resumed = await Trainer.start(ON_CPU, path, tmp_path, checkpoint=checkpoint)
    assert oracle.relative_error(oracle.load(path), await resumed.model(), trained) == 0


@pytest.mark.parametrize("backend", ["torch", "megatron"])
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "nemotron_h"])
async def test_a_routers_bias_reaches_a_bfloat16_engine_unrounded(tmp_path, monkeypatch, family, backend):
    if backend == "megatron":
        megatron_cpu.install(monkeypatch.setattr)
    path = make_case(family, tmp_path)
    trainer = await Trainer.start(Target(backend, "torch", "cpu", "bfloat16"), path, tmp_path)
    engine = await TorchEngine.start(EngineSpec(trainer.config, trainer.files.info, "cpu", "bfloat16"))
    [held] = [tensor for name, tensor in tensors_of(engine._model).items() if name.endswith("correction_bias")]
    held.data.zero_()
    await engine.connect(trainer.worker.offer_links(1, False))
    await engine.begin_update()
    await engine.load_bucket(trainer.worker.stage_bucket(True))
    await engine.finish_update(1)
    files = load_file(tmp_path / "model.safetensors")
    [stored] = [tensor for name, tensor in files.items() if "correction_bias" in name]
    assert not torch.equal(stored, stored.bfloat16().float())
    assert torch.equal(held, stored)


@pytest.mark.parametrize(("form", "backend"), [("stacked", "megatron"), ("stacked", "torch"), ("pickled", "torch")])
async def test_only_files_of_an_older_format_are_loaded_whole(tmp_path, monkeypatch, caplog, form, backend):
    if backend == "megatron":
        megatron_cpu.install(monkeypatch.setattr)
    path = make_case("mixtral", tmp_path / "start")
    original, file = oracle.load(path), Path(path, "model.safetensors")
    if form == "stacked":
        save_file({name: each.detach().float() for name, each in tensors_of(original).items()}, file)
    else:
        torch.save(load_file(file), file.with_name("pytorch_model.bin"))
        file.unlink()
    trainer = await Trainer.start(Target(backend, "torch", "cpu", "float32"), path, tmp_path)
    assert torch.equal(oracle.flat(await trainer.model()), oracle.flat(original))
    assert ("each rank loads them whole" in caplog.text) == (form == "pickled")


async def test_a_tied_head_in_the_files_must_equal_the_embedding(tmp_path):
    file = Path(make_case("llama", tmp_path), "model.safetensors")
    tensors = load_file(file)
    head = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"lm_head.weight": head}, file)
    await Trainer.start(ON_CPU, str(tmp_path), tmp_path)
    head[-1, -1] += 1
    save_file(tensors | {"lm_head.weight": head}, file)
    with pytest.raises(InputError, match="a head of their own"):
        await Trainer.start(ON_CPU, str(tmp_path), tmp_path)
