"""Tables and scores for the terminal, and tables for a spreadsheet."""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row as a line. A control character in a cell is spelled out, so that it cannot act on the terminal."""
    rows = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def score_lines(scores: Mapping[str, float]) -> list[str]:
    """A line for each evaluated set, with any standard error beside its score."""
    by_label: dict[str, list[str]] = defaultdict(list)
    for key, value in scores.items():
        label, _, name = key.rpartition("/")
        error = scores.get(f"{key}_stderr", math.nan)
        if name == "truncated":
            by_label[label] += [f"truncated {value:.0f}"] if value else []
        elif key.removesuffix("_stderr") == key or key.removesuffix("_stderr") not in scores:
            by_label[label].append(f"{name} {_score(value)}" + (f" ± {_score(error)}" if math.isfinite(error) else ""))
    return aligned([[label, "  ".join(cells)] for label, cells in by_label.items()])


def _score(value: float) -> str:
    return format(value, ".4f" if abs(value) < 1e6 else ".3e")


def write_csv(file: TextIO, rows: Iterable[dict[str, Any]], names: list[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)  # or a spreadsheet that splits on semicolons would start new cells
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _cell(value: Any) -> str:
    """A value as a CSV cell. One that begins like a formula gets an apostrophe, or a spreadsheet would run it."""
    cell = json.dumps(value, default=str) if isinstance(value, dict | list) else "" if value is None else str(value)
    is_number = re.fullmatch(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?", cell)
    return f"'{cell}" if re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell) and not is_number else cell
