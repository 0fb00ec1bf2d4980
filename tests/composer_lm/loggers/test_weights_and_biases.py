"""W&B's real offline files, and a stand-in for the hosted service that serves the artifacts in them."""

import json
import pickle
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from composer_lm.checkpoints import artifacts
from composer_lm.checkpoints.locating import locate
from composer_lm.checkpoints.store import Checkpoint
from composer_lm.loggers import weights_and_biases
from composer_lm.loggers.backlog import Backlog
from composer_lm.loggers.weights_and_biases import WandB
from data_tools.common.errors import InputError
from tests import runs

RECIPE = {"run_name": "mine"}


def isolate(patch, home):
    wandb.teardown()
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        patch.setenv(name, str(home))
    patch.setenv("NETRC", str(home / "netrc"))
    patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("WANDB_API_KEY", "WANDB_PROJECT"):
        patch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    yield
    wandb.teardown()


def records(run_dir, kind):
    """A .wandb file is a LevelDB log after a header of 7 bytes."""
    found = []
    for file in sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        data, at, message = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            _, size, part = struct.unpack_from("<IHB", data, at)
            message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
            if part in (1, 4):
                found.append(Record.FromString(message))
                message = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_dir):
    return [values(row.item) for row in records(run_dir, "history")]


@pytest.fixture(scope="module")
def logged(shards, tmp_path_factory):
    """A run that was resumed at step 5."""
    run_dir = tmp_path_factory.mktemp("logged")
    options = "loggers.wandb={project: p, entity: e, group: g, job_type: j, tags: [t], log_artifacts: true}"
    frozen = "algorithms.embeddings_first.duration=7ba"  # so that the first checkpoint has shared files
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
        for duration in ("5ba", "10ba"):
            runs.train(shards, run_dir, options, frozen, f"max_duration={duration}", "save_num_checkpoints_to_keep=1")
        wandb.teardown()
    return run_dir


@pytest.fixture
def service(logged, monkeypatch):
    def version(number, record):
        files = {entry.path: entry.local_path for entry in record.manifest.contents}

        def get_entry(name):
            source = files[name]
            return SimpleNamespace(download=lambda root, skip_cache: shutil.copy(source, root))

        return SimpleNamespace(version=f"v{number}", get_entry=get_entry)

    versions = {
        f"{record.project}/{record.name}:{alias}": version(number, record)
        for number, record in enumerate(records(logged, "artifact"))
        for alias in (*record.aliases, f"v{number}")
    }

    def artifact(name):
        if name not in versions:
            raise wandb.errors.CommError(f"artifact membership '{name}' not found")
        return versions[name]

    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "Api", lambda timeout: SimpleNamespace(artifact=artifact))
    artifacts._version.cache_clear()
    return f"wandb:p/{runs.summary(logged)['wandb']['run_id']}"


def test_a_resumed_run_is_one_run_with_the_recipe_and_every_step(logged):
    opened = records(logged, "run")
    assert {run.run_id for run in opened} == {runs.summary(logged)["wandb"]["run_id"]}
    last = opened[-1]
    assert (last.project, last.entity, last.run_group, last.job_type, last.tags) == ("p", "e", "g", "j", ["t"])
    assert values(last.config.update)["model"]["d_model"] == 32
    losses = [(row["step"], row["train/loss"]) for row in history(logged) if "train/loss" in row]
    assert losses == list(enumerate(runs.series(logged, "train/loss"), 1))


def test_an_artifact_holds_its_checkpoint_and_can_be_fetched_on_another_node(logged, service, tmp_path):
    torch.testing.assert_close(runs.weights(service), runs.weights(logged), rtol=0, atol=0)
    elsewhere = pickle.loads(pickle.dumps(locate(f"{service}:5", None)))
    assert Checkpoint.fetch(elsewhere, tmp_path / "node").record.step == 5
    assert str(locate(service, None)) == str(locate(service, "best")) == f"{service}:v1"


def test_a_run_starts_from_an_artifact(service, shards, tmp_path):
    runs.train(shards, tmp_path / "run", f"load_path={service}:step-5", "max_duration=6ba")
    assert runs.summary(tmp_path / "run")["resumed_from"] == [5]


@pytest.mark.parametrize(
    ("suffix", "which", "message"),
    [(":7", None, "no artifact .*:step-7"), (":best", "last", "one checkpoint"), (":a:b", None, "names no W&B run")],
)
def test_a_wrong_name_is_refused(service, suffix, which, message):
    with pytest.raises(InputError, match=message):
        locate(service + suffix, which)


def test_an_artifact_needs_a_login():
    with pytest.raises(InputError, match="wandb login"):
        locate("wandb:abc", None)


