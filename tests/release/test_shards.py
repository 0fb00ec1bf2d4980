"""Shards and conversions that the release stored. make_fixtures.py made them."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.release.expected import RELEASED, assert_as_released
from tests.release.make_fixtures import CONVERSIONS, HERE, LARGE_CONVERSION, command, read_documents, read_shards


def identities(folder, pattern):
    """These change when a file is written again, even with the same bytes."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in Path(folder).rglob(pattern)}


def assert_same_shards(folder, released):
    """The shards and their indexes have the same bytes. The manifest may have gained keys, and a version."""
    today = read_shards(folder)
    assert today["hashes"] == released["hashes"]
    assert_as_released(today["manifest"] | {"format_version": 1}, released["manifest"])


@pytest.mark.parametrize("name", CONVERSIONS)
def test_released_shards_verify_and_give_their_documents(project, name):
    released = RELEASED[f"shards/{name}"]
    assert f"{released['manifest']['splits']['train']['tokens']:,}" in command(f"inspect shards/{name} --verify")
    assert read_documents(f"shards/{name}") == released["documents"]


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_released_conversion_is_up_to_date(project, name):
    before = identities(f"shards/{name}", "*.*")
    command(f"convert {CONVERSIONS[name]} --out shards/{name}")
    assert identities(f"shards/{name}", "*.*") == before


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_released_command_writes_the_same_shards(project, name):
    command(f"convert {CONVERSIONS[name]} --out again")
    assert_same_shards("again", RELEASED[f"shards/{name}"])


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_released_conversion_can_be_overwritten(project, is_finished):
    name, folder = next(iter(CONVERSIONS)), "unfinished/shards"
    if is_finished:
        folder = f"shards/{list(CONVERSIONS)[-1]}"
    else:
        with tarfile.open(HERE / "conversion.tar.xz") as archive:
            archive.extractall("unfinished", filter="data")
    command(f"convert {CONVERSIONS[name]} --out {folder} --overwrite")
    assert_same_shards(folder, RELEASED[f"shards/{name}"])


def test_a_killed_conversion_keeps_its_shard_and_ends_with_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(HERE / "conversion.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = identities("shards", "*.mds")
    assert stored and not Path("shards/manifest.json").exists()

    command(LARGE_CONVERSION)

    assert stored.items() < identities("shards", "*.mds").items()
    assert not Path("shards/unfinished.json").exists()
    assert_same_shards("shards", RELEASED["conversion"])
    tokens = RELEASED["conversion"]["manifest"]["splits"]["train"]["tokens"]
    assert f"{tokens:,}" in command("inspect shards --verify")


def test_a_released_conversion_still_passes_over_the_formats_that_it_did_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.txt").write_text("Some text")
    command(line := "convert in --out shards --tokenizer bytes --seq-len 8")
    manifest = json.loads(Path("shards/manifest.json").read_text())
    del manifest["settings"]["filter"]
    Path("shards/manifest.json").write_text(json.dumps(manifest))
    Path("in/b.html").write_text("<p>A page</p>")
    assert command(line) != command(f"{line} --overwrite")
