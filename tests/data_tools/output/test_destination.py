"""The converter replaces and deletes only its own files."""

import json
import shutil

import pytest

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.destination import Destination
from data_tools.output.inventory import TOKENIZER_LIST
from data_tools.output.journal import Journal
from tests.data_tools.converting import DOCUMENTS, contents, run, write_jsonl

ENTRY = {"column_names": ["tokens"], "size_limit": 2**26, "samples": 1, "raw_data": {"basename": "shard.00000.mds"}}
INDEX = json.dumps({"version": 2, "shards": [ENTRY]}).encode()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    run(write_jsonl(folder / "corpus.jsonl", DOCUMENTS), folder / "out", val_fraction=0)
    return folder / "out"


def place(out, files):
    for name, data in files.items():
        (Store(str(out)) / name).write(data)


def assert_refused(out, **options):
    """Before the input is looked at, with nothing changed, and without advice that would not work."""
    before = contents(out)
    with pytest.raises(InputError, match="not written by composer-lm") as refusal:
        run("absent.jsonl", out, **options)
    assert "--overwrite" not in str(refusal.value) and contents(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"manifest.json": b'{"name": "my app"}'},
        {"manifest.json": b"name: my app"},
        {"manifest.json": b'{"format_version": 1}'},
        {"manifest.json": b'{"format_version": 3, "tokenizer": "mine", "splits": []}'},
        {"unfinished.json": b"[]"},
        {"tokenizer/tokenizer.json": b"{}"},
        {"train/index.json": b"mine"},
        {"train/index.json": INDEX, "train/shard.00000.mds": b"mine"},
        {"test/shard.00000.mds": b"mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_another_programs_files_are_refused(out, files, overwrite):
    place(out, files)
    assert_refused(out, overwrite=overwrite)


def test_also_in_a_bucket_and_behind_a_link(s3, out, tmp_path):
    place(s3, {"tokenizer/tokenizer.json": b"{}"})
    assert_refused(s3, overwrite=True)
    place(tmp_path / "mine", {"tokenizer.json": b"{}"})
    out.mkdir()
    (out / "tokenizer").symlink_to(tmp_path / "mine")
    assert_refused(out, overwrite=True)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer/chat_template.jinja": b"mine"},
        {"val/index.json": INDEX, "val/shard.00000.mds": b"mine"},
        {"train/shard.00077.mds": b"mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_files_that_were_added_to_a_conversion_are_not_ours(converted, corpus, out, files):
    place(shutil.copytree(converted, out), files)
    assert_refused(out, overwrite=True)
    with pytest.raises(InputError, match="not written by composer-lm"):
        run(corpus, out, seq_len=64)
    run(corpus, out, val_fraction=0)  # it is up to date, so nothing is at risk


@pytest.mark.parametrize("has_list", [True, False])
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("manifest.json", b'{"seq_len": 3'),
        ("manifest.json", None),
        ("train/index.json", b""),
        ("train/index.json", None),
        ("train/shard.00000.mds", b"cut"),
        ("tokenizer/tokenizer.json", None),
    ],
)
def test_a_damaged_conversion_can_be_overwritten(converted, corpus, out, name, harm, has_list):
    shutil.copytree(converted, out)
    (out / name).unlink() if harm is None else (out / name).write_bytes(harm)
    if not has_list:
        (out / TOKENIZER_LIST).unlink()
    with pytest.raises(InputError, match="--overwrite"):
        run(corpus, out, val_fraction=0)
    run(corpus, out, val_fraction=0, overwrite=True)
    assert contents(out) == contents(converted)


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer/unusual.model"])
def test_a_file_that_could_not_be_checked_at_the_start_is_checked_before_writing(out, tmp_path, name):
    place(tmp_path / "saved", {"unusual.model": b"ours"})
    destination = Destination(str(out))
    place(out, {name: b"mine"})
    with pytest.raises(InputError, match="not written by composer-lm"):
        destination.begin(Journal({}, "", ""), tmp_path / "saved")
    assert contents(out) == {name: b"mine"}