def test_without_a_login_it_logs_offline_says_so_and_keeps_its_id_without_a_checkpoint(
    tmp_path, monkeypatch, warnings, capfd
):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(sys, "orig_argv", ["train", "variables.api_key=hunter2"])
    first = WandB(tmp_path, log_code=True)
    entry = first.begin(RECIPE, 0)["wandb"]
    first.log_table(["name", "edges", "counts"], [["w", [0.0, 1.0, 2.0], [3, 4]]], "histograms", 1)
    first.log_table(["prompt", "text"], [["a", "<b>"]], "samples", 1)
    first.log_metrics({"loss": 1.0}, 2)
    first.log_metrics({"loss": 2.0}, 1)
    first.end({"status": "failed"})
    (warning,) = warnings()
    assert "no login" in warning and "offline" in warning and entry["mode"] == "offline"
    assert capfd.readouterr() == ("", "")
    tables, *rows = history(tmp_path)
    assert (tables["histograms/w._type"], tables["histograms/w.values"]) == ("histogram", [3, 4])
    assert json.loads(next(tmp_path.glob("wandb/offline*/files/media/table/*")).read_text())["data"] == [["a", "<b>"]]
    assert rows[-1]["step"] == 1 and rows[-1]["loss"] == 2.0
    (code,) = (record for record in records(tmp_path, "artifact") if record.type == "code")
    assert "composer_lm/training/lifecycle.py" in {entry.path for entry in code.manifest.contents}
    assert records(tmp_path, "exit")[0].exit_code == 1
    assert not records(tmp_path, "environment") or not records(tmp_path, "environment")[0].args
    assert WandB(tmp_path).identity.settle(RECIPE) == entry["run_id"]
    assert WandB(tmp_path).identity.settle({"save_overwrite": True}) != entry["run_id"]


def test_a_server_that_never_answers_leaves_the_metrics_offline(tmp_path, monkeypatch, silent_server, warnings):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", silent_server)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setattr(weights_and_biases, "START_PATIENCE", 0.2)
    tracker = WandB(tmp_path, timeout=40)
    tracker.begin(RECIPE, 0)
    tracker.log_metrics({"loss": 1.0}, 1)
    tracker.end({"status": "finished"})
    (warning,) = warnings()
    assert "Logging offline" in warning
    assert [row["loss"] for row in history(tmp_path)] == [1.0]


@pytest.mark.parametrize("succeeds", [True, False])
def test_the_sync_at_the_end_is_checked(tmp_path, monkeypatch, warnings, succeeds):
    def sync(command, **_):
        assert command[2:4] == ["wandb", "sync"]
        for file in Path(command[4]).glob("*.wandb") if succeeds else ():
            Path(f"{file}.synced").touch()

    tracker = WandB(tmp_path, sync_at_end=True)
    tracker.begin(RECIPE, 0)
    monkeypatch.setattr(weights_and_biases.subprocess, "run", sync)
    tracker.end({"status": "finished"})
    assert ["To retry: wandb sync" in warning for warning in warnings()] == ([] if succeeds else [True])


@pytest.mark.parametrize(
    ("options", "message"), [({"project": "a/b"}, "refuses"), ({"init_kwargs": {"note": "a"}}, "'notes'")]
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        WandB(tmp_path, **options)


def attempt(folder, start, last, status, recipe=RECIPE):
    tracker = WandB(folder)
    tracker.begin(recipe, start)
    for step in range(start + 1, last + 1):
        tracker.log_metrics({"loss": float(step)}, step)
    tracker.end({"status": status})
    # Attempts within one second would share a folder.
    folder = Path(tracker.run.dir).parent
    folder.rename(folder.with_name(f"offline-run-{len(list(folder.parent.glob('offline-run-*')))}"))


def test_a_preempted_run_asks_to_be_requeued_and_a_superseded_one_is_left_open(tmp_path, warnings):
    attempt(tmp_path, 0, 1, "preempted")
    attempt(tmp_path, 1, 2, "superseded")
    assert len(records(tmp_path, "preempting")) == 1 and not warnings()
    assert [(end.exit_code, end.not_complete) for end in records(tmp_path, "exit")] == [(143, False), (0, True)]


def test_each_step_shows_once_unless_the_recipe_has_changed(tmp_path, warnings):
    attempt(tmp_path, 0, 400, "failed")  # several blocks of the file
    attempt(tmp_path, 200, 401, "failed")
    (tmp_path / "metrics.jsonl").write_text('{"step": 401, "loss": 401}\n{"step": 402, "loss": 402}\n')
    attempt(tmp_path, 402, 404, "failed")
    attempt(tmp_path, 402, 403, "finished", RECIPE | {"resume_from": "402"})
    assert [row["step"] for row in history(tmp_path)] == [*range(1, 405), 403] and not warnings()


def test_online_the_services_summary_says_what_it_has(tmp_path, monkeypatch):
    logged = []
    summary = {"step": 3, "recipe_hash": Backlog(tmp_path, RECIPE, 0).recipe}
    run = Mock(resumed=True, summary=summary, step=4, log=lambda row, step: logged.append((row["step"], step)))
    tracker = WandB(tmp_path, mode="online")
    monkeypatch.setattr(weights_and_biases, "is_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", lambda **_: run)
    tracker.begin(RECIPE, 1)
    for step in (2, 3, 4):
        tracker.log_metrics({"loss": 1.0}, step)
    tracker.end({"status": "finished"})
    assert logged == [(4, 4)]
