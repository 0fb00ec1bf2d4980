"""The stages together: their reports, the rejects, and what workers and interruptions must not change."""

import gzip
import os
import pickle
import signal
import subprocess
import sys
from collections import Counter
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import psutil
import pytest
import xxhash

from data_tools.common.errors import Failure, InputError
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER, Work
from data_tools.inputs import plain_text
from data_tools.output.inspection import describe
from data_tools.output.journal import Journal
from data_tools.output.manifest import Manifest
from tests.data_tools.converting import contents, documents_in, prose, read_jsonl, run, write_jsonl, write_pairs

pytestmark = pytest.mark.usefixtures("small_shards_and_batches")

GOOD = [prose(seed) for seed in range(30)]
COUNTING = """
import os, signal

def keep(text):
    with open("calls", "a") as calls:
        calls.write(f"{text[:40]!r}\\n")
    if text == os.environ.get("FATAL"):
        os.kill(os.getppid() if os.environ.get("OF_PARENT") else os.getpid(), signal.SIGKILL)
    return True
"""
SMALL_PARTS = (
    "import sys; from data_tools import convert; from data_tools.inputs import parts; parts.PART_BYTES = 1000, 1000"
)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calls():
    return Counter(Path("calls").read_text().splitlines())


def test_each_stage_reports_what_it_dropped_and_the_rejects_have_their_place(out):
    Path("own.py").write_text("def keep(text):\n    return 'spam' not in text")
    Path("test.txt").write_text(GOOD[2].splitlines()[1])
    texts = [
        GOOD[0],
        "",
        "Too short.",
        f"Menu\n{GOOD[1]}",
        GOOD[2],
        GOOD[1],
        GOOD[0] + " It ends.",
        f"{GOOD[3]} A spam.",
    ]
    Path("a.jsonl").write_text("\n\n" + write_jsonl(Path("a.jsonl"), texts).read_text() + "{broken\n")
    flags = {"dedup": True, "near_dedup": True, "decontaminate": ["test.txt"], "skip_bad": True, "val_fraction": 0}
    manifest = run("a.jsonl", out, filter=["gopher", "c4", "own.py"], rejects="rejects.jsonl", **flags)

    assert documents_in(out, "train") == GOOD[:2]
    reasons = [
        "empty",
        "gopher: min_words",
        "decontaminate: test.txt",
        "duplicate",
        "near-duplicate",
        "own.py: refused",
    ]
    assert read_jsonl("rejects.jsonl") == [
        {"text": texts[line - 3], "reason": reason, "file": "a.jsonl", "line": line}
        for line, reason in zip([4, 5, 7, 8, 9, 10], reasons, strict=True)
    ]
    stages = [(stage.name, stage.documents, stage.lost, stage.edited) for stage in manifest.stages]
    assert stages == [
        ("gopher", 7, 1, 0),
        ("c4", 6, 0, 1),
        ("own.py", 6, 1, 0),
        ("decontaminate", 5, 1, 0),
        ("dedup", 4, 1, 0),
        ("near-dedup", 3, 1, 0),
    ]
    assert Manifest.read(Store(str(out))) == manifest
    assert "gopher dropped 1 of 7 (min_words 1)" in describe(str(out), manifest)


@pytest.mark.parametrize(
    ("flags", "lines"), [({"split_on": "blank-lines"}, [3, 7]), ({"separator": "\\n\\n\\n"}, [1, 7])]
)
def test_a_reject_from_a_text_file_has_the_line_on_which_it_begins(out, flags, lines):
    Path("a.txt").write_text(f"\n\none\ntwo\n\n\nthree\n\n\n{GOOD[0]}")
    run("a.txt", out, min_length=20, rejects="rejects.jsonl", val_fraction=0, **flags)
    assert [row["line"] for row in read_jsonl("rejects.jsonl")] == lines


def test_rejects_never_replace_another_file_and_are_never_read_as_input(out):
    Path("in").mkdir()
    write_jsonl(Path("in/a.jsonl"), [*GOOD, "x"])
    Path("mine.jsonl").write_text('{"reason":"refund","text":"a"}')
    refused = {"mine.jsonl": "something else", "r.csv": ".jsonl", "in": "folder", "out/manifest.json": "part of --out"}
    for name, message in refused.items():
        with pytest.raises(InputError, match=message):
            run("in", out, rejects=name)
    first = run("in", out, min_length=2, rejects="in/rejects.jsonl")
    assert run("in", out, min_length=2, rejects="in/rejects.jsonl") == first
    with pytest.raises(InputError, match="an input too"):
        run("in/rejects.jsonl", "other", rejects="./in/rejects.jsonl")
    assert len(read_jsonl("in/rejects.jsonl")) == 1


def test_a_filter_that_removes_most_warns_and_one_that_removes_all_says_why(out, notes):
    german = ["Der Hund und die Katze gehen heute heim " * 10] * 2
    run(write_jsonl(Path("a.jsonl"), [GOOD[0], *german]), out, filter=["gopher"])
    assert "gopher has removed most" in notes.text and "English" in notes.text
    with pytest.raises(InputError, match=r"gopher dropped 2 of 2 \(min_stop_words 2\)"):
        run(write_jsonl(Path("a.jsonl"), german), "other", filter=["gopher"])
    assert not Path("other").exists()


