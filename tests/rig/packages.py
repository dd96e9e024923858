"""Tiny local packages, and venvs that only claim to hold some."""

import os
import subprocess
import sys
import zipfile

_BACKEND = """
import os, pathlib, shutil, time

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    folder = pathlib.Path({folder!r})
    with open(folder / "installers", "a") as file:
        print(os.getpid(), file=file)
    while not (folder / "gate").exists():
        time.sleep(0.02)
    return os.path.basename(shutil.copy({wheel!r}, wheel_directory))

build_editable = build_wheel
"""


def make_wheel(folder, name, version="1.0", files=None):
    info = f"{name}-{version}.dist-info"
    files = {
        **(files or {f"{name}.py": f"VERSION = {version!r}"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


def make_gated_project(folder, name, more=""):
    """Each build adds its process id to `installers` in the folder, and then waits for a file `gate` there."""
    wheel = make_wheel(folder, name)
    (folder / "backend.py").write_text(_BACKEND.format(folder=str(folder), wheel=str(wheel)))
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        f'[project]\nname = "{name}"\nversion = "1.0"\nrequires-python = ">=3.12"\n{more}'
    )
    return folder


def make_venv(folder, **versions):
    """Returns its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    claim(folder, **versions)
    return folder / "bin" / "python"


def claim(venv, **versions):
    site = next(venv.glob("lib/python*/site-packages"))
    for name, version in versions.items():
        info = next(site.glob(f"{name}-*.dist-info"), site / f"{name}-{version}.dist-info")
        info.mkdir(exist_ok=True)
        (info / "METADATA").unlink(missing_ok=True)  # It may be a hard link into uv's cache.
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def without_root_powers():
    """What to put before a command, so that it is bound by file modes."""
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
