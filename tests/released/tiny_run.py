"""One tiny run that writes every kind of file and metric, and whose gateway is asked while it trains."""

import json
import shutil
import socket
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from http.client import HTTPConnection
from pathlib import Path

import torch
from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import nemo_rl
from tests.released.surface import fields

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKEN = "the-gateway-token"
CALL = '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
PROMPTS = ["Row 0", "Fail", "Easy", *(f"Row {number}" for number in range(3, 40))]
RECIPE = {
    "grpo": {
        "num_prompts_per_step": 2,
        "num_generations_per_prompt": 8,
        "max_num_steps": 3,
        "overlong_filtering": True,
        "use_dynamic_sampling": True,
        "val_at_start": True,
        "val_period": 2,
        "val_num_generations_per_prompt": 2,
    },
    "loss_fn": {"reference_policy_kl_penalty": 0.1},
    "policy": {
        "model_name": "model",
        "max_total_sequence_length": 1024,
        "optimizer": {"kwargs": {"lr": 0.001}},
        "generation": {"max_new_tokens": 3},
    },
    "data": {"train": {"data_path": "train.jsonl"}, "validation": {"data_path": "validation.jsonl"}, "shuffle": False},
    "env": {"reward": "reward.py:score"},
    "checkpointing": {"checkpoint_dir": "saves", "save_period": 2},
    "logger": {"log_dir": "logs", "tensorboard_enabled": True},
    "cluster": {"gpus_per_node": 0},
}


def unpack(name, folder):
    with tarfile.open(FIXTURES / name) as archive:
        archive.extractall(folder, filter="data")


def prepare(folder):
    """Writes what RECIPE names."""
    unpack("format-1.tar.xz", folder / "format-1")
    _write_model(AutoTokenizer.from_pretrained(folder / "format-1/start"), folder / "model")
    shutil.rmtree(folder / "format-1")
    shutil.copy(Path(__file__).with_name("reward.py"), folder)
    for name, prompts in {"train": PROMPTS, "validation": ["One", "Two"]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def _write_model(tokenizer, folder):
    """A model that says "x", "y" or, as one token, a thought and a tool call. After the call it stops."""
    tokenizer.add_tokens([CALL])
    call, x, y = tokenizer.convert_tokens_to_ids([CALL, "x", "y"])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stop = tokenizer.eos_token_id
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=stop, **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        model.model.embed_tokens.weight[:, 0] = 1.0
        model.model.embed_tokens.weight[call] = torch.eye(8)[1]
        model.lm_head.weight[[call, x, y], 0] = 8.0
        model.lm_head.weight[stop, 1] = 8.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train_and_ask(folder):
    """Runs RECIPE in `folder`. Returns its result, and the gateway's status and body for each kind of request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    overrides = [f"policy.generation.gateway.port={port}", f"policy.generation.gateway.token={TOKEN}"]
    (folder / "hold").touch()
    with chdir(folder), ThreadPoolExecutor(1) as pool:
        asking = pool.submit(_ask_while_held, folder, port)
        try:
            result = nemo_rl.train(RECIPE, overrides)
        finally:
            (folder / "holding").touch()  # A run that failed early must not leave the other thread waiting.
        replies = asking.result()
    (folder / "holding").unlink()
    return result, replies


def _ask_while_held(folder, port):
    while not (folder / "holding").exists():
        time.sleep(0.02)
    try:
        return _ask(port)
    finally:
        (folder / "hold").unlink()


def _ask(port):
    def send(route, body=None, token=TOKEN):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
        response = connection.getresponse()
        return {"status": response.status, "body": json.loads(response.read())}

    def chat(content="Hi", **options):
        return send("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **options})

    def first_that(is_wanted, **options):
        replies = (chat(seed=seed, **options) for seed in range(40))
        return next(reply for reply in replies if is_wanted(reply["body"]["choices"][0]))

    def is_only_a_call(choice):
        return len(choice["message"]["generation_token_ids"]) == 2

    def is_only_text(choice):
        return choice["message"]["content"] in ("x", "y")

    unchanging = {"n": 1, "stream": False, "top_logprobs": 0, "frequency_penalty": 0, "presence_penalty": 0}
    unchanging |= {"repetition_penalty": 1, "min_p": 0, "logit_bias": {}, "response_format": {"type": "text"}}
    unchanging |= {"add_generation_prompt": True, "add_special_tokens": False, "user": "me", "store": False}
    unchanging |= {"return_tokens_as_token_ids": True, "return_token_ids": True, "service_tier": "auto"}
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_completion_tokens": 2, "stop": ["never"]}
    others = {"model": "model", "tool_choice": "auto", "parallel_tool_calls": True, "chat_template_kwargs": {}}
    return {
        "models": send("/v1/models"),
        "text": first_that(is_only_text, max_tokens=1, logprobs=True),
        "tool call": first_that(is_only_a_call, tools=[{"type": "function", "function": ADD}]),
        "every option": first_that(is_only_a_call, metadata={"mine": "1"}, **unchanging, **sampling, **others),
        "tokenize a prompt": send("/tokenize", {"prompt": "abc"}),
        "tokenize messages": send("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}),
        "wrong token": send("/v1/models", token="another"),
        "no messages": send("/v1/chat/completions", {"messages": []}),
        "no room": chat("x" * 2000),
    }


def train_adapter(folder):
    """Runs one step with what RECIPE leaves out: LoRA, SGD, W&B, and a reward that is passed as a function."""
    overrides = [
        "grpo.max_num_steps=1",
        "policy.lora_cfg.enabled=true",
        "policy.optimizer.name=torch.optim.SGD",
        "policy.optimizer.kwargs.momentum=0.9",
        "logger.wandb_enabled=true",
    ]
    with chdir(folder):
        return nemo_rl.train({**RECIPE, "env": {}}, overrides, reward=lambda text, row: float(text.count("x")))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tensorboard_scalars(log_dir):
    """Every (step, value) in the event files, by name. Steps that a resume repeated are not hidden."""
    reader = EventAccumulator(str(log_dir / "tensorboard"), purge_orphaned_data=False).Reload()
    return {name: [(each.step, each.value) for each in reader.Scalars(name)] for name in reader.Tags()["scalars"]}


def outputs(result):
    """The fields of each file of a run, by its path."""
    logs, checkpoint = result.log_dir, result.checkpoint
    found = {f"log_dir/{path.name}": {} for path in logs.iterdir() if not path.name.startswith(".")}
    for path in [*logs.glob("*.jsonl"), logs / "rollouts/step_1.jsonl"]:
        found[f"log_dir/{path.relative_to(logs)}"] = fields(read_lines(path))
    found["log_dir/tensorboard"] = dict.fromkeys(tensorboard_scalars(logs), "number")
    for path in sorted(checkpoint.rglob("*.*")):
        found[f"checkpoint/{path.relative_to(checkpoint)}"] = _checkpoint_fields(path)
    # Format 2 has moved each of the optimizer's states into a folder, with a slice after each tensor's name.
    for path in checkpoint.glob("optimizer/*/rank_0.safetensors"):
        tensors = {name.partition("[")[0]: kind for name, kind in _checkpoint_fields(path).items()}
        found[f"checkpoint/optimizer/{path.parent.name}.safetensors"] = tensors
    return dict(sorted(found.items()))


def _checkpoint_fields(path):
    if path.name in ("state.json", "optimizer.json"):
        return fields(json.loads(path.read_text()))
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_dtype() for name in sorted(file.keys())}
    return {}
