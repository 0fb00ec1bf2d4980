"""Time and memory of a conversion, at a tenth of a large size and at that size.

    python -m benchmarks.convert_scale [files] [documents] [shards] [copies]

`shards` makes shards of 4 kB, as the cost of keeping track of them does not depend on their size. In `copies` every
tenth document is a copy and every tenth a near-copy, and the run has --dedup and --near-dedup.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import hardware, measure

SIZES = {"files": 100_000, "documents": 2_000_000, "shards": 20_000, "copies": 10_000_000}
CONVERT = "import sys; from data_tools import convert; convert.do_without_torch(); {}; sys.exit(convert.main())"
SMALL_SHARDS = "from data_tools.output import shards; shards.SHARD_BYTES = 4096"
TOKENS_PER_SMALL_SHARD = 7 * 256


def documents(count: int, words: int) -> Iterator[str]:
    draw = np.random.default_rng(17)
    vocabulary = np.array(["".join(draw.choice(list("abcdefghijklmnopqrstuvwxyz"), 4)) for _ in range(5000)], object)
    for start in range(0, count, 10_000):
        yield from map(" ".join, vocabulary[draw.integers(5000, size=(min(10_000, count - start), words))].tolist())


def with_copies(texts: Iterator[str]) -> Iterator[str]:
    previous = ""
    for number, text in enumerate(texts):
        previous = {3: previous, 7: f"{previous.upper()}!"}.get(number % 10, text)
        yield previous


def write_corpus(kind: str, size: int, folder: Path) -> None:
    if kind == "files":
        for number, text in enumerate(documents(size, 200)):
            (folder / str(number // 1000)).mkdir(exist_ok=True)
            (folder / f"{number // 1000}/{number}.txt").write_text(text)
        return
    texts = documents(size * TOKENS_PER_SMALL_SHARD // 1000, 200) if kind == "shards" else documents(size, 8)
    with (folder / "corpus.jsonl").open("w") as file:
        file.writelines(f'{{"text": "{text}"}}\n' for text in (with_copies(texts) if kind == "copies" else texts))


def run(kind: str, size: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        write_corpus(kind, size, corpus)
        code = CONVERT.format(SMALL_SHARDS if kind == "shards" else "pass")
        flags = ["--tokenizer", "bytes", "--seq-len", 256, "--val-fraction", 0]
        flags += ["--dedup", "--near-dedup"] if kind == "copies" else []
        result = measure([sys.executable, "-c", code, corpus, "--out", out := Path(scratch, "out"), *flags])
        kept = json.loads((out / "manifest.json").read_text())["splits"]["train"]["documents"]
        made = f"{kept:,} documents in {len(list(out.glob('train/*.mds'))):,} shards"
        print(f"{size:>11,} {kind:<10}{result.seconds:7.1f} s{result.peak_bytes / 1e6:7.0f} MB   {made}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(SIZES))
    print(hardware())
    for kind in parser.parse_args().kinds:
        run(kind, SIZES[kind] // 10)
        run(kind, SIZES[kind])


if __name__ == "__main__":
    main()
