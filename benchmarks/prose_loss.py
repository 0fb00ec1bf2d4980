"""Time to bits per byte on prose: recipes/gpt-fast.yaml beside recipes/gpt.yaml, under several seeds.

    python -m benchmarks.prose_loss data/corpus    # the shards of docs/tutorials/pretraining.md

gpt.yaml, which takes longest, runs first and under the first seed alone, unless --baseline-seeds names others.
Times are of the whole process, without evaluations at an interval.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import hardware
from benchmarks.training import ours


def train(recipe: str, shards: Path, seed: int) -> tuple[float, float]:
    """The seconds, and the bits per byte."""
    with tempfile.TemporaryDirectory() as run_dir:
        run = ours(recipe, shards, Path(run_dir), f"seed={seed}", "eval_interval=null")
        bits = json.loads(Path(run_dir, "summary.json").read_text())["metrics"]["val/bits_per_byte"]
    print(f"{recipe:<16}seed {seed}{run.seconds:8.1f} s{bits:9.4f} bits per byte", flush=True)
    return run.seconds, bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--baseline-seeds", type=int, nargs="+")
    args = parser.parse_args()
    print(hardware())
    baseline_seeds = args.baseline_seeds or args.seeds[:1]
    base_seconds, base_bits = zip(*(train("gpt.yaml", args.shards, seed) for seed in baseline_seeds), strict=True)
    seconds, bits = zip(*(train("gpt-fast.yaml", args.shards, seed) for seed in args.seeds), strict=True)
    print(f"The slowest run of gpt-fast ends {min(base_seconds) / max(seconds):.2f} times sooner than gpt's fastest.")
    print(f"Its worst is {max(bits):.4f} bits per byte, and gpt's best {min(base_bits):.4f}.")


if __name__ == "__main__":
    main()
