"""What a call late in a long conversation costs, with the clients of tools/gateway_cost.py."""

import runpy
import sys

import pytest

from nemo_rl.shipped import ROOT
from tests.rig.models import make_tokenizer
from tests.rig.scripted import serve, spell, template
from tests.unit.test_recording import playing

TOOL = runpy.run_path(str(ROOT / "tools/gateway_cost.py"))
SETTINGS = {"policy.max_total_sequence_length": 65536, "grpo.max_rollout_turns": 1000}
REPLY = spell(f"<think>hm</think>{TOOL['CALL']}")


@pytest.mark.parametrize("name", ["ChatClient", "ResponsesClient", "StoredResponsesClient", "CompletionsClient"])
async def test_a_late_call_runs_no_more_of_our_code_and_tokenizes_no_more_than_an_early_one(name):
    client = TOOL[name]("Q")
    work = []  # for each call, the functions of ours that it ran and the characters that it tokenized

    def count_call(frame, event, _):
        if event == "call" and "/nemo_rl/gateway/" in frame.f_code.co_filename:
            work[-1][0] += 1
            work[-1][1] += len(frame.f_locals["piece"]) if frame.f_code.co_name == "_encode_piece" else 0

    async with serve(SETTINGS, make_tokenizer(template("forgetful"))) as served:
        with playing(served) as agent:
            for turn in range(60):
                served.engine.script.append(REPLY)
                work.append([0, 0])
                sys.setprofile(count_call if turn in (20, 59) else None)
                try:
                    _, reply = await agent.post(client.body, client.route)
                finally:
                    sys.setprofile(None)
                client.go_on(reply)
    assert 0 < work[59][0] <= 1.1 * work[20][0] and 0 < work[59][1] <= 1.5 * work[20][1]
