"""A run replaces and deletes only what it wrote, and shares its `save_folder` with no other run."""

import json
import shutil
from pathlib import Path

import pytest

from composer_lm.checkpoints.attempt import OWNER
from composer_lm.checkpoints.store import CheckpointStore
from composer_lm.workflows.fit import fit
from composer_lm.workflows.report import report
from data_tools.common import ownership
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests import runs
from tests.composer_lm.checkpoints.meddling import PLANS, RUN, contents, names

OVERWRITE = ["autoresume=false", "save_overwrite=true"]


def as_released(*folders):
    """The first release kept no owner and no list of files."""
    for folder in folders:
        for name in (OWNER, ownership.FILENAME):
            (Store(str(folder)) / name).remove()


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("spelling", ["./ck", "ck/", "{here}/ck", "link", "elsewhere/../ck"])
def test_another_spelling_of_a_runs_save_folder_is_refused(shards, tmp_path, spelling, is_released):
    runs.train(shards, "a", "save_folder=ck", "run_name=a", "max_duration=1ba")
    Path("link").symlink_to("ck")
    Path("elsewhere").mkdir()
    if is_released:
        as_released("ck")
    before = contents("ck")
    with pytest.raises(InputError, match="belongs to the run 'a'"):
        runs.train(shards, "b", f"save_folder={spelling.format(here=tmp_path)}", "run_name=b")
    assert contents("ck") == before


@pytest.mark.parametrize("is_released", [False, True])
def test_a_url_with_a_slash_more_is_the_same_save_folder(shards, s3, is_released):
    runs.train(shards, "a", f"save_folder={s3}", "run_name=a", "max_duration=1ba")
    if is_released:
        as_released(s3)
    before = contents(s3)
    with pytest.raises(InputError, match="belongs to the run 'a'"):
        runs.train(shards, "b", f"save_folder={s3}/", "run_name=b")
    assert contents(s3) == before
    assert runs.train(shards, "c", f"save_folder={s3}/", "run_name=a", "max_duration=2ba")["resumed_from"] == [1]


def test_a_run_that_has_not_saved_yet_owns_its_save_folder_too(shards):
    def start_another(state):
        with pytest.raises(InputError, match="belongs to the run 'a'"):
            runs.train(shards, "b", "save_folder=./ck", "run_name=b")

    PLANS["batch_end", 1] = start_another
    runs.train(shards, "a", *RUN, "save_folder=ck", "run_name=a", "max_duration=2ba")


def test_a_moved_run_may_take_a_new_name(shards, finished):
    shutil.copytree(finished, "moved")
    assert runs.train(shards, "moved", "run_name=moved", "max_duration=11ba")["resumed_from"] == [10]


@pytest.mark.parametrize(
    "name", ["recipe.yaml", "metrics.jsonl", "tables.jsonl", "summary.json", "report.html", ".lock"]
)
@pytest.mark.parametrize("flags", [[], OVERWRITE])
def test_a_users_file_in_the_run_folder_is_refused_before_any_work(shards, name, flags):
    Store(f"u/{name}").write(b'{"mine": 1}')
    with pytest.raises(InputError, match=f"u/{name} was not written by composer-lm"):
        runs.train(shards, "u", *flags)
    assert contents("u") == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("held_a_run", [False, True])
def test_the_input_recipe_is_not_replaced_even_if_it_is_a_copy_of_a_runs(finished, held_a_run):
    if held_a_run:
        Store(f"u/{ownership.FILENAME}").write((finished / ownership.FILENAME).read_bytes())
    Store("u/recipe.yaml").write((finished / "recipe.yaml").read_bytes())
    with pytest.raises(InputError, match="choose another run_dir"):
        fit("u/recipe.yaml", ["run_dir=u", "save_folder=u/checkpoints"])
    assert contents("u").keys() - {ownership.FILENAME} == {"recipe.yaml"}


