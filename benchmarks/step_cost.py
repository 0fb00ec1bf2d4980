"""A step's time beside the first release's, and with `isolate_documents`.

    python -m benchmarks.step_cost corpus.txt

It takes the release from this checkout's git history. Each paragraph of the corpus becomes a document, so a row holds
several. The recipe is gpt.yaml with AdamW, which does the release's arithmetic: any difference is the cost of features
that are off. A tiny model shows that cost undiluted. The trainers take turns, and today's runs twice to show the noise.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, hardware, measure
from benchmarks.training import WITH_STOPWATCH, our_command, take_turns

RELEASE = "31b388a"
COMMON = [WITH_STOPWATCH, "optimizer={name: adamw}", "eval_interval=null", "save_interval=null"]
TINY = ["model.d_model=32", "model.n_layers=1", "global_train_batch_size=2", "device_train_microbatch_size=1"]
MODELS = {"gpt.yaml": ([], 60, 1), "tiny": (TINY, 600, 20)}  # the overrides, the steps, and those in a turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        release, documents, shards = scratch / "release", scratch / "documents.jsonl", scratch / "shards"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, release], check=True)
        subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=release, check=True)
        paragraphs = args.corpus.read_text(encoding="utf-8").split("\n\n")
        documents.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs))
        flags = ["--out", shards, "--tokenizer", "bpe:4096", "--seq-len", 256, "--val-fraction", 0.01]
        measure([sys.executable, release / "data_tools/convert.py", documents, *flags])
        cases = {"release": (release, []), "today": (ROOT, []), "today again": (ROOT, [])}
        cases["isolate_documents"] = (ROOT, ["model.isolate_documents=true"])
        for model, (size, steps, per_turn) in MODELS.items():
            settings = [*COMMON, *size, f"max_duration={steps}ba"]
            commands = {
                name: our_command("gpt.yaml", shards, Path(tempfile.mkdtemp(dir=scratch)), *settings, *own, root=root)
                for name, (root, own) in cases.items()
            }
            timed = take_turns(commands, scratch, 2 * per_turn, per_turn)
            for name, each in timed.items():
                ratios = f"mean {each.mean / timed['today'].mean:.3f}, median {each.median / timed['today'].median:.3f}"
                print(f"{model:<10}{name:<20}{1e3 * each.median:7.1f} ms a step; over today's: {ratios}", flush=True)


if __name__ == "__main__":
    main()
