"""`nemo-rl prefetch`: fetches and builds all that a run would need the network for."""

import asyncio
import logging
import tempfile

from nemo_rl.concurrency import in_thread, together
from nemo_rl.config.schema import Config, DataConfig, EnvConfig, PolicyConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.hub import HubFiles, hub_model, hub_tokenizer
from nemo_rl.data.sources import find_files, hub_dataset
from nemo_rl.environments.gym.data import locate_data
from nemo_rl.environments.gym.installation import GymInstallation
from nemo_rl.environments.gym.served_model import NO_MODEL
from nemo_rl.job import Job
from nemo_rl.processes.children import Children
from nemo_rl.run import load_model_info

log = logging.getLogger(__name__)


def prefetch(config: Config, redact: Redactor) -> int:
    """Download the model and the data, build Gym's venvs, and return the exit code."""
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_Prefetch(config.changed({"logger.log_dir": folder}), redact).execute())


async def missing_offline(config: Config, children: Children) -> list[str]:
    """Names what a run would have to fetch or build, without doing either."""
    missing = [files.label for files in _on_the_hub(config.policy, config.data) if not files.cached()]
    if any(_starts_own_gym(env) for env in config.environments):
        missing += await GymInstallation(config.env.nemo_gym, NO_MODEL, children).missing()
    return list(dict.fromkeys(missing))


async def build_venvs(env: EnvConfig, children: Children) -> None:
    """Builds the venvs of Gym and its servers, if they run on this machine."""
    if _starts_own_gym(env):
        await GymInstallation(env.nemo_gym, NO_MODEL, children).build()


class _Prefetch(Job):
    async def work(self) -> None:
        building = [build_venvs(env, self.children) for env in self.config.environments]
        await together(in_thread(self._download), *building)
        log.info("All is here: this recipe now runs without a network.")

    def _download(self) -> None:
        for files in _on_the_hub(self.config.policy, self.config.data):
            log.info("%s is in %s.", files.label, files.download())
            if files.kind == "dataset":
                find_files(files.key, files.label)
        locate_data(self.config, self.redact)  # Rows that come with Gym need it here, even if it runs elsewhere.
        load_model_info(self.config.policy)  # Whatever else loading it takes is fetched, or fails, now.


def _on_the_hub(policy: PolicyConfig, data: DataConfig) -> list[HubFiles]:
    """Returns those of the model, the tokenizer and the datasets that are not local files."""
    found = [hub_model(policy.model_name)]
    if policy.tokenizer.name:
        found.append(hub_tokenizer(policy.tokenizer.name))
    for key, section in (("data.train.data_path", data.train), ("data.validation.data_path", data.validation)):
        for dataset in section.datasets(data.default):
            sources = [dataset.data_path] if isinstance(dataset.data_path, str) else dataset.data_path or []
            found += [hub_dataset(key, source) for source in sources]
    return [files for files in found if files]


def _starts_own_gym(env: EnvConfig) -> bool:
    return env.name == "nemo_gym" and not (env.nemo_gym.url or env.nemo_gym.sandbox.url)
