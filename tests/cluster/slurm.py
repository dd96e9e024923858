"""A real Slurm of two nodes."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

from nemo_rl.shipped import ROOT
from tests.cluster import network
from tests.cluster.network import ADDRESSES, Network
from tests.rig.waiting import wait_for

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({n1})
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=15  # A requeued job waits for its credential to expire.
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=30
ReturnToService=2
NodeName=n1 NodeAddr={n1} CPUs=2
NodeName=n2 NodeAddr={n2} CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


def unavailable():
    """Why this cannot run here, if it cannot."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"needs Slurm; not found: {', '.join(missing)}"
    return network.unavailable()


class Slurm:
    def __init__(self, folder, env):
        self._folder, self._env = folder, {**env, "SLURM_CONF": str(folder / "slurm.conf")}
        self._network = Network()
        self._daemons = []

    def start(self):
        folder = self._folder
        self._network.connect()
        (folder / "slurm.conf").write_text(
            _CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder, **ADDRESSES)
        )
        for name in ("state", *ADDRESSES):
            (folder / name).mkdir()
        (folder / "key").write_bytes(os.urandom(256))
        (folder / "key").chmod(0o600)
        files = {"key-file": "key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "seed"}
        self._daemon("n1", "munged", "--foreground", "--force", *(f"--{k}={folder / v}" for k, v in files.items()))
        wait_for((folder / "munge.sock").exists, 30, "munged")
        self._daemon("n1", "slurmctld", "-D")
        for node in ADDRESSES:
            self._daemon(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: self.run("sinfo", "-hN", "-o%T", check=False).split() == ["idle"] * 2, 90, "idle nodes")

    def close(self):
        self._network.close()
        for process in self._daemons:
            process.wait()

    def run(self, *command, node="n1", env=None, check=True):
        env = {**self._env, **{name: str(value) for name, value in (env or {}).items()}}
        done = subprocess.run(
            self._network.on(node, command), env=env, cwd=ROOT, capture_output=True, text=True, timeout=180
        )
        assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def submit(self, folder, *command, **env):
        """`command` is, or ends in, an sbatch."""
        printed = self.run(*command, env={"BASE_LOG_DIR": folder, **env})
        return Job(self, re.search(r"Submitted batch job (\d+)", printed)[1], folder)

    def queue(self):
        return self.run("squeue", "-h", "-o%i").split()

    def node_of(self, process):
        return self._network.node_of(process)

    def processes(self):
        """Whatever runs on the nodes, but for the cluster itself."""
        own = {process.pid for process in self._daemons}
        running = self._network.processes()
        return [each for each in running if each.pid not in own and each.info["name"] != "slurmscriptd"]

    def _daemon(self, node, *command):
        with (self._folder / f"{command[0]}-{node}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(self._network.on(node, command), env=self._env, stdout=log, stderr=log)
            )


class Job:
    def __init__(self, slurm, number, folder):
        self._slurm, self.id, self.folder = slurm, number, Path(folder)
        self.logs, self.attach = self.folder / f"{number}-logs", self.folder / f"{number}-attach.sh"

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self._slurm.run("scontrol", "show", "job", self.id))[1]

    def reach(self, condition, what, seconds=420):
        """Fails at once if the job ends first."""

        def reached():
            running, value = self.id in self._slurm.queue(), condition()
            assert value or running, f"the job ended before {what}"
            return value

        return wait_for(reached, seconds, what)

    def signal(self, name):
        self._slurm.run("scancel", "--batch", f"--signal={name}", self.id)

    def exit_code(self, seconds):
        """Once the queue is empty, and nothing runs on the nodes."""
        wait_for(lambda: not self._slurm.queue(), seconds, "an empty queue")
        wait_for(lambda: not self._slurm.processes(), 20, "the job's processes to end")
        code, signal = map(int, self.field("ExitCode").split(":"))
        return -signal or code
