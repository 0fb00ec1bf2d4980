"""Turn a corpus into MDS shards of token ids, with their tokenizer and a manifest."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # as a script, the path starts inside the package

from data_tools.common.console import Parser, exit_status, show_notes
from data_tools.common.flags import add_flags
from data_tools.common.options import TOKENIZER_FLAGS, ConvertOptions
from data_tools.inputs import options as reading


def add_arguments(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders, globs, URLs, hf://DATASET, or - for stdin"
    )
    add_flags(parser, ConvertOptions, only)
    reading.add_arguments(parser)


def do_without_torch() -> None:
    """In a process that only converts, stop transformers from importing torch, which takes seconds."""
    os.environ.update(USE_TORCH="0", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    # Importing and loading build many objects and free few, so the usual collections waste a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def run(args: argparse.Namespace) -> None:
    from data_tools.output.inspection import describe
    from data_tools.pipeline import convert

    flags = {field.name: getattr(args, field.name) for field in fields(ConvertOptions) + fields(reading.ReadOptions)}
    print(describe(args.out, convert(**flags)))


def run_tokenizer(args: argparse.Namespace) -> None:
    from data_tools.train_tokenizer import train_tokenizer

    names = [*TOKENIZER_FLAGS, *(field.name for field in fields(reading.ReadOptions))]
    tokenizer = train_tokenizer(args.inputs, **{name: getattr(args, name) for name in names})
    print(f"Saved a tokenizer of {len(tokenizer):,} tokens. To use it, give --tokenizer {args.out}")


def main(argv: list[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args(argv)
    show_notes()
    return exit_status(lambda: run(args))


if __name__ == "__main__":
    do_without_torch()
    sys.exit(main())
