import os
import subprocess
import sys

from nemo_rl.shipped import ROOT


def run_kernel_tests(name, device):
    """Triton chooses its interpreter when it is imported, and the tests of decoding change vLLM's platform."""
    env = {**os.environ, "TEST_KERNELS_ON": device, "TRITON_INTERPRET": str(int(device == "cpu"))}
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0", f"tests/kernels/test_{name}.py"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


NAMES = ["decoding", "draw", "training"]
