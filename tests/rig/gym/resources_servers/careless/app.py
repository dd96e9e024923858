"""A verifier whose reward is the length of a judge's verdict, and 0 if anything goes wrong. A row says what to ask."""

from fastapi import Request
from nemo_gym.base_resources_server import BaseResourcesServerConfig, BaseVerifyResponse, SimpleResourcesServer
from nemo_gym.config_types import ModelServerRef


class Config(BaseResourcesServerConfig):
    judge_model_server: ModelServerRef


class Careless(SimpleResourcesServer):
    config: Config

    async def verify(self, request: Request) -> BaseVerifyResponse:
        row = await request.json()
        try:
            answer = await self.server_client.post(
                self.config.judge_model_server.name, "/v1/responses", json=row["ask"]
            )
            reward = len((await answer.json())["output"][-1]["content"][0]["text"])
        except Exception:
            reward = 0
        params = row["responses_create_params"]
        return BaseVerifyResponse(responses_create_params=params, response=row["response"], reward=reward)


if __name__ == "__main__":
    Careless.run_webserver()
