"""Make a JSONL corpus from the main text of HTML pages.

    apt-get download debian-handbook && dpkg -x debian-handbook_*.deb debian
    python -m benchmarks.page_corpus debian/usr/share/doc/debian-handbook/html/{de,fr,es,pt}-* --out accented.jsonl \
        --megabytes 286

With --megabytes, each document is a few of the pages' lines, drawn at random. Without it, each is a page.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from data_tools.inputs.corpus import Corpus
from data_tools.inputs.options import ReadOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--out", required=True)
    parser.add_argument("--megabytes", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus.find({"train": args.folders}, ReadOptions(include="*.html"), lambda _: False, Path(scratch))
        pages = [page for _, page in corpus.documents() if page]
    with open(args.out, "w", encoding="utf-8") as out:
        if not args.megabytes:
            out.writelines(json.dumps({"text": page}, ensure_ascii=False) + "\n" for page in pages)
            return
        lines, draw = [line for page in pages for line in page.splitlines() if len(line) > 80], random.Random(17)
        while out.tell() < args.megabytes * 1e6:
            text = "\n".join(draw.choices(lines, k=draw.randint(1, 6)))
            out.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
