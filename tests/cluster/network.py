"""Two nodes. Each has a network namespace of its own, and a veth pair is their only link.

So a listener on loopback is out of the other node's reach, and no packet leaves the machine.
"""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil

from tests.rig.waiting import wait_for

ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}


def unavailable():
    """Why this cannot run here, if it cannot."""
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"not found: {', '.join(missing)}"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        return "needs root, with the right to make network namespaces"
    return None


def _namespace(pid):
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


class Network:
    def __init__(self):
        self._holders = {}
        self._nodes = {}  # by their namespaces

    def connect(self):
        for node in ADDRESSES:
            pid = self._holders.setdefault(node, subprocess.Popen(["unshare", "--net", "sleep", "infinity"])).pid
            wait_for(lambda pid=pid: _namespace(pid) not in (None, _namespace("self")), 30, "a network namespace")
            self._nodes[_namespace(pid)] = node
        self._ip("n1", "link", "add", "n1", "type", "veth", "peer", "name", "n2", "netns", self._holders["n2"].pid)
        for node, address in ADDRESSES.items():
            self._ip(node, "address", "add", f"{address}/24", "dev", node)
            for device in ("lo", node):
                self._ip(node, "link", "set", device, "up")

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self._holders.values():
            process.kill()
            process.wait()

    def on(self, node, command):
        return ["nsenter", f"--target={self._holders[node].pid}", "--net", *map(str, command)]

    def node_of(self, process):
        return self._nodes.get(_namespace(process.pid))

    def processes(self):
        """Whatever runs on the nodes."""
        holders = {process.pid for process in self._holders.values()}
        found = [each for each in psutil.process_iter(["name", "status", "cmdline"]) if self.node_of(each)]
        return [each for each in found if each.pid not in holders and each.info["status"] != psutil.STATUS_ZOMBIE]

    def _ip(self, node, *arguments):
        subprocess.run(self.on(node, ["ip", *arguments]), check=True)
