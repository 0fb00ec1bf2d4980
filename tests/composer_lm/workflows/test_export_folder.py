"""An export replaces only what it wrote, and can be killed at any moment."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from composer_lm.workflows.augment import augment
from composer_lm.workflows.export import export
from composer_lm.workflows.export_folder import MANIFEST, ExportFolder
from composer_lm.workflows.predict import predict
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests import runs

SHORT = ("max_duration=1ba", "eval_loader=null", "export_folder=model")
AGAIN = ("autoresume=false", "save_overwrite=true")


def contents(folder):
    return {name: (Store(folder) / name).read() for name in Store(folder).files()}


@pytest.mark.parametrize("name", ["README.md", "config.json", "adapter_config.json", "chat_template.jinja"])
def test_a_foreign_file_is_refused_before_any_work_whatever_the_flag(shards, name):
    Store(f"model/{name}").write(b"mine")
    with pytest.raises(InputError, match=f"export_folder.*{name}.*did not export"):
        runs.train(shards, "run", *SHORT, *AGAIN)
    with pytest.raises(InputError, match="did not export"):
        export("no/such/run", "model", overwrite=True)
    assert contents("model") == {name: b"mine"} and not Path("run/metrics.jsonl").exists()


def test_a_log_and_an_edited_card_stay_and_another_run_needs_the_flag(shards, caplog):
    Store("model/job.log").write(b"mine")
    runs.train(shards, "run", *SHORT)
    with Path("model/README.md").open("a") as card:
        card.write("It writes sonnets.")
    before = contents("model")
    runs.train(shards, "run", *SHORT)
    assert "edited, so it is kept" in caplog.text

    runs.train(shards, "other", *SHORT, "seed=1", "export_folder=null")
    with pytest.raises(InputError, match="this run did not export"):
        runs.train(shards, "other", *SHORT, "seed=1")
    runs.train(shards, "other", *SHORT, "seed=1", *AGAIN)
    changed = {name for name, data in contents("model").items() if data != before[name]}
    assert changed == {"model.safetensors", MANIFEST}

    Path("model/config.json").write_text("{}")
    with pytest.raises(InputError, match="edited since"):
        export("run", "model", overwrite=True)


def test_an_export_of_the_first_release_is_replaced_but_not_an_adapter_beside_it(shards):
    runs.train(shards, "run", *SHORT)
    Path("model", MANIFEST).unlink()
    assert ExportFolder(Store("model")).ours == contents("model").keys()
    with pytest.raises(InputError, match="--overwrite"):
        export("run", "model")
    Path("model/adapter_config.json").touch()
    with pytest.raises(InputError, match="adapter_config"):
        export("run", "model", overwrite=True)
    Path("model/adapter_config.json").unlink()
    runs.train(shards, "run", *SHORT, "max_duration=2ba")
    assert "2 steps" in Path("model/README.md").read_text()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.faults)])
def test_after_a_kill_at_any_write_the_folder_is_no_mix_and_the_next_export_completes(request, monkeypatch, is_remote):
    url = request.getfixturevalue("s3") if is_remote else "model"
    old = dict.fromkeys(["adapter_config.json", "tokenizer.json"], b"old")
    new = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], b"new")

    def write(files):
        folder = ExportFolder(Store(url))
        folder.check()
        with folder.staging(Path("scratch")) as staged:
            for name, data in files.items():
                (staged / name).write_bytes(data)
            folder.replace_with(staged, Store("run"))

    def dying(action, writes):
        def act(*arguments, **options):
            if next(writes) <= 0:  # the clean-up too, as after a real kill
                raise Killed
            return action(*arguments, **options)

        return act

    actions = (
        [(Store, name) for name in ("write", "upload", "remove")] if is_remote else [(os, "replace"), (Path, "unlink")]
    )
    for survived in itertools.count():
        write(old)
        with monkeypatch.context() as patch:
            writes = itertools.count(survived, -1)
            for owner, name in [*actions, (shutil, "rmtree")]:
                patch.setattr(owner, name, dying(getattr(owner, name), writes))
            try:
                write(new)
                break
            except Killed:
                pass
        left = {name: data for name, data in contents(url).items() if not name.startswith(".")}
        assert left in (old, new) or not any("config" in name for name in left)
        write(new)
        assert contents(url).keys() == {*new, MANIFEST} and not Path("scratch").exists()
    assert survived > 7


def test_an_output_that_is_an_input_is_refused():
    Store("rows/a.jsonl").write(b'{"text": "a"}\n')
    with pytest.raises(InputError, match="is the input"):
        predict("run", "rows", "./rows/a.jsonl")
    with pytest.raises(InputError, match="history of the run"):
        augment("run", "rows/a.jsonl", 1, "run/metrics.jsonl", {})
    with pytest.raises(InputError, match="made from"):
        export("model", "./model/", overwrite=True)


def test_the_text_log_leaves_a_foreign_file_alone(shards):
    Store("run/gpt.txt").write(b"mine")
    with pytest.raises(InputError, match="would be lost"):
        runs.train(shards, "run", "loggers.file.filename='{run_name}.txt'")
    assert Path("run/gpt.txt").read_text() == "mine"
