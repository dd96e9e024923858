"""A verifier whose reward is a hash of the reply. A row's `do` says how to misbehave."""

import asyncio
import json
import os
import zlib

from fastapi import Request
from nemo_gym.base_resources_server import BaseVerifyResponse, SimpleResourcesServer
from pydantic import ConfigDict

WAITING, ENOUGH = [], asyncio.Event()


class Result(BaseVerifyResponse):
    model_config = ConfigDict(extra="allow")


class Noise(SimpleResourcesServer):
    async def verify(self, request: Request) -> Result:
        row = await request.json()
        result = Result(responses_create_params=row["responses_create_params"], response=row["response"], reward=0)
        result.reward = zlib.crc32(result.response.output_text.encode()) % 1000 / 1000
        action = row.get("do") if result.reward < row.get("share", 1) else None
        if "log" in row:
            with open(row["log"], "a") as file:
                file.write(json.dumps({"row": row, "env": dict(os.environ)}) + "\n")
        if action == "raise":
            print("Calling the judge with", os.environ["NEMO_GYM_CONFIG_DICT"])
            raise ValueError("the judge is on holiday")
        if action == "hang":
            await asyncio.Event().wait()
        if action == "crowd":
            WAITING.append(None)
            if len(WAITING) >= row["crowd"]:
                ENOUGH.set()
            await ENOUGH.wait()
        if action == "parts":
            return Result(**dict(result), reward_components={"more": result.reward + 1, "less": -1})
        return Result(**dict(result), digits=3, instance_config={"mask_sample": action == "mask"})


if __name__ == "__main__":
    Noise.run_webserver()
