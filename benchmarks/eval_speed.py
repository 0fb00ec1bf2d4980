"""`eval --tasks` beside lm-evaluation-harness: the time of each whole process, and how far their results differ.

python -m benchmarks.eval_speed FILE... [--model NAME] [--limit N] [--batch-sizes N...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, hardware, measure, peer_environment

_TRIED_ON = 100  # examples, to find the harness's best batch size


def theirs(args: argparse.Namespace, batch_size: int, limit: int, out: Path) -> tuple[float, dict]:
    packages = ["lm-eval==0.4.13", "torch==2.7.0", "transformers==4.53.3", "accelerate"]
    python = peer_environment("lm-eval", "lm_eval", packages) / "python"
    command = [python, ROOT / "benchmarks/lm_eval_peer.py", args.model, batch_size, limit, out, *args.files]
    return measure(command).seconds, json.loads(out.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--limit", type=int, default=0)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16, 64])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, best = Path(scratch, "out"), args.batch_sizes[0]
        if len(args.batch_sizes) > 1:
            tried = {size: theirs(args, size, _TRIED_ON, out)[1]["seconds"] for size in args.batch_sizes}
            best = min(tried, key=tried.__getitem__)
            print("The harness by batch size:", ", ".join(f"{size}: {took:.1f} s" for size, took in tried.items()))
        their_seconds, expected = theirs(args, best, args.limit, out)
        command = [Path(sys.executable).with_name("composer-lm"), "eval", args.model, "--tasks", *args.files]
        ours = measure([*command, "--out", out, *(["--limit", args.limit] if args.limit else [])])
        results = list(map(json.loads, out.read_text().splitlines()))
    print(ours.output)
    for name, examples in expected["log_likelihoods"].items():
        found = [value for result in results if result["task"] == name for value in result["log_likelihoods"]]
        gaps = [abs(one - other) for one, other in zip(found, (v for each in examples for v in each), strict=True)]
        print(f"{name}: {len(gaps):,} log-likelihoods differ by at most {max(gaps):.1e}")
    print(f"On {hardware()}: the harness at batch size {best} took {their_seconds:.0f} s, and composer-lm")
    print(f"{ours.seconds:.0f} s, which is {their_seconds / ours.seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
