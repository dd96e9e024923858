"""The real MLflow library, on a database in a folder."""

import math
import os
import subprocess
import sys

import pytest

from tests.rig.runs import lines, record_run, validate_two_datasets

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = pytest.importorskip("mlflow")
        folder = tmp_path_factory.mktemp("mlflow")
        patch.chdir(folder)
        yield mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


@pytest.fixture
def settings(store, request):
    return {
        "logger.mlflow_enabled": True,
        "logger.mlflow.tracking_uri": store.tracking_uri,
        "logger.mlflow.experiment_name": request.node.name,
        "logger.mlflow.run_name": "first",
        "policy.generation.gateway.token": "hunter2-key",
    }


def runs_of(store, settings):
    return store.search_runs([store.get_experiment_by_name(settings["logger.mlflow.experiment_name"]).experiment_id])


def history(store, run, metric):
    return [(point.step, point.value) for point in store.get_metric_history(run.info.run_id, metric)]


async def test_a_resumed_run_goes_on_in_the_same_mlflow_run(tmp_path, store, settings, caplog):
    def extra(step):
        return {"train/rewards/<lambda>": step, "train/rewards/../x/": 1, "train/grad_norm": math.inf, "a": math.nan}

    await record_run(tmp_path, 2, settings, extra=extra, validate=validate_two_datasets)
    await record_run(tmp_path, 3, settings | {"grpo.max_num_steps": 7}, resumed=2, validate=validate_two_datasets)
    assert "MLflow did not" not in caplog.text
    [run] = runs_of(store, settings)
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    logged = [(line["step"], line["validation/sums/pass@2"]) for line in lines(tmp_path / "metrics.jsonl")]
    assert history(store, run, "validation/sums/pass_at_2") == logged and len(logged) == 3
    assert history(store, run, "train/rewards/_lambda_") == [(1, 1), (2, 2)]
    assert (run.data.params["grpo.seed"], run.data.params["policy.generation.gateway.token"]) == ("42", "***")
    assert set(run.data.tags) == {"mlflow.runName"}


async def test_a_new_run_and_one_whose_mlflow_run_is_gone_each_get_their_own(tmp_path, store, settings):
    await record_run(tmp_path, 1, settings)
    await record_run(tmp_path, 1, settings)
    store.delete_run((tmp_path / "mlflow_id").read_text())
    await record_run(tmp_path, 2, settings, resumed=1)
    (tmp_path / "mlflow_id").write_text("0" * 32)
    await record_run(tmp_path, 3, settings, resumed=2)
    histories = [history(store, run, "train/reward") for run in runs_of(store, settings)]
    assert sorted(histories) == [[(1, 0.5)], [(2, 0.5)], [(3, 0.5)]]


async def test_a_run_that_an_error_ends_is_marked_as_failed(tmp_path, store, settings):
    with pytest.raises(ZeroDivisionError):
        await record_run(tmp_path, 3, settings, extra=lambda step: {"train/loss": 1 / (2 - step)})
    [run] = runs_of(store, settings)
    assert (run.info.status, history(store, run, "train/loss")) == ("FAILED", [(1, 1)])


def test_the_sink_turns_telemetry_off_before_it_imports_the_library(tmp_path):
    """The library is a stand-in here, which says what the real one would have found on its import."""
    (tmp_path / "mlflow.py").write_text("import os; raise SystemExit(os.environ.get('MLFLOW_DISABLE_TELEMETRY'))")
    code = "from nemo_rl.tracking.mlflow_sink import MlflowSink; MlflowSink(None, None, None)"
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW")}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.stderr == "true\n"