def test_a_users_filter_may_change_a_text_but_not_a_dialogue(out):
    Path("own.py").write_text("def mask(text):\n    return text.replace('Bob', 'X')")
    run(write_jsonl(Path("a.jsonl"), ["Bob is here", "Al"]), out, filter=["own.py:mask"], val_fraction=0)
    assert documents_in(out, "train") == ["X is here", "Al"]
    with pytest.raises(InputError, match="for plain documents"):
        run(write_pairs(Path("b.jsonl"), [("Bob?", " Yes")]), "other", filter=["own.py:mask"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "def keep(text):\n    return 1 / (text != {text!r})",
            r"a.jsonl, line 21: The filter own.py, line 2, .*ZeroDiv",
        ),
        ("def keep(text):\n    return False, 'why'", "returned a tuple"),
        ("import sys\ndef keep(text):\n    sys.exit(0)", "SystemExit"),
        ("def is_good(text): pass", "own.py:is_good"),
        ("def keep(", "SyntaxError"),
    ],
)
def test_a_broken_filter_is_named_with_its_line_and_its_document(out, code, message):
    Path("own.py").write_text(code.format(text=GOOD[20]))
    with pytest.raises(InputError, match=message):
        run(write_jsonl(Path("a.jsonl"), GOOD), out, filter=["own.py"])


def test_a_corpus_that_is_one_long_document_is_refused(out, monkeypatch):
    monkeypatch.setattr(plain_text, "LONG_TEXT", 100)
    Path("a.txt").write_text(GOOD[0])
    with pytest.raises(InputError, match=r"a.txt, line 1.*--split-on"):
        run("a.txt", out, near_dedup=True)


def test_other_curation_is_another_conversion(out):
    source = write_jsonl(Path("a.jsonl"), GOOD)
    manifest = run(source, out, filter=["gopher"])
    (Store(str(out)) / WORK_FOLDER / "of-a-killed-run").write(b"")
    assert run(source, out, filter=["gopher:min_words=50"]) == manifest
    assert not (out / WORK_FOLDER).exists()
    with pytest.raises(InputError, match=r"min_words=20.*--overwrite"):
        run(source, out, filter=["gopher:min_words=20"])


@pytest.mark.parametrize("budget", [{}, {"max_documents": 25}, {"max_tokens": 9000}])
def test_the_output_depends_on_neither_the_workers_nor_how_the_input_is_stored(budget):
    Path("own.py").write_text(COUNTING)
    texts = [
        text for number, good in enumerate(GOOD) for text in (good, GOOD[number // 2] + " It ends.", f"No. {number}")
    ]
    Path("a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(Path("a.jsonl"), texts).read_bytes()))
    flags = {"filter": ["own.py", "c4"], "near_dedup": True, "val_fraction": 0.3, **budget}
    for number, (source, workers) in enumerate([("a.jsonl", 1), ("a.jsonl", 3), ("a.jsonl.gz", 3)]):
        Path("calls").unlink(missing_ok=True)
        manifest = run(source, str(number), workers=workers, **flags)
        assert contents(str(number)) == contents("0")
        assert budget or calls().total() == len(texts)
    assert manifest.budget_reached == bool(budget)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_killed_coordinator_leaves_no_worker_and_loses_only_the_parts_under_way(out, name):
    Path("own.py").write_text(COUNTING)
    data = write_jsonl(Path("a.jsonl"), GOOD).read_bytes()
    Path(name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    flags = [name, "--out", str(out), "--tokenizer", "bytes", "--seq-len", "32", "--filter", "own.py", "--workers", "2"]
    command = [sys.executable, "-c", f"{SMALL_PARTS}; convert.do_without_torch(); convert.main()", *flags]
    with psutil.Popen(
        command, env=os.environ | {"FATAL": GOOD[24], "OF_PARENT": "1"}, stdout=subprocess.PIPE
    ) as killed:
        killed.communicate(timeout=60)  # which returns once the workers, too, have closed their output
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="unfinished"):
        Manifest.read(Store(str(out)))

    run(name, out, filter=["own.py"])
    assert len(calls()) == len(GOOD) and calls().total() <= len(GOOD) + 8
    run(name, "whole", filter=["own.py"])
    assert contents(out) == contents("whole")


def test_a_killed_worker_is_reported_and_the_conversion_resumes(out, monkeypatch):
    Path("own.py").write_text(COUNTING)
    source = write_jsonl(Path("a.jsonl"), GOOD)
    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"worker process has died.*resume"):
        patch.setenv("FATAL", GOOD[24])
        run(source, out, filter=["own.py"], workers=2)
    assert run(source, out, filter=["own.py"], val_fraction=0).splits["train"].documents == len(GOOD)


def test_a_failure_among_the_shards_repeats_no_decision_unless_its_file_or_filter_has_changed(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    def attempt():
        with monkeypatch.context() as patch, pytest.raises(Failure, match="No space"):
            patch.setattr(Journal, "record", fail)
            run(".", "out", include="*.jsonl", exclude=["calls"], filter=["own.py"], overwrite=True)
        return calls().total()

    Path("own.py").write_text(COUNTING)
    write_jsonl(Path("a.jsonl"), GOOD[:20])
    write_jsonl(Path("b.jsonl"), GOOD[20:])
    assert attempt() == attempt() == 30
    write_jsonl(Path("b.jsonl"), GOOD[21:])
    assert attempt() == 39
    Path("own.py").write_text(COUNTING + "\n")
    assert attempt() == 68
    assert (tmp_path / "out" / WORK_FOLDER).exists()


def test_the_work_folder_builds_data_and_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("planted",)

    work = Work(Store(str(tmp_path)))
    work.save("mine", {"a": Counter("aab"), "when": (when := datetime.now(ZoneInfo("UTC"))), "where": Path("x")})
    Path("theirs").write_bytes((planted := pickle.dumps(Planted())) + xxhash.xxh3_64_digest(planted))
    Path("cut").write_bytes(Path("mine").read_bytes()[:-3])
    assert work.load("mine") == {"a": {"a": 2, "b": 1}, "when": when, "where": "x"}
    assert (work.find("theirs"), work.find("cut"), Path("planted").exists()) == (None, None, False)
