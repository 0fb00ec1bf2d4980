"""A real MLflow server on loopback."""

import io
import json
import sys
import threading

import mlflow
import pytest
import yaml
from mlflow import MlflowClient
from werkzeug.serving import make_server

from composer_lm.loggers import mlflow_run
from composer_lm.loggers.mlflow_run import MLflow
from tests import runs

RECIPE = {"run_name": "mine"}


def peek(environ):
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    environ["wsgi.input"] = io.BytesIO(body)
    return body


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from mlflow import server as mlflow_server

    def app(environ, respond):
        if served.is_down:
            respond("503 Service Unavailable", [])
            return [b""]
        if served.throttled and b'"metrics"' in peek(environ):
            served.throttled -= 1
            respond("429 Too Many Requests", [])
            return [b""]
        return mlflow_server.app(environ, respond)

    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(mlflow_server.BACKEND_STORE_URI_ENV_VAR, str(folder / "runs"))
        patch.setenv(mlflow_server.ARTIFACT_ROOT_ENV_VAR, "mlflow-artifacts:/")
        patch.setenv(mlflow_server.ARTIFACTS_DESTINATION_ENV_VAR, str(folder / "artifacts"))
        patch.setenv(mlflow_server.SERVE_ARTIFACTS_ENV_VAR, "true")
        served = make_server("127.0.0.1", 0, app, threaded=True)
        served.is_down, served.url, served.artifacts = False, f"http://127.0.0.1:{served.port}", folder / "artifacts"
        served.throttled = 0  # how many more uploads of metrics to refuse
        served.client = MlflowClient(served.url)
        threading.Thread(target=served.serve_forever, daemon=True).start()
        served.client.search_experiments()  # at its first request the server sets this process's tracking URI
        yield served
        mlflow.set_tracking_uri(None)
        served.shutdown()


def only_run(server, experiment):
    (run,) = server.client.search_runs([server.client.get_experiment_by_name(experiment).experiment_id])
    return run


def series(server, run, name):
    return sorted((point.step, point.value) for point in server.client.get_metric_history(run.info.run_id, name))


def artifact(server, run, name):
    return next(server.artifacts.glob(f"*/{run.info.run_id}/artifacts/{name}")).read_text()


def test_a_resumed_run_is_one_run_with_its_recipe_and_every_step(server, shards, tmp_path, capfd, warnings):
    (tmp_path / "job.sh").write_text("srun train")
    options = (
        f"{{tracking_uri: '{server.url}', experiment_name: a, run_name: b, tags: {{c: 1}}, launch_script: job.sh}}"
    )
    for duration in ("5ba", "10ba"):
        runs.train(shards, tmp_path / "run", f"loggers.mlflow={options}", f"max_duration={duration}")
    run = only_run(server, "a")
    assert (run.info.run_name, run.info.status, run.data.tags["c"]) == ("b", "FINISHED", "1")
    assert run.info.run_id == runs.summary(tmp_path / "run")["mlflow"]["run_id"]
    assert series(server, run, "train/loss") == list(enumerate(runs.series(tmp_path / "run", "train/loss"), 1))
    assert (run.data.params["max_duration"], run.data.tags["changed.max_duration"]) == ("5ba", "10ba")
    assert yaml.safe_load(artifact(server, run, "recipe.yaml"))["model"]["d_model"] == 32
    assert artifact(server, run, "job.sh") == "srun train"
    assert not capfd.readouterr().out and not warnings()


def test_a_crash_before_any_checkpoint_is_failed_and_its_run_goes_on(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["train", "a.api_key=hunter2", "b={password: hunter2}", "seed=1"])
    for status, expected in (("failed", "FAILED"), ("preempted", "KILLED")):
        tracker = MLflow(tmp_path, "crash", tracking_uri=server.url)
        tracker.begin(RECIPE, 0)
        assert only_run(server, "crash").info.status == "RUNNING"
        tracker.log_table(["prompt", "text"], [["a", "b"]], "samples", 1)
        tracker.end({"status": status})
        run = only_run(server, "crash")
        assert run.info.status == expected
    assert json.loads(artifact(server, run, "samples/step-1.json"))["data"] == [["a", "b"]]
    command = artifact(server, run, "command-from-step-0.sh")
    assert "seed=1" in command and "hunter2" not in command


