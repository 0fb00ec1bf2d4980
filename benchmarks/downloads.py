"""What an epoch downloads, and how long it waits for shards, behind a store that takes 200 ms to answer.

    python -m benchmarks.downloads

The store is MinIO behind a proxy that delays each request. The loader reads one shuffled epoch of 28 shards, and a
sleep stands for each training step. The limits are: none, the size that the warning at the start advises, and a third
of that, under which only a few steps are read.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import hardware
from composer_lm.data.cache_size import bytes_in_use
from composer_lm.data.collation import Sequences
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.loader import BatchLoader
from composer_lm.data.mixture import Mixture
from composer_lm.data.shards import Shards
from composer_lm.data.source import Source
from composer_lm.distributed.world import World
from composer_lm.workflows.bench.synthetic import write_random_shards
from data_tools.common.storage import Store
from tests import loopback
from tests.proxy import s3_proxy

SHARDS, SHARD_ROWS, SEQ_LEN, BATCH = 28, 1024, 1024, 64
SHUFFLING = Shuffling(shuffle=True, shuffle_block_size=6 * SHARD_ROWS)
REMOTE = "s3://bucket/corpus"


def waits(source: Source, limit: int | None, step_seconds: float, steps: int | None) -> list[float]:
    """The seconds that each batch took to come."""
    loader = BatchLoader(Sequences(Shards(Mixture.of(source), limit, **vars(SHUFFLING)), SEQ_LEN), BATCH, World())
    seconds, batches = [], iter(loader)
    for _ in range(steps or len(loader)):
        asked = time.perf_counter()
        next(batches)
        seconds.append(time.perf_counter() - asked)
        time.sleep(step_seconds)
    loader.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=0.2)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch, loopback.s3_server(Path(scratch)) as store, s3_proxy(store) as proxy:
        with patch("composer_lm.workflows.bench.synthetic.SHARD_BYTES", SHARD_ROWS * SEQ_LEN * 2):
            write_random_shards(local := Path(scratch, "corpus"), SHARDS * SHARD_ROWS, SEQ_LEN, 50257)
        for name in Store(str(local)).files():
            (Store(REMOTE) / name).upload(local / name)
        fetched: list[int] = []

        def delay(method: str, path: str) -> None:
            time.sleep(args.latency)
            if method == "GET" and path.endswith(".mds"):
                fetched.append((local / "train" / Path(path).name).stat().st_size)

        proxy.rule = delay
        advised = bytes_in_use([Source.find(scratch, REMOTE, "train")], SHUFFLING, 1, 1)
        for limit, steps in ((None, None), (advised, None), (advised // 3, 16)):
            fetched.clear()
            source = Source.find(f"{scratch}/cache-{limit}", REMOTE, "train")
            first, *later = waits(source, limit, args.step_seconds, steps)
            read = sum(source.entries.sizes) * (1 + len(later)) * BATCH / source.rows
            print(
                f"limit {f'{limit / 1e6:.0f} MB' if limit else 'none':>6}: {sum(fetched) / 1e6:.1f} MB in "
                f"{len(fetched)} downloads for {read / 1e6:.1f} MB read ({sum(fetched) / read:.2f} times); the first "
                f"batch took {first:.2f} s, the slowest of the other {len(later)} {max(later):.3f} s"
            )


if __name__ == "__main__":
    main()
