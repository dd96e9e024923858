"""MLflow: metrics and the masked config, and nothing else about the process."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.config.schema.run import MlflowConfig
from nemo_rl.config.secrets import Redactor
from nemo_rl.tracking.files import MLFLOW_ID
from nemo_rl.types import Group

_LONGEST_NAME = 250
_LONGEST_PARAMETER = 6000


class MlflowSink:
    """Uses a client of its own, so that a notebook's active run and tracking URI stay as they are."""

    def __init__(self, config: MlflowConfig, redact: Redactor, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read on import
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient(config.tracking_uri)
        self._run_id = self._resumed_run(folder / MLFLOW_ID) or self._new_run(config, folder / MLFLOW_ID)
        known = self._client.get_run(self._run_id).data.params  # MLflow refuses to change one.
        settings = {_name(key): str(value)[:_LONGEST_PARAMETER] for key, value in _by_dotted_key(redact.config())}
        self._client.log_batch(self._run_id, params=[Param(*each) for each in settings.items() if each[0] not in known])

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Group]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        self._client.log_batch(self._run_id, [Metric(_name(key), each, now_ms, step) for key, each in metrics.items()])

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._run_id, "FAILED" if has_failed else "FINISHED")

    def _resumed_run(self, id_file: Path) -> str | None:
        """Reopens the run that the run folder names, unless this store lacks it or it has been deleted."""
        from mlflow.exceptions import MlflowException

        run_id = id_file.read_text().strip() if id_file.exists() else None
        if not run_id:
            return None
        try:
            if self._client.get_run(run_id).info.lifecycle_stage != "active":
                return None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        self._client.update_run(run_id, status="RUNNING")
        return run_id

    def _new_run(self, config: MlflowConfig, id_file: Path) -> str:
        run_id: str = self._client.create_run(self._experiment_id(config), run_name=config.run_name).info.run_id
        id_file.write_text(run_id)
        return run_id

    def _experiment_id(self, config: MlflowConfig) -> str:
        from mlflow.exceptions import MlflowException

        if not self._client.get_experiment_by_name(config.experiment_name):
            try:
                self._client.create_experiment(config.experiment_name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run of a sweep may have been quicker.
                    raise
        return self._client.get_experiment_by_name(config.experiment_name).experiment_id


def _name(name: str) -> str:
    """Spells a name as MLflow allows: a plain relative path. One bad name would cost the whole step."""
    allowed = re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_"))[:_LONGEST_NAME]
    return "/".join(part if part.strip(". ") else "_" for part in allowed.split("/"))


def _by_dotted_key(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _by_dotted_key(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
