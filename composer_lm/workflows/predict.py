"""`predict`: a classifier's label and probabilities for every row of a file."""

import logging
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.report.text import write_csv
from composer_lm.tasks.choice import require_task
from composer_lm.workflows.outputs import check_writable, refuse_as_output
from composer_lm.workflows.prediction_files import RESULTS, TEXTS, InputRow, input_rows, write_jsonl
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.inputs.corpus import Corpus
from data_tools.inputs.formats import format_by_name
from data_tools.inputs.options import ReadOptions
from data_tools.output.labelled_rows import encode_pairs, encode_texts

log = logging.getLogger(__name__)

_ROWS_IN_MEMORY = 4096
_MOST_COLUMNS = 16_384  # as in a spreadsheet


def predict(
    model: str,
    inputs: str,
    out: str,
    *,
    text_field: str | None = None,
    text_pair_field: str | None = None,
    batch_size: int = 32,
    **loading: Any,
) -> int:
    """Returns the number of rows. `out` is JSONL or CSV, by its name, and appears only when it is whole."""
    kind, destination = Path(out).suffix.lower(), Store(out)
    if kind not in (".jsonl", ".csv"):
        raise InputError(f"--out {out} names no format. End it in .jsonl or .csv.")
    refuse_as_output(out, model, [inputs])
    split_on = "lines" if format_by_name(inputs) == "text" else None
    options = ReadOptions(text_field=text_field, text_pair_field=text_pair_field, split_on=split_on)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus.find({"train": [inputs]}, options, lambda _: False, Path(scratch))
        refuse_as_output(out, model, [source.name for sources in corpus.sources.values() for source in sources])
        count, width, others = _survey(corpus, is_csv=kind == ".csv")  # finds a bad row before the model is loaded
        check_writable(out)
        trained = load_model(model, **loading)
        require_task(trained.network, "classification", f"{model} is not a classifier. Name one, or use `generate`.")
        if count:
            _check_width(trained, model, width)
        with Path(scratch, "out").open("w", encoding="utf-8", newline="") as file:
            rows = _predictions(trained, input_rows(corpus), batch_size)
            if kind == ".csv":
                write_csv(file, rows, [*TEXTS[:width], *RESULTS, *others])
            else:
                write_jsonl(file, rows)
        destination.upload(Path(scratch, "out"))
    return count


def _survey(corpus: Corpus, is_csv: bool) -> tuple[int, int, list[str]]:
    """The number of rows, the texts in each, and for a CSV file the other columns."""
    count, widths, others = 0, set(), {}
    for row in input_rows(corpus):
        count += 1
        widths.add(len(row.texts))
        others.update(dict.fromkeys(row.others if is_csv else ()))
        if len(others) > _MOST_COLUMNS:
            raise InputError(f"The rows have over {_MOST_COLUMNS:,} different fields. End --out in .jsonl.")
    if len(widths) > 1:
        raise InputError("The input holds both single texts and pairs of texts. Give each kind on its own.")
    return count, max(widths, default=1), list(others)


def _check_width(trained: Trained, name: str, width: int) -> None:
    """Refuse single texts for a classifier of pairs, and the reverse. A model from elsewhere may not say its kind."""
    takes_pairs = trained.network.options.text_pairs
    if takes_pairs and width == 1:
        raise InputError(
            f"{name} classifies pairs of texts. Name their columns with --text-field and --text-pair-field."
        )
    if takes_pairs is False and width == 2:
        raise InputError(f"{name} classifies single texts, and the rows hold pairs. Give --text-field alone.")


def _predictions(trained: Trained, rows: Iterator[InputRow], batch_size: int) -> Iterator[dict[str, Any]]:
    import torch

    from composer_lm.data.labelled import padded
    from composer_lm.distributed.devices import fastest_device

    device = fastest_device()
    network, truncated = trained.network.to(device), 0
    while some := list(islice(rows, _ROWS_IN_MEMORY)):
        texts, first_lengths = [row.texts for row in some], None
        if len(texts[0]) == 1:
            ids, sizes = encode_texts(trained.tokenizer, [text for (text,) in texts], network.max_seq_len)
        else:
            ids, sizes, first_lengths = encode_pairs(trained.tokenizer, texts, network.max_seq_len)
        truncated += sum(size > network.max_seq_len for size in sizes)
        probabilities = torch.empty(len(some), len(network.labels))
        for numbers in torch.tensor(sizes).argsort(stable=True).split(batch_size):  # like lengths need little padding
            batch = padded([ids[n] for n in numbers.tolist()])
            if first_lengths:
                batch["first_lengths"] = torch.tensor(first_lengths)[numbers]
            with torch.no_grad():
                probabilities[numbers] = network(**{name: x.to(device) for name, x in batch.items()}).softmax(1).cpu()
        for row, shares in zip(some, probabilities, strict=True):
            by_label = dict(zip(network.labels, shares.tolist(), strict=True))
            results = {"label": network.labels[shares.argmax()], "probabilities": by_label}
            yield dict(zip(TEXTS, row.texts, strict=False)) | results | row.others
    if truncated:
        log.warning(f"Texts truncated to the model's {network.max_seq_len} tokens: {truncated:,}")
