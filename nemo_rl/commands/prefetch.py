"""`nemo-rl prefetch`: fetches and builds all that a run would need the network for."""

import asyncio
import logging
import tempfile
from dataclasses import replace

from nemo_rl.concurrency import in_thread, together
from nemo_rl.config.schema import Config, EnvConfig, PolicyConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.data.hub import HubFiles, hub_model, hub_tokenizer
from nemo_rl.data.sources import find_files, hub_dataset
from nemo_rl.environments.gym.data import locate_data
from nemo_rl.environments.gym.installation import GymInstallation
from nemo_rl.environments.gym.served_model import NO_MODEL
from nemo_rl.job import Job
from nemo_rl.judge.messages import in_judge_keys
from nemo_rl.judge.model import load_judge_info
from nemo_rl.processes.children import Children
from nemo_rl.startup import load_model_info

log = logging.getLogger(__name__)


def prefetch(config: Config, redact: Redactor) -> int:
    """Download the model and the data, build Gym's venvs, and return the exit code."""
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_Prefetch(config.changed({"logger.log_dir": folder}), redact).execute())


async def missing_offline(config: Config, children: Children) -> list[str]:
    """Names what a run would have to fetch or build, without doing either."""
    missing = [files.label for files in _on_the_hub(config) if not files.cached()]
    if any(_starts_own_gym(env) for env in config.environments):
        model = replace(NO_MODEL, has_judge=bool(config.judge.model_name))
        missing += await GymInstallation(config.env.nemo_gym, model, children).missing()
    return list(dict.fromkeys(missing))


async def build_venvs(env: EnvConfig, children: Children, has_judge: bool) -> None:
    """Builds the venvs of Gym and its servers, if they run on this machine."""
    if _starts_own_gym(env):
        await GymInstallation(env.nemo_gym, replace(NO_MODEL, has_judge=has_judge), children).build()


class _Prefetch(Job):
    async def work(self) -> None:
        has_judge = bool(self.config.judge.model_name)
        building = [build_venvs(env, self.children, has_judge) for env in self.config.environments]
        await together(in_thread(self._download), *building)
        log.info("All is here: this recipe now runs without a network.")

    def _download(self) -> None:
        for files in _on_the_hub(self.config):
            log.info("%s is in %s.", files.label, files.download())
            if files.kind == "dataset":
                find_files(files.key, files.label)
        locate_data(self.config, self.redact)  # Rows that come with Gym need it here, even if it runs elsewhere.
        load_model_info(self.config.policy)  # Whatever else loading it takes is fetched, or fails, now.
        load_judge_info(self.config)


def _on_the_hub(config: Config) -> list[HubFiles]:
    """Returns those of the models, the tokenizers and the datasets that are not local files."""
    data = config.data
    found = _files_of(config.policy)
    if config.judge.is_served:
        found += [replace(each, key=in_judge_keys(each.key)) for each in _files_of(config.for_judge().policy) if each]
    for key, section in (("data.train.data_path", data.train), ("data.validation.data_path", data.validation)):
        for dataset in section.datasets(data.default):
            sources = [dataset.data_path] if isinstance(dataset.data_path, str) else dataset.data_path or []
            found += [hub_dataset(key, source) for source in sources]
    return [files for files in found if files]


def _files_of(model: PolicyConfig) -> list[HubFiles | None]:
    return [hub_model(model.model_name), hub_tokenizer(model.tokenizer.name) if model.tokenizer.name else None]


def _starts_own_gym(env: EnvConfig) -> bool:
    return env.name == "nemo_gym" and not (env.nemo_gym.url or env.nemo_gym.sandbox.url)