def test_a_file_that_comes_after_the_run_has_begun_is_safe_too(shards, caplog):
    PLANS["batch_end", 1] = lambda state: Path("run/report.html").write_text("mine")
    runs.train(shards, "run", *RUN, "max_duration=2ba")
    assert "There is no report" in caplog.text
    with pytest.raises(InputError, match="was not written by composer-lm"):
        report(["run"])
    assert Path("run/report.html").read_text() == "mine"
    Path("run/report.html").rename("run/tables.jsonl")
    with pytest.raises(InputError, match=r"tables\.jsonl was not written"):
        runs.train(shards, "run", *RUN)


@pytest.mark.parametrize("name", ["summary.json", "recipe.yaml", "ba1/state.pt", "ba1/record.json", "ba9/tokenizer/a"])
@pytest.mark.parametrize("flags", [[], OVERWRITE])
def test_a_users_file_in_the_save_folder_is_refused_before_any_work(shards, s3, name, flags):
    (Store(s3) / name).write(b'{"mine": 1}')
    with pytest.raises(InputError, match=f"{name} was not written by composer-lm.*another save_folder"):
        runs.train(shards, "run", f"save_folder={s3}", *flags)
    assert contents(s3) == {name: b'{"mine": 1}'}


@pytest.mark.parametrize("is_remote", [False, True])
def test_unrelated_files_stay_through_retention_and_overwriting(shards, s3, is_remote):
    store = Store(s3 if is_remote else "ck")
    mine = {"job.log": b"1", "ba1/notes.txt": b"2", "ba5/scores.json": b"3", "shared/table.csv": b"4"}
    for name, content in mine.items():
        (store / name).write(content)
    Store("run/slurm.out").write(b"5")
    runs.train(shards, "run", f"save_folder={store}", "max_duration=15ba")
    assert names(store.url) == ["ba10", "ba15"]
    later = {"ba10/tokenizer/notes.txt": b"6", "ba10/tables.jsonl": b"7"}
    for name, content in later.items():
        (store / name).write(content)
    for steps in (16, 17):  # the first removes ba10, and the second finds what is left of it
        runs.train(shards, "run", f"save_folder={store}", f"max_duration={steps}ba")
    assert later.items() <= contents(store).items() and "ba10/state.pt" not in store.files()
    runs.train(shards, "run", f"save_folder={store}", "max_duration=1ba", *OVERWRITE)
    assert CheckpointStore(store).complete() == ["ba1"] and mine.items() <= contents(store).items()
    assert Path("run/slurm.out").read_bytes() == b"5"


def test_a_trial_does_not_remove_a_users_folder_of_its_name(shards):
    Store("run.fast_dev_run/notes.txt").write(b"mine")
    with pytest.raises(InputError, match="was not written by composer-lm"):
        runs.train(shards, "run", "fast_dev_run=true")
    assert contents("run.fast_dev_run") == {"notes.txt": b"mine"}


def test_a_run_without_a_list_of_its_files_resumes_and_gets_one(shards, s3):
    runs.train(shards, "run", f"save_folder={s3}", "max_duration=1ba")
    as_released("run", s3)
    assert runs.train(shards, "run", f"save_folder={s3}", "max_duration=2ba")["resumed_from"] == [1]
    for folder in ("run", s3):
        assert "summary.json" in json.loads((Store(folder) / ownership.FILENAME).read())["files"]


def test_code_is_kept_as_it_was_run_and_a_change_is_reported_once(shards, caplog):
    code, settings = Path("mine.py"), [*RUN, f"code_paths=[{Path('mine.py').absolute()}]"]
    code.write_text("A = 1\n")
    PLANS["batch_end", 1] = lambda state: code.write_text("A = 2\n")
    runs.train(shards, "run", *settings, "max_duration=2ba")
    assert Path("run/checkpoints/ba2/code_paths/mine.py").read_text() == "A = 1\n"
    for steps in (3, 4):
        runs.train(shards, "run", *settings, f"max_duration={steps}ba")
    assert caplog.text.count("The code in mine.py has changed") == 1
    assert contents("run/code_paths") == {"mine.py": b"A = 2\n", "mine.py.until-step-2": b"A = 1\n"}
