import gzip
import re
import signal
import subprocess
import sys
from itertools import count

import pytest

from data_tools.common.errors import Failure, InputError
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest
from data_tools.tokenizing.encoding import Encoder
from tests.data_tools.converting import DOCUMENTS, contents, run, write_jsonl, write_pairs

pytestmark = pytest.mark.usefixtures("small_shards_and_batches")

KILLED_AFTER_A_SHARD = """
import os, signal, sys
from data_tools.tokenizing import batches
from data_tools import convert
from data_tools.inputs import parts
from data_tools.output import shards
from data_tools.common import storage

shards.SHARD_BYTES, batches.PIECE_CHARACTERS, parts.PART_BYTES = 4096, 500, (1000, 1000)
write = storage.Store.write

def write_and_die(store, data):
    write(store, data)
    if store.url.endswith("train/shard.00005.mds"):
        os.kill(os.getpid(), signal.SIGKILL)

storage.Store.write = write_and_die
convert.main(sys.argv[1:])
"""


def fail_at_write(patch, number):
    """Of those after the survey, which begin with the journal."""
    writes = count()

    def failing(method):
        def write(store, content):
            if not re.search(r"\.probe|\.(records|table|report|decision)$", store.url) and next(writes) == number:
                raise OSError("No space left on device")
            method(store, content)

        return write

    for name in ("write", "upload"):
        patch.setattr(Store, name, failing(getattr(Store, name)))


@pytest.mark.parametrize("place", ["out", "s3"])
def test_a_killed_conversion_resumes_and_ends_the_same(corpus, tmp_path, request, monkeypatch, place):
    out = str(request.getfixturevalue(place))
    arguments = [str(corpus), "--out", out, "--tokenizer", "bytes", "--seq-len", "32", "--val-fraction", "0.3"]
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_A_SHARD, *arguments]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"unfinished.*run the same command"):
        Manifest.read(Store(out))

    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, batch: encoded.append(batch) or encode(self, batch))
    run(corpus, out, val_fraction=0.3, workers=1)
    first = next(batch for batch in encoded if batch.split == "train").pieces[0].content
    assert DOCUMENTS.index(first) > 30
    run(corpus, tmp_path / "whole", val_fraction=0.3)
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["text", "dialogue"])
def test_a_conversion_resumes_from_a_failure_at_any_write(tmp_path, monkeypatch, kind):
    texts, source = DOCUMENTS[:60], tmp_path / "a.jsonl"
    write_jsonl(source, texts) if kind == "text" else write_pairs(source, [(text, "yes") for text in texts[:40]])
    options = {"val_fraction": 0.4, "seq_len": 100}
    run(source, tmp_path / "whole", **options)
    whole = contents(tmp_path / "whole")
    for number in range(len(whole) + sum(name.endswith(".mds") for name in whole) + 1):
        with monkeypatch.context() as patch, pytest.raises(Failure, match="No space left"):
            fail_at_write(patch, number)
            run(source, tmp_path / str(number), **options)
        run(source, tmp_path / str(number), **options)
        assert contents(tmp_path / str(number)) == whole


def test_an_unfinished_conversion_of_other_input_needs_overwrite(corpus, tmp_path, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Failure):
        fail_at_write(patch, 10)
        run(corpus, out)
    (out / "train").mkdir(exist_ok=True)
    (out / "train/.shard.00003.mds.0123abcd.tmp").write_bytes(b"half")
    with pytest.raises(InputError, match=r"seq_len was 32.*--overwrite"):
        run(corpus, out, seq_len=64)
    write_jsonl(corpus, DOCUMENTS[1:])
    with pytest.raises(InputError, match=r"input_digest.*--overwrite"):
        run(corpus, out)
    run(corpus, out, overwrite=True)
    run(corpus, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def test_the_journal_grows_with_the_shards_and_not_with_their_square(tmp_path, monkeypatch):
    write, written = Store.write, []

    def count_bytes(store, data):
        written.append(len(data) * bool(re.search("journal-|unfinished", store.url)))
        write(store, data)

    monkeypatch.setattr(Store, "write", count_bytes)
    totals = []
    for shards in (10, 100):
        run(write_jsonl(tmp_path / "a.jsonl", ["x" * 1695] * shards), tmp_path / str(shards), val_fraction=0, workers=1)
        totals.append(sum(written))
        written.clear()
    assert totals[0] < totals[1] < 11 * totals[0]


def test_a_conversion_resumes_from_the_same_documents_in_other_files(corpus, tmp_path, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Failure):
        fail_at_write(patch, 20)
        run(corpus, out)
    stored = {file: file.stat().st_mtime_ns for file in sorted(out.glob("train/*.mds"))[:2]}
    (packed := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    run(packed, out)
    run(corpus, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")
    assert stored and stored == {file: file.stat().st_mtime_ns for file in stored}
