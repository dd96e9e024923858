"""The Ray that a run starts for itself, on a node that also has an address beyond loopback."""

import json
import os
import subprocess
import sys

import pytest

from nemo_rl.shipped import ROOT
from tests.cluster.network import Network, unavailable

START = """
import asyncio, json, os, sys, psutil
from nemo_rl.processes.local_ray import LocalRay
from tests.rig.configs import make_children, make_config

async def main():
    children = make_children(make_config({"logger.log_dir": sys.argv[1]}))
    ray = LocalRay("ray", children, children.env)
    await ray.start(1, 0, 2**27)
    commands = [each.cmdline() for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]
    print(json.dumps({
        "listeners": [each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"],
        "agents": [word for command in commands for word in command if "agent_command=" in word],
    }))
    await ray.close()

asyncio.run(main())
"""


@pytest.mark.slow
def test_it_listens_on_loopback_and_starts_no_dashboard_agent(tmp_path):
    if reason := unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    network = Network()
    try:
        network.connect()
        found = json.loads(subprocess.check_output(network.on("n1", [sys.executable, "-c", START, tmp_path]), cwd=ROOT))
    finally:
        network.close()
    assert found["listeners"] and {ip.removeprefix("::ffff:") for ip in found["listeners"]} == {"127.0.0.1"}
    assert any("dashboard/agent.py" in command and "--minimal" in command for command in found["agents"])
