"""What the coordinator of a Dask conversion sends, receives and holds, on a corpus and on a tenth of it.

    python -m benchmarks.cluster_traffic corpus.jsonl

Two workers read the corpus from MinIO, remove near-copies, and write the shards there. Then one process does the same,
and the two results are compared.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, hardware, measure
from data_tools.common.storage import Store
from tests import loopback
from tests.clusters import counting_relay, dask_cluster

CONVERT = [sys.executable, ROOT / "data_tools/convert.py", "--tokenizer", "openai-community/gpt2", "--seq-len", 1024]


def run(corpus: Path, endpoint: str, scheduler: str) -> None:
    (source := Store(f"s3://bucket/{corpus.name}")).upload(corpus)
    command, out = [*CONVERT, source, "--near-dedup", "--out"], Store(f"s3://bucket/{corpus.stem}")
    with counting_relay(endpoint) as (store, to_store), counting_relay(scheduler) as (cluster, to_cluster):
        result = measure([*command, out / "cluster", "--scheduler", cluster], **loopback.endpoint_variables(store))
    measure([*command, out / "alone", "--workers", 1], **loopback.endpoint_variables(endpoint))
    names = (out / "cluster").files().keys() | (out / "alone").files().keys()
    differ = sum((out / "cluster" / name).read() != (out / "alone" / name).read() for name in names)
    print(
        f"{corpus.stat().st_size / 1e6:6.0f} MB: {result.seconds:.1f} s, {result.peak_bytes / 1e6:.0f} MB of memory, "
        f"{sum(to_store) / 1e6:.2f} MB with the store and {sum(to_cluster) / 1e6:.2f} MB with the scheduler. "
        f"Files that differ: {differ} of {len(names)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch, loopback.s3_server(Path(scratch, "store")) as endpoint:
        with corpus.open("rb") as whole, (tenth := Path(scratch, "tenth.jsonl")).open("wb") as file:
            file.writelines(itertools.islice(whole, 0, None, 10))
        with dask_cluster() as (scheduler, _):
            run(tenth, endpoint, scheduler)
            run(corpus, endpoint, scheduler)


if __name__ == "__main__":
    main()
