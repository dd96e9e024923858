"""`nemo-rl prefetch`: fetches and builds all that a run would need the network for."""

from nemo_rl.config.schema import Config
from nemo_rl.runtime.children import Children


async def missing_offline(config: Config, children: Children) -> list[str]:
    raise NotImplementedError
