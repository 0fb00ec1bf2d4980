"""How long a save stops training, beside one plain copy of the same state in the same process.

    python -m benchmarks.save_stall [--ranks 2] [key=value ...]

The model has about 1 GB of weights and AdamW state. With `--ranks 2 fsdp_config.state_dict_type=sharded`, each rank
copies and saves its half. The stall is the time within `Checkpointer.save`; the saves are far enough apart that none
waits for the one before.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from composer import Callback

from benchmarks.harness import ROOT, hardware, measure
from composer_lm import registry
from composer_lm.checkpoints.snapshot import tensors_in
from composer_lm.distributed.wrappers import local
from composer_lm.training.saving import Checkpointer
from composer_lm.workflows.bench.synthetic import write_random_shards

MODEL = ["model.d_model=768", "model.n_heads=12", "model.n_layers=12", "optimizer={name: adamw}", "eval_loader=null"]
SHORT = ["global_train_batch_size=2", "max_duration=5ba", "save_interval=1000ba", "save_num_checkpoints_to_keep=1"]


@registry.callbacks.register("stall")
class Stall(Callback):
    def batch_checkpoint(self, state, logger):
        checkpointer = next(callback for callback in state.callbacks if isinstance(callback, Checkpointer))
        checkpoints = checkpointer.checkpoints
        tensors = [local(t).detach() for t in tensors_in([*state.model.parameters(), state.optimizers[0].state])]
        copies = [tensor.clone() for tensor in tensors]  # or the timed copy would pay for fresh pages, and the save not
        del copies
        checkpoints.ranks.any(False)
        times = [time.perf_counter()]
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        times.append(time.perf_counter())
        del copies
        checkpoints.ranks.any(False)
        times.append(time.perf_counter())
        checkpointer.save(state)
        times.append(time.perf_counter())
        checkpoints.wait()
        seconds = {
            "copy": times[1] - times[0],
            "stall": times[3] - times[2],
            "complete": time.perf_counter() - times[2],
        }
        logger.log_metrics({"bytes": sum(tensor.nbytes for tensor in tensors), **seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_random_shards(Path(scratch, "shards"), 100, 32, 1024)
        places = [f"variables.data_local={scratch}/shards", f"run_dir={scratch}/run", f"code_paths=[{__file__}]"]
        train = [sys.executable, ROOT / "composer_lm/train.py", ROOT / "recipes/gpt.yaml", f"--ranks={args.ranks}"]
        measure([*train, *MODEL, *SHORT, *places, "callbacks.stall={}", *args.overrides], PYTHONPATH=str(ROOT))
        rows = [json.loads(line) for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if "stall" in row]
    copy, stall, complete = (statistics.median(row[key] for row in rows) for key in ("copy", "stall", "complete"))
    print(f"{hardware()}; {rows[0]['bytes'] * args.ranks / 1e9:.2f} GB of state; the median of {len(rows)} saves")
    print(f"copy {copy:.2f} s, stall {stall:.2f} s ({stall / copy:.2f} x), complete after {complete:.2f} s")
    print(f"the first save: copy {rows[0]['copy']:.2f} s, stall {rows[0]['stall']:.2f} s")


if __name__ == "__main__":
    main()
