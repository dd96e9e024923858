"""Reward functions for tests. A row's `do` says how to misbehave."""

import json
import math
import os
import subprocess
import time
import zlib


def noise(text, row):
    if "log" in row:
        with open(row["log"], "a") as file:
            file.write(json.dumps({"text": text, "row": row}) + "\n")
    value = zlib.crc32(text.encode()) % 1000 / 1000
    time.sleep(row.get("sleep", 0) * (1 - value / 2))  # so that replies come back out of order
    action = row.get("do") if value < row.get("share", 1) else None
    while action == "spin":
        pass
    if action == "raise":
        raise ValueError("the judge is on holiday")
    if action == "exit":
        os._exit(1)
    return {"nan": math.nan, "none": None, "constant": 0.7}.get(action, value)


def process_id(text, row):
    subprocess.run(["sleep", "0.2"], check=True)
    return os.getpid()
