"""The commands of docs/tutorial.md as they stand there, with a tiny model in a folder of the small one's name."""

import json
import re
import shlex
from collections import Counter

import pytest

from nemo_rl.config.schema import PolicyConfig
from nemo_rl.shipped import ROOT
from tests.released.surface import nemo_rl_command
from tests.rig.launch import read_lines
from tests.rig.runs import report_data

pytestmark = pytest.mark.slow


def tutorial_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def test_the_tutorial_runs_as_it_is_written(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    small_model = tmp_path / PolicyConfig().model_name
    small_model.parent.mkdir()
    small_model.symlink_to(tiny_model)
    for command in tutorial_commands():
        assert command[:3] == ["uv", "run", "nemo-rl"]
        printed = nemo_rl_command(*command[3:], cwd=tmp_path)

    first, second = tmp_path / "logs/tutorial", tmp_path / "logs/tutorial_stage_2"
    for step in range(1, 9):
        episodes = read_lines(first / f"rollouts/step_{step}.jsonl")
        assert Counter(episode["dataset"] for episode in episodes) == {"digits": 24, "things": 8}
        for episode in episodes:
            parts = episode["rewards"]
            main_part = parts["correct" if episode["dataset"] == "digits" else "judged"]
            assert episode["reward"] == pytest.approx(main_part + parts["brief"] / 4)
            if episode["dataset"] == "things":
                assert json.loads(episode["info"]["verdict"]) == {"right": bool(main_part)}

    def tokens_and_logprobs(path):
        segments = [each["segments"][0] for each in read_lines(path) if each["dataset"] == "digits"]
        return [value for segment in segments for value in segment["token_ids"] + segment["logprobs"]]

    at_handover = tokens_and_logprobs(second / "validation/step_0.jsonl")
    assert at_handover == pytest.approx(tokens_and_logprobs(first / "validation/step_8.jsonl"), abs=1e-5)
    assert at_handover != pytest.approx(tokens_and_logprobs(first / "validation/step_0.jsonl"), abs=1e-5)
    assert read_lines(second / "metrics.jsonl")[1]["train/kl_penalty"] == pytest.approx(0, abs=1e-9)

    titles = {title for run in report_data(tmp_path / "report.html") for _, title in run["titles"]}
    assert {"Part: judged", "Reward: things", "Validation: digits", "Validation: tens"} <= titles
    assert json.loads(printed)["datasets"]["tens"]["num_samples"] == 4 * 26
