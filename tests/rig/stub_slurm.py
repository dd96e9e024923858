"""Stand-ins for Slurm's commands, `ray` and `uv`, so that the scripts in tools/ run on any Linux in a second or two."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil

from nemo_rl.shipped import ROOT

# Each first records its arguments in $STUBS/calls/PROGRAM.*, separated by NULs.
_STUBS = {
    "scontrol": """
        case "$1 $2" in
          "show hostnames") printf '%s\\n' a b ;;
          "show node") echo "NodeName=a NodeAddr=127.0.0.1 NodeHostName=a" ;;
        esac""",
    "getent": 'echo "$2 STREAM"',
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        eval "${BEFORE_STEP:-}"  # $3 is the step's name.
        exec "$@"
        """,
    "ray": """
        eval "${BEFORE_RAY:-}"
        cp "$RAY_AUTH_TOKEN_PATH" "$STUBS/token"
        cp "$HOME/ray_bootstrap_config.yaml" "$STUBS/guard.$$"
        touch "$HOME/ray_current_cluster"
        exec sleep 300""",
    "uv": """if [[ $1 == run ]]; then printf '%s\\0' "$@"; else exit "${SYNC_CODE:-0}"; fi""",
    "sbatch": 'env -0 >"$STUBS/submitted"; echo Submitted batch job 7',
}


class StubSlurm:
    def __init__(self, folder):
        self.folder, self.stubs, self.logs = folder, folder / "stubs", folder / "7-logs"
        (self.stubs / "calls").mkdir(parents=True)
        for name, body in _STUBS.items():
            record = f"""printf '%s\\0' "$@" >"$STUBS/calls/{name}.$(date +%s%N)" """
            (self.stubs / name).write_text(f"#!/bin/bash\n{record}\n{body}\n")
            (self.stubs / name).chmod(0o755)
        self.env = {"PATH": f"{self.stubs}:{os.defpath}", "STUBS": str(self.stubs), "PYTHONPATH": str(ROOT)}

    def start(self, **env):
        """Runs a copy of ray.sub, as sbatch does."""
        script = shutil.copy(ROOT / "tools/ray.sub", self.stubs / "slurm_script")
        env = {**self.env, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", **env}
        with (self.folder / "job.out").open("w") as output:
            return subprocess.Popen([script], env=env, cwd=self.folder, stdout=output, stderr=output)

    def calls(self, name):
        return [path.read_text().split("\0")[:-1] for path in sorted(self.stubs.glob(f"calls/{name}.*"))]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STUBS") == str(self.stubs):
                    found.append(process)
        return found
