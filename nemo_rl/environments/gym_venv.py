"""Which packages a Gym runs on."""

import hashlib
import re
import tomllib
from pathlib import Path

from nemo_rl.errors import InputError
from nemo_rl.runtime.venvs import VenvSpec
from nemo_rl.shipped import ROOT

_RELEASES = {path.parent.name.removeprefix("gym-"): path for path in sorted(ROOT.glob("3rdparty/gym-*/pyproject.toml"))}


def gym_venv(version: str) -> VenvSpec:
    """`version` is a supported release, a folder, or a git URL with its commit."""
    definition = tomllib.loads(_RELEASES.get(version, [*_RELEASES.values()][-1]).read_text())
    project, cutoff = definition["project"], definition["tool"]["uv"]["exclude-newer"]
    if version in _RELEASES:
        return VenvSpec(project["requires-python"], tuple(project["dependencies"]), cutoff)
    others = [line for line in project["dependencies"] if not line.startswith("nemo-gym")]
    if re.fullmatch(r".+://.+@[0-9a-f]{7,40}", version):
        source = f"nemo-gym @ git+{version.removeprefix('git+')}"
        return VenvSpec(project["requires-python"], (source, *others), cutoff)
    folder = Path(version).expanduser().absolute()
    if not (folder / "pyproject.toml").is_file():
        raise InputError(
            f"env.nemo_gym.version: {version} is none of {', '.join(_RELEASES)}, a checkout of Gym, "
            "or a git URL that ends in @COMMIT"
        )
    python = tomllib.loads((folder / "pyproject.toml").read_text()).get("project", {}).get("requires-python", ">=3.12")
    # Editable, so that changes to its code count at once; only its requirements key the environment.
    digest = hashlib.sha256((folder / "pyproject.toml").read_bytes()).hexdigest()
    return VenvSpec(python, (f"-e {folder.as_uri()}", *others), cutoff, digest)
