"""A verifier that starts a sandbox as Gym's own servers do, and never stops it."""

import zlib

from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from nemo_gym.sandbox import AsyncSandbox, SandboxSpec, resolve_provider_config, resolve_provider_metadata


class Leaky(SimpleResourcesServer):
    async def verify(self, body: BaseVerifyRequest) -> BaseVerifyResponse:
        config = self.server_client.global_config_dict
        provider = resolve_provider_config("sandbox", config)
        assert provider["opensandbox"]["connection"]["domain"].startswith("http://127.0.0.1:")
        spec = SandboxSpec(image="episode", ttl_s=18000, metadata=resolve_provider_metadata("sandbox", config))
        await AsyncSandbox(provider, spec).start()
        return BaseVerifyResponse(**dict(body), reward=zlib.crc32(body.response.output_text.encode()) % 1000 / 1000)


if __name__ == "__main__":
    Leaky.run_webserver()
