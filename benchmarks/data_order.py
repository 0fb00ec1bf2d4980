"""The memory and the start-up of the data's order, on made-up indexes of 10 million to a billion rows.

    python -m benchmarks.data_order

Each case runs in a new process that has imported the libraries. It reads the indexes of two streams, whose shards hold
8,192 rows as ours do at 1,024 tokens, builds the run's order and its loader, and takes the rows of the first and of the
last step of an epoch. No shard exists, and none is read. The memory is what that adds to the process at its peak.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, hardware
from composer_lm.workflows.bench.synthetic import write_random_shards

SHARD_ROWS, BATCH = 8192, 1024
SHARES = {"web": 0.8, "math": 0.2}


def write_index(folder: Path, rows: int) -> None:
    write_random_shards(folder, 1, 1024, 300)
    (entry,) = json.loads((folder / "train/index.json").read_text())["shards"]
    with (folder / "train/index.json").open("w") as file:
        file.write('{"version": 2, "shards": [')
        for number, first in enumerate(range(0, rows, SHARD_ROWS)):
            raw = {"basename": f"shard.{number:05}.mds", "bytes": 1 << 24, "hashes": {"xxh64": f"{number:016x}"}}
            file.write(
                ", " * bool(number) + json.dumps(entry | {"samples": min(SHARD_ROWS, rows - first), "raw_data": raw})
            )
        file.write("]}")


def measure(folder: str) -> tuple[float, float, float]:
    """Seconds to the first step, seconds from there to the last, and bytes."""
    from composer_lm.distributed.world import World
    from composer_lm.recipe.loading import load_recipe
    from composer_lm.training.dataloaders import batch_loader
    from composer_lm.training.job import Job
    from composer_lm.training.lifecycle import run  # noqa: F401  as a rank has imported it
    from composer_lm.training.run_order import RunOrder

    streams = {name: {"remote": f"{folder}/{name}", "proportion": share} for name, share in SHARES.items()}
    settings = [f"variables.data_local={folder}/cache", f"train_loader.dataset.streams={streams}", "eval_loader=null"]
    settings += ["train_loader.dataset.cache_limit=100gb", f"global_train_batch_size={BATCH}", "max_duration=1ep"]
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    job = Job.prepare(load_recipe(ROOT / "recipes/gpt.yaml", settings), World())
    order = RunOrder.fresh(job).order
    loader = batch_loader(job, job.recipe.train_loader, job.train, BATCH, "cpu", order=order)
    loader.sequences.shards.make_room_for([0])
    order.batch(1)
    first = time.perf_counter()
    order.batch(job.last_step)
    return (
        first - started,
        time.perf_counter() - first,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**7, 10**8, 10**9])
    print(hardware())
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            for name, share in SHARES.items():
                write_index(Path(folder, name), int(rows * share))
            start, jump, memory = pool.submit(measure, folder).result()
        print(f"{rows:>13,} rows: {memory / 1e6:4.0f} MB, {start:.1f} s to the first step, {jump:.2f} s to the last")


if __name__ == "__main__":
    main()
