"""Does the runs in runs.json on some ranks: python rank_driver.py RECIPE RANKS

Importing Composer costs more than a tiny run. So the ranks are forked after that, unless a launcher has started them.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from composer_lm.distributed.signals import Preempted
from composer_lm.workflows.fit import fit


def train():
    process, left = psutil.Process(), []
    for overrides in json.loads(Path("runs.json").read_text()):
        with suppress(Preempted):  # the next run may resume it
            fit(sys.argv[1], overrides)
        left.append({"threads": process.num_threads(), "sockets": len(process.net_connections())})
    Path(f"left-by-rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(left))
    os._exit(0)


def train_as_rank(rank, ranks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    train()


if __name__ == "__main__":
    ranks = int(sys.argv[2])
    if ranks == 1 or "RANK" in os.environ:
        train()
    import composer_lm.training.lifecycle  # noqa: F401

    torch.multiprocessing.start_processes(train_as_rank, (ranks,), ranks, start_method="fork")
    os._exit(0)
