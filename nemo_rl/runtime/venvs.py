"""Virtual environments that are built once, and found again by their contents."""

import asyncio
import hashlib
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock

from nemo_rl.errors import ComponentError
from nemo_rl.runtime.children import Children

_BUILD_TIMEOUT_S = 3600


@dataclass(frozen=True)
class VenvSpec:
    python: str  # a version specifier
    requirements: tuple[str, ...]
    exclude_newer: str
    source_digest: str = ""  # of a requirement that is a local folder

    @property
    def folder(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nemo-rl"
        key = hashlib.sha256(repr((self, os.uname().machine)).encode()).hexdigest()[:16]
        return Path(os.environ.get("NEMO_RL_CACHE_DIR") or cache).absolute() / "venvs" / key


async def ensure_venv(spec: VenvSpec, name: str, children: Children) -> Path:
    """Returns its interpreter. Builders take turns, and the one who finishes marks it, so a killed build is redone."""
    folder = spec.folder
    python, complete = folder / "bin" / "python", folder / "complete"
    if complete.exists() and python.exists():
        return python
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        async with asyncio.timeout(_BUILD_TIMEOUT_S), filelock.AsyncFileLock(f"{folder}.lock", run_in_executor=False):
            if not (complete.exists() and python.exists()):
                print(f"Building the environment of {name}, once, in {folder}", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)
                await _uv(name, children, "venv", "--no-project", "--python", spec.python, str(folder))
                (folder / "requirements.txt").write_text("\n".join(spec.requirements))
                options = ("--python", str(python), "--exclude-newer", spec.exclude_newer)
                await _uv(name, children, "pip", "install", *options, "-r", str(folder / "requirements.txt"))
                complete.touch()
    except TimeoutError:
        raise ComponentError(name, f"its environment was not built within {_BUILD_TIMEOUT_S} s") from None
    return python


async def _uv(name: str, children: Children, *arguments: str) -> None:
    from uv import find_uv_bin

    # uv gets the whole environment, which may hold an index's address and credentials, and finds our own Python
    # first. From `/`, no project's settings apply.
    env = {**os.environ, "PATH": f"{Path(sys.executable).resolve().parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    child = await children.start(f"{name} install", [find_uv_bin(), "--directory", "/", *arguments], env)
    try:
        if await child.wait():
            raise child.failure(f"uv {arguments[0]} failed")
    finally:
        await child.stop()
