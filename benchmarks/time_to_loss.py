"""Time to a validation loss on character-level text, and the trainer's overhead, beside a plain PyTorch loop.

    python -m benchmarks.time_to_loss tinyshakespeare.txt

The corpus is converted first, with its last tenth held out; neither that nor the baseline's arrays are timed. Then
whole processes are, start-up and the final evaluation included. The plain loop runs nanoGPT's CPU setting. The
same setting in our trainer (recipes/nanogpt-cpu.yaml) follows it, between the seeds of recipes/shakespeare-fast.yaml.
Every loss is over the same targets: the whole validation split in rows of 64 tokens, 63 targets each.
For the overhead, the two trainers then take turns at that setting.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, Command, Measured, hardware, measure
from benchmarks.training import WITH_STOPWATCH, as_array, our_command, ours, plain_loop, take_turns
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest

Result = tuple[Measured, float]  # with the final validation loss


def shown(name: str, run: Measured, loss: float) -> Result:
    print(f"{name:<28}{run.seconds:8.1f} s   loss {loss:.4f}", flush=True)
    return run, loss


def run_recipe(name: str, shards: Path, seed: int, *overrides: str) -> Result:
    run_dir = Path(tempfile.mkdtemp(dir=shards.parent))
    run = ours(f"{name}.yaml", shards, run_dir, f"seed={seed}", *overrides)
    loss = json.loads((run_dir / "summary.json").read_text())["metrics"]["val/loss"]
    return shown(f"{name}, seed {seed}", run, loss)


def baseline_command(shards: Path, steps: int) -> Command:
    vocab_size = Manifest.read(Store(str(shards))).tokenizer.vocab_size
    data = [as_array(shards, "train"), "--val", as_array(shards, "val"), "--vocab-size", vocab_size]
    return plain_loop(*data, "--steps", steps)


def run_baseline(shards: Path, steps: int) -> Result:
    run = measure(baseline_command(shards, steps))
    return shown("plain loop", run, float(re.findall(r"val/loss (\S+)", run.output)[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, help="cut every run to this many, to try the benchmark out")
    args = parser.parse_args()
    cut = [f"max_duration={args.steps}ba"] if args.steps else []
    with tempfile.TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        flags = ["--tokenizer", "chars", "--seq-len", 64, "--val-fraction", 0.1]
        measure([sys.executable, ROOT / "data_tools/convert.py", args.corpus, "--out", shards, *flags])
        print(hardware())
        tuned = [run_recipe("shakespeare-fast", shards, args.seeds[0], *cut)]
        baseline, target = run_baseline(shards, args.steps or 2000)
        _, same_loss = run_recipe("nanogpt-cpu", shards, args.seeds[0], *cut)
        tuned += [run_recipe("shakespeare-fast", shards, seed, *cut) for seed in args.seeds[1:]]
        same = our_command("nanogpt-cpu.yaml", shards, Path(scratch, "turns"), WITH_STOPWATCH, "max_duration=400ba")
        commands = {"ours": same, "plain": baseline_command(shards, 400)}
        mine, theirs = take_turns(commands, Path(scratch), warm_up=10, steps_per_turn=10).values()

    slowest, worst = max(run.seconds for run, _ in tuned), max(loss for _, loss in tuned)
    print(f"Time to a loss, by the slowest seed: {baseline.seconds / slowest:.2f} times sooner")
    print(f"  worst loss {worst:.4f}, against the plain loop's {target:.4f}")
    print(f"Overhead at the same setting, where the loss differs by {same_loss - target:+.4f}:")
    for name, a, b in [("median", mine.median, theirs.median), ("mean", mine.mean, theirs.mean)]:
        print(f"  {name} step {1e3 * a:.1f} ms against {1e3 * b:.1f} ms: {a / b:.3f} times as long")


if __name__ == "__main__":
    main()
