"""What a block of garbage rows does to a run, without protection, with `skip_step` and with `rewind`.

    python -m benchmarks.spikes CORPUS.txt

The corpus is cut into rows of bytes, which are shuffled once, and its last twentieth is held out. In a second copy,
the rows of a few steps are replaced by random characters. Each protection has its default settings, but for a rewind
that suits so short a run, and runs on both copies.
"""

import argparse
import json
import logging
import random
import tempfile
from pathlib import Path

import composer_lm
from benchmarks.harness import hardware
from composer_lm.workflows.batch import batch_rows

ROW, BATCH = 64, 16
PROTECTIONS = {
    "none": [],
    "skip_step": ["algorithms.skip_step={}"],
    "rewind": ["callbacks.rewind={back: 10ba, skip: 30ba}"],
    "both": ["algorithms.skip_step={}", "callbacks.rewind={back: 10ba, skip: 30ba}"],
}


def write_shards(folder: Path, text: str, garbage_steps: range) -> str:
    dice, held_out = random.Random(0), len(text) * 19 // 20
    rows = [text[start : start + ROW] for start in range(0, held_out - ROW, ROW)]
    dice.shuffle(rows)
    for number in range((garbage_steps.start - 1) * BATCH, (garbage_steps.stop - 1) * BATCH):
        rows[number] = "".join(chr(dice.randrange(33, 127)) for _ in range(ROW))
    folder.mkdir()
    (folder / "train.txt").write_text("".join(rows))
    (folder / "val.txt").write_text(text[held_out:])
    options = {"tokenizer": "bytes", "seq_len": ROW, "val": [str(folder / "val.txt")]}
    composer_lm.convert([str(folder / "train.txt")], str(folder / "shards"), **options)
    return str(folder / "shards")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--garbage", type=int, nargs=2, default=[450, 452], metavar=("FIRST", "LAST"))
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    args = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    print(hardware())
    text, first, last = args.corpus.read_text().encode("ascii", "ignore").decode(), *args.garbage
    settings = ["model.d_model=96", "model.n_layers=2", "train_loader.dataset.shuffle=false", "eval_interval=null"]
    settings += [f"global_train_batch_size={BATCH}", f"max_duration={args.steps}ba", "save_interval=50ba"]
    with tempfile.TemporaryDirectory() as scratch:
        for data, garbage_steps in (("clean", range(1, 1)), ("garbage", range(first, last + 1))):
            shards = f"variables.data_local={write_shards(Path(scratch, data), text, garbage_steps)}"
            for name, protection in PROTECTIONS.items():
                run_dir = Path(scratch, f"{data}-{name}")
                summary = composer_lm.fit(
                    "gpt", [shards, f"run_dir={run_dir}", *settings, *protection, *args.overrides]
                )
                rows = list(map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()))
                print(
                    f"{data:<8}{name:<10} val/loss {summary['metrics']['val/loss']:.4f}   highest loss from step "
                    f"{first}: {max(row['train/loss'] for row in rows[first - 1 :]):5.2f}   skipped steps: "
                    f"{[row['step'] for row in rows if row.get('train/skipped')]}   rewinds: {summary['rewinds']}",
                    flush=True,
                )
            print(f"step {first} begins with", repr(next(batch_rows("gpt", [shards, *settings], step=first))["text"]))


if __name__ == "__main__":
    main()
