import io
import json

import numpy as np
import pytest
from streaming import MDSWriter

from data_tools.common.mds import encode_shard, read_samples, row_layout
from data_tools.retired import FixedRows


def written_by_streaming(folder, columns, samples):
    with MDSWriter(out=str(folder), columns=columns, hashes=["xxh64"], size_limit=None) as writer:
        for sample in samples:
            writer.write(sample)
    return (folder / "shard.00000.mds").read_bytes(), json.loads((folder / "index.json").read_bytes())["shards"][0]


@pytest.mark.parametrize(("dtype", "count"), [("uint16", 1), ("uint32", 300)])
def test_a_shard_is_written_as_streaming_writes_it_and_read_back_by_row(tmp_path, dtype, count):
    random = np.random.default_rng(0)
    rows = {
        "tokens": random.integers(np.iinfo(dtype).max, size=(count, 7), dtype=dtype),
        "length": np.arange(count, dtype=np.int32),
        "flags": random.integers(4, size=(count, 7), dtype=np.uint8),
    }
    columns = {"tokens": f"ndarray:{dtype}:7", "length": "int32", "flags": "ndarray:uint8:7"}
    samples = [{name: column[n] for name, column in rows.items()} for n in range(count)]
    data, entry = written_by_streaming(tmp_path, columns, samples)
    assert encode_shard(rows, "shard.00000.mds") == (data, entry)
    reader = FixedRows(tmp_path / "shard.00000.mds", entry, row_layout(entry))
    np.testing.assert_equal([reader[n] for n in range(count)], samples)


def test_columns_of_any_size_are_read_as_bytes_and_a_damaged_shard_is_refused(tmp_path):
    samples = [{"a": "é" * n, "b": np.uint8(n), "c": b"x" * (3 - n)} for n in range(3)]
    data, entry = written_by_streaming(tmp_path, {"a": "str", "b": "uint8", "c": "bytes"}, samples)
    assert row_layout(entry) is None
    expected = [{"a": "é".encode() * n, "b": bytes([n]), "c": b"x" * (3 - n)} for n in range(3)]
    assert list(read_samples(io.BytesIO(data), entry)) == expected
    for damaged, message in [(data[:-1], "cut short"), (b"\7" + data[1:], "number of samples")]:
        with pytest.raises(ValueError, match=message):
            list(read_samples(io.BytesIO(damaged), entry))


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:int32", "str", "bytes", "int"])
def test_other_columns_are_left_to_streaming(encoding):
    assert row_layout({"column_names": ["a", "b"], "column_encodings": ["int32", encoding]}) is None
