"""Small corpora to convert, and ways to look at what came of them."""

import io
import json
import random
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

from data_tools.common.storage import Store
from data_tools.output.inspection import cat, read_masks
from data_tools.pipeline import convert
from tests.chats import write_rows

DOCUMENTS = [f"Document {i} , naïve 🙂\u2028" + " word" * (i % 23) for i in range(200)] + ["a <|endoftext|> b", " \n"]
WORDS = ["the", "of", "and", "with"] * 150 + [
    "".join(letters) for letters in product("bdgklmnpst", "aeiou", "lmnrs", "aeiouy")
]


def prose(seed, words=80):
    """A text that every filter keeps: lines of two sentences."""
    draw = random.Random(seed)
    sentences = [" ".join(draw.choices(WORDS, k=10)).capitalize() + "." for _ in range(words // 10)]
    return "\n".join(" ".join(sentences[start : start + 2]) for start in range(0, len(sentences), 2))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"prompt": prompt, "response": response}) + "\n" for prompt, response in pairs))
    return path


def run(source, out, **options):
    return convert([str(source)], str(out), **{"tokenizer": "bytes", "seq_len": 32} | options)


def contents(location):
    store = Store(str(location))
    return {name: (store / name).read() for name in store.files()}


def documents_in(location, split):
    with redirect_stdout(io.StringIO()) as printed:
        cat(str(location), split)
    return [json.loads(line)["text"] for line in printed.getvalue().splitlines()]


def mask_reader(file, out, **defaults):
    """A function that converts rows, or the file that it is given, and returns the masks. It keeps the `manifest`."""

    def run(rows, **flags):
        given = rows if isinstance(rows, str) else write_rows(file, rows)
        run.manifest = convert([given], str(out), **defaults | {"val_fraction": 0} | flags)
        return list(read_masks(str(out), "train"))

    return run