def test_an_outage_is_told_once_and_loses_nothing(server, tmp_path, warnings):
    tracker = MLflow(tmp_path, "outage", tracking_uri=server.url, flush_interval=0, ignore_metrics=["lr*"])
    server.is_down = True
    entry = tracker.begin(RECIPE, 0)["mlflow"]
    for step, server.is_down in enumerate((True, False, True, False)):
        tracker.log_metrics({"top@1": step / 2, "lr": 1}, step)
        tracker.worker.wait(30)
    tracker.end({"status": "finished"})
    run = only_run(server, "outage")
    assert series(server, run, "top_1") == [(step, step / 2) for step in range(4)]
    assert (entry["run_id"], list(run.data.metrics), len(warnings())) == (run.info.run_id, ["top_1"], 1)


def attempt(server, folder, experiment, start, last, status, recipe=RECIPE):
    tracker = MLflow(folder, experiment, tracking_uri=server.url)
    tracker.begin(recipe, start)
    for step in range(start + 1, last + 1):
        tracker.log_metrics({"loss": float(step), "lr": 1.0}, step)
    tracker.end({"status": status})


def steps(server, experiment):
    return [step for step, _ in series(server, only_run(server, experiment), "loss")]


def test_throttled_metrics_are_sent_again_even_at_the_end(server, tmp_path):
    server.throttled = 3
    attempt(server, tmp_path, "throttled", 0, 3, "finished")
    assert not server.throttled and steps(server, "throttled") == [1, 2, 3]
    assert only_run(server, "throttled").info.status == "FINISHED"


def test_each_step_shows_once_unless_the_recipe_has_changed(server, tmp_path, monkeypatch):
    monkeypatch.setattr(mlflow_run, "_BATCH", 3)
    attempt(server, tmp_path, "once", 0, 4, "failed")
    attempt(server, tmp_path, "once", 2, 3, "failed")
    attempt(server, tmp_path, "once", 2, 5, "failed", RECIPE | {"max_wall_time": "1h"})
    assert steps(server, "once") == [1, 2, 3, 4, 5]
    attempt(server, tmp_path, "once", 2, 3, "failed", RECIPE | {"resume_from": "2"})
    attempt(server, tmp_path, "once", 2, 4, "failed", RECIPE | {"resume_from": "2"})
    assert steps(server, "once") == [1, 2, 3, 3, 4, 4, 5]


def test_steps_that_a_kill_kept_from_the_server_are_sent_from_the_checkpoints_history(server, tmp_path):
    attempt(server, tmp_path, "gap", 0, 1, "failed")
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": {n}}}\n' for n in (1, 2, 3)))
    attempt(server, tmp_path, "gap", 3, 4, "finished")
    assert steps(server, "gap") == [1, 2, 3, 4]


def test_a_superseded_attempt_leaves_the_run_to_the_newer_one(server, tmp_path, warnings):
    attempt(server, tmp_path, "superseded", 0, 2, "superseded")
    assert only_run(server, "superseded").info.status == "RUNNING" and not warnings()


def test_a_server_that_never_answers_is_given_up(silent_server, tmp_path, monkeypatch, warnings):
    monkeypatch.setattr(mlflow_run, "START_PATIENCE", 0.1)
    tracker = MLflow(tmp_path, tracking_uri=silent_server, timeout=0.1)
    assert tracker.begin(RECIPE, 0)["mlflow"]["run_id"] is None
    tracker.log_metrics({"loss": 1.0}, 1)
    tracker.end({"status": "finished"})
    (warning,) = warnings()
    assert "does not answer" in warning


def test_a_host_without_a_scheme_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no scheme"):
        MLflow(tmp_path, tracking_uri="127.0.0.1:9")
