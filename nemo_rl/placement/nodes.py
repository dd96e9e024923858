"""What a machine has to offer, and what it must have in common with the others."""

import ctypes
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


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: tuple[Gpu, ...] = ()
    address: str = "127.0.0.1"
    interface: str = "lo"  # the one that has that address
    versions: dict[str, str] = field(default_factory=dict)
    memory: int | None = None  # of the host, in bytes, if that is known


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # as cgroups v2 and v1 write it
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(group.lstrip("/"))
                files = [root / "sys/fs/cgroup" / controllers / each / name for each in (own, *own.parents)]
                limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits)


def survey(address: str = "127.0.0.1", gpus: int = 0) -> Node:
    """Describe this machine. With `gpus`, call it in a process that ends afterwards: it takes memory on each."""
    found = []
    if gpus:
        import torch

        ids = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        found = [Gpu(ids[index], *torch.cuda.mem_get_info(index)) for index in range(gpus)]
    owners = [name for name, entries in psutil.net_if_addrs().items() if any(e.address == address for e in entries)]
    interface = owners[0] if owners else socket.if_indextoname(1)
    return Node(count_cores(), tuple(found), address, interface, versions(), host_memory())


def versions() -> dict[str, str]:
    """Return the versions of what must agree between processes that exchange pickled objects."""
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in ("ray", "numpy")}}
