"""What a machine has to offer, and what it must have in common with the others."""

import ctypes
import math
import os
import platform
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    free: int
    total: int
    name: str = ""


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: tuple[Gpu, ...] = ()
    address: str = "127.0.0.1"
    interface: str = "lo"  # the one that has that address
    versions: dict[str, str] = field(default_factory=dict)
    memory: int | None = None  # of the host, in bytes, if that is known


def count_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process can keep busy. A pod sees all of its machine's, but has a quota."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(int(time) / int(period)) for time, period in _cgroup_limits(root, "", "cpu.max")]
    return min([visible, *quotas])


def count_gpus() -> int:
    """Count the visible GPUs. This asks only NVIDIA's driver, which is quick and takes no GPU memory."""
    count = ctypes.c_int(0)
    with suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) == 0:
            cuda.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def host_memory(root: Path = Path("/")) -> int:
    """Return the memory that this process may use: the machine's, or less in a container or a Slurm job."""
    limits = _cgroup_limits(root, "", "memory.max") + _cgroup_limits(root, "memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(size) for [size] in limits)])


def _cgroup_limits(root: Path, controller: str, name: str) -> list[list[str]]:
    """Read a file's numbers in this process's cgroup and those above it. In version 2, `controller` is empty."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == controller:
                own = Path(group.lstrip("/"))
                files = [root / "sys/fs/cgroup" / controller / each / name for each in (own, *own.parents)]
                limits += [file.read_text().split() for file in files if file.exists()]
    return [limit for limit in limits if "max" not in limit]


def survey(address: str = "127.0.0.1", gpus: int = 0) -> Node:
    """Describe this machine. With `gpus`, call it in a process that ends afterwards: it takes memory on each."""
    found = []
    if gpus:
        import torch

        ids = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        found = [Gpu(ids[i], *torch.cuda.mem_get_info(i), torch.cuda.get_device_name(i)) for i in range(gpus)]
    owners = [name for name, entries in psutil.net_if_addrs().items() if any(e.address == address for e in entries)]
    interface = owners[0] if owners else socket.if_indextoname(1)
    return Node(count_cores(), tuple(found), address, interface, versions(), host_memory())


def versions() -> dict[str, str]:
    """Return the versions of what must agree between processes that exchange pickled objects."""
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in ("ray", "numpy")}}
