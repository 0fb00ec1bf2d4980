"""Time the four filters and --near-dedup beside datatrove's, on the same cores and text, and compare their decisions.

    python -m benchmarks.curation_speed pages.jsonl      # benchmarks/page_corpus.py makes one

Ours also tokenizes what it keeps, and writes shards. Each filter's decisions are compared on every document.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, hardware, measure, peer_environment
from data_tools.common.cores import usable_cores
from data_tools.filters.quality import FILTERS, Dropped

ORDER = ["repetition", "gopher", "c4", "fineweb"]  # as in FineWeb
PACKAGES = ["datatrove[processing]==0.9.0", "spacy", "orjson", "xxhash<4"]  # it hashes text, which xxhash 4 refuses
FILES = 8  # datatrove shares out its work by file


def is_kept(name: str, text: str) -> bool:
    try:
        return bool(FILTERS[name]()(text))
    except Dropped:
        return False


def compare_speed(folder: Path, peer: list[object], filters: list[str]) -> None:
    flags = ["--tokenizer", "bytes", "--seq-len", 1024, "--val-fraction", 0, "--near-dedup"]
    flags += ["--filter", *filters] if filters else []
    ours = measure([sys.executable, ROOT / "data_tools/convert.py", "corpus", "--out", "ours", *flags], folder)
    theirs = measure([*peer, usable_cores(), *filters], folder)
    kept = json.loads((folder / "ours/manifest.json").read_text())["splits"]["train"]["documents"]
    their_kept = sum(len(file.read_bytes().splitlines()) for file in (folder / "kept").iterdir())
    print(
        f"{' '.join([*filters, 'near-dedup'])}: ours {ours.seconds:.1f} s, keeping {kept:,}; datatrove "
        f"{theirs.seconds:.1f} s, keeping {their_kept:,}: {theirs.seconds / ours.seconds:.1f} times as fast",
        flush=True,
    )
    for made in ("ours", "filtered", "signed", "buckets", "remove", "kept", "logs"):
        shutil.rmtree(folder / made, ignore_errors=True)


def compare_decisions(folder: Path, peer: list[object], texts: list[str]) -> None:
    (folder / "sample.json").write_text(json.dumps(texts))
    measure([*peer, "decide"], folder)
    decisions = json.loads((folder / "decisions.json").read_text())
    for name in ORDER:
        same = sum(is_kept(name, text) == theirs[name] for text, theirs in zip(texts, decisions, strict=True))
        kept = sum(theirs[name] for theirs in decisions)
        print(f"{name}: {same / len(texts):.2%} of {len(texts):,} decisions are the same; datatrove keeps {kept:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", choices=["speed", "decisions"])
    args = parser.parse_args()
    python = peer_environment("datatrove", "spacy", PACKAGES) / "python"
    peer, lines = [python, ROOT / "benchmarks/datatrove_peer.py"], args.corpus.read_bytes().splitlines(keepends=True)
    print(f"{args.corpus.stat().st_size / 1e6:.0f} MB on {hardware()}")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("corpus").mkdir()
        for number in range(FILES):
            (folder / f"corpus/{number}.jsonl").write_bytes(b"".join(lines[number::FILES]))
        if args.only != "decisions":
            compare_speed(folder, peer, ORDER)
            compare_speed(folder, peer, [])
        if args.only != "speed":
            compare_decisions(folder, peer, [json.loads(line)["text"] for line in lines])


if __name__ == "__main__":
    main()
