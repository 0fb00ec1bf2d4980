"""`predict`: a classifier's label and probabilities for every row of a file."""

import csv
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.tasks.choice import require_task
from composer_lm.workflows.outputs import refuse_as_output
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.formats import format_by_name
from data_tools.inputs.options import ReadOptions
from data_tools.output.labelled_rows import encode_texts

log = logging.getLogger(__name__)

_ROWS_IN_MEMORY = 4096


def predict(
    model: str, inputs: str, out: str, *, text_field: str | None = None, batch_size: int = 32, **loading: Any
) -> int:
    """Returns the number of rows. `out` is JSONL or CSV, by its name, and appears only when it is whole."""
    kind, destination = Path(out).suffix.lower(), Store(out)
    if kind not in (".jsonl", ".csv"):
        raise InputError(f"--out {out} names no format. End it in .jsonl or .csv.")
    refuse_as_output(out, model, [inputs])
    options = ReadOptions(text_field=text_field, split_on="lines" if format_by_name(inputs) == "text" else None)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus.find({"train": [inputs]}, options, lambda _: False, Path(scratch))
        refuse_as_output(out, model, [source.name for sources in corpus.sources.values() for source in sources])
        count = sum(1 for _ in _texts(corpus))  # a bad row is reported before the model is loaded
        Store(out.rpartition("/")[0] or ".").check_writable()
        trained = load_model(model, **loading)
        require_task(trained.network, "classification", f"{model} is not a classifier. Name one, or use `generate`.")
        with Path(scratch, "out").open("w", encoding="utf-8", newline="") as file:
            (_write_csv if kind == ".csv" else _write_jsonl)(file, _predictions(trained, _texts(corpus), batch_size))
        destination.upload(Path(scratch, "out"))
    return count


def _texts(corpus: Corpus) -> Iterator[str]:
    for _, record in corpus.documents():
        if not isinstance(record, str):
            raise InputError(f"The rows of {corpus.describe('train')} are not single texts. Give --text-field.")
        yield record


def _predictions(trained: Trained, texts: Iterator[str], batch_size: int) -> Iterator[dict[str, Any]]:
    import torch

    from composer_lm.data.labelled import padded
    from composer_lm.distributed.devices import fastest_device

    device = fastest_device()
    network, truncated = trained.network.to(device), 0
    while some := list(islice(texts, _ROWS_IN_MEMORY)):
        rows, sizes = encode_texts(trained.tokenizer, some, network.max_seq_len)
        truncated += sum(size > network.max_seq_len for size in sizes)
        probabilities = torch.empty(len(some), len(network.labels))
        for numbers in torch.tensor(sizes).argsort(stable=True).split(batch_size):  # like lengths need little padding
            batch = {name: tensor.to(device) for name, tensor in padded([rows[n] for n in numbers.tolist()]).items()}
            with torch.no_grad():
                probabilities[numbers] = network(**batch).softmax(1).cpu()
        for text, row in zip(some, probabilities, strict=True):
            by_label = dict(zip(network.labels, row.tolist(), strict=True))
            yield {"text": text, "label": network.labels[row.argmax()], "probabilities": by_label}
    if truncated:
        log.warning(f"Texts truncated to the model's {network.max_seq_len} tokens: {truncated:,}")


def _write_jsonl(file: TextIO, rows: Iterator[dict[str, Any]]) -> None:
    file.writelines(json.dumps(row) + "\n" for row in rows)


def _write_csv(file: TextIO, rows: Iterator[dict[str, Any]]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)  # or a spreadsheet that splits on semicolons would start new cells
    writer.writerow(["text", "label", "probabilities"])
    writer.writerows([_inert(row["text"]), _inert(row["label"]), json.dumps(row["probabilities"])] for row in rows)


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell) and not re.fullmatch(r"[+-]\d+", cell)
    return f"'{cell}" if is_formula else cell
