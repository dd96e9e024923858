"""The benchmark's reward as a Gym resources server."""

import zlib

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer


class Noise(SimpleResourcesServer):
    async def verify(self, body: BaseVerifyRequest) -> BaseVerifyResponse:
        return BaseVerifyResponse(**dict(body), reward=zlib.crc32(body.response.output_text.encode()) % 1000 / 1000)


if __name__ == "__main__":
    Noise.run_webserver()
