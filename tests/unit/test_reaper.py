import subprocess
import sys

from nemo_rl.processes import reaper

# While it forks and exits, a list of processes seldom shows it. So it is with the child of any parent that exits.
ELUSIVE = """
import os, signal, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
until = time.monotonic() + 1.5
while time.monotonic() < until:
    if os.fork():
        os._exit(0)
    time.sleep(0.001)
time.sleep(20)
print("survived")
"""


def test_a_descendant_that_is_missing_from_a_list_of_processes_is_still_ended():
    command = [sys.executable, "-P", reaper.__file__, "", sys.executable, "-c", ELUSIVE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b""  # It ends when the last descendant has.
    assert process.returncode == 0
