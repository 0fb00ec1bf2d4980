"""The sizes, tokens and losses that a law is fitted to, from runs or from a table."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from composer_lm.recipe.metric_names import higher_is_better
from composer_lm.report.groups import settings_of
from composer_lm.report.history import History
from composer_lm.report.table import differences
from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.storage import Store
from data_tools.common.text import decode
from data_tools.inputs.values import normalized

log = logging.getLogger(__name__)

MOST_POINTS = 10_000
Point = tuple[float, float, float]  # parameters, tokens, loss

_SIZES = {False: ("parameters", "params"), True: ("non_embedding_parameters", "params_no_embed")}
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_DATA_KEYS = re.compile(r"model\.vocab_size|max_seq_len|(train|eval)_loader\..*dataset\.(local|remote|split|streams)")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_HEADER_WITHIN = 20  # rows


def amount(text: str) -> float:
    """A number above zero, as in 1.4B, 2e9 or 1,400,000. Raises `ValueError`."""
    digits, scale = re.fullmatch(r"(.*?) ?([kmbt]?)", text.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    if re.fullmatch(r"[1-9]\d{0,2}([, \xa0]\d{3})+", digits):
        digits = re.sub(r"\D", "", digits)
    if not 0 < (value := float(digits) * _SCALES[scale]) < math.inf:
        raise ValueError(text)
    return value


def points_of_runs(runs: Sequence[History], metric: str, non_embedding: bool) -> list[Point]:
    """Each finished run's last score. A point from mid-run would lack the decay of the learning rate."""
    if higher_is_better(metric):
        raise InputError(f"The law is for a loss, and {metric} rises. Give a --metric such as val/loss.")
    finished, size = [run for run in runs if run.status == "finished"], _SIZES[non_embedding][0]
    if others := [str(run.folder) for run in runs if run.status != "finished"]:
        log.warning(f"Left out, as they have not finished their schedule: {', '.join(others)}")
    for run in finished:
        if not (run.summary["metrics"].get(metric) or 0) > 0:
            raise InputError(f"{run.folder} has no {metric}. {did_you_mean(metric, run.summary['metrics'])}")
        if size not in run.summary:
            raise InputError(f"{run.folder} has not counted its {size}. Run its command again, which adds that.")
    if keys := [key for key, *_ in differences(list(map(settings_of, finished))) if _DATA_KEYS.match(str(key))]:
        log.warning(f"The runs differ in {keys[0]}, so one law may not hold for all of them.")
    return [(run.summary[size], run.summary["tokens"], run.summary["metrics"][metric]) for run in finished]


def points_of_table(file: str, metric: str | None, non_embedding: bool, where: Mapping[str, str]) -> list[Point]:
    """The points in a CSV file, from the rows whose columns have the values in `where`."""
    try:
        text = decode(Store(file).read())
    except (FileNotFoundError, UnicodeDecodeError) as error:
        raise InputError(f"{file} cannot be read ({error}). Name a CSV file in UTF-8.") from None
    rows, delimiter = _rows_from_the_header(file, text)
    _, names = next(rows)
    losses = [normalized(metric)] if metric else ["loss"] if "loss" in names else [n for n in names if "loss" in n]
    wanted = {"parameters": _SIZES[non_embedding], "tokens": ["tokens"], "loss": losses}
    columns = [_column(file, names, what, choices) for what, choices in wanted.items()]
    chosen = {_column(file, names, name, [normalized(name)]): value for name, value in where.items()}
    points, seen, names = [], set(), list(map(normalized, names))
    for line, cells in rows:
        if list(map(normalized, cells)) == names:  # where files were joined
            continue
        if any(cells[len(names) :]):
            raise InputError(f"{file}, line {line}: it has more cells than the header. Quote those that hold a comma.")
        if total := next(filter(_TOTAL.fullmatch, cells), None):
            raise InputError(f"{file}, line {line}: '{total}' seems to sum up the other rows. Remove that row.")
        cells += [""] * len(names)
        if all(cells[column] == value for column, value in chosen.items()):
            size, tokens, loss = (_number(file, line, names[n], cells[n], delimiter, n == columns[2]) for n in columns)
            points.append((size, tokens, loss))
        seen.add(", ".join(cells[column] for column in chosen))
    if where and not points:
        raise InputError(f"No row of {file} fits --where. The rows have: {'; '.join(sorted(seen)[:20])}.")
    return points


def _rows_from_the_header(file: str, text: str) -> tuple[Iterator[tuple[int, list[str]]], str]:
    """The lines and cells of the rows that are not empty, with the header's names normalised, and the delimiter."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
        except csv.Error as error:
            raise InputError(f"{file}, line {reader.line_num}: it is not valid CSV ({error}). Fix it.") from None
        for number, (line, cells) in enumerate(islice(rows, _HEADER_WITHIN)):
            if "tokens" in (names := list(map(normalized, cells))):
                return iter([(line, names), *rows[number + 1 :]]), delimiter
    raise InputError(f"{file} has no column 'tokens'. Begin it with the line: parameters,tokens,loss")


def _column(file: str, names: list[str], what: str, choices: Sequence[str]) -> int:
    found = [number for number, name in enumerate(names) if name in choices]
    if len(found) > 1:
        fix = "Choose one with --metric" if what == "loss" and len(choices) > 1 else "Rename one"
        raise InputError(f"{file} has several columns for the {what}: {', '.join(names[n] for n in found)}. {fix}.")
    if not found:
        raise InputError(f"{file} has no column '{(choices or [what])[0]}'. Its columns are: {', '.join(names)}.")
    return found[0]


def _number(file: str, line: int, name: str, cell: str, delimiter: str, is_loss: bool) -> float:
    """A loss may have a decimal comma, and so may any number where commas do not separate the cells."""
    has_decimal_comma = is_loss or (delimiter != "," and not re.fullmatch(r"\d{1,3}(,\d{3})+", cell))
    try:
        value = amount(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        value = 0
    if not value or (not is_loss and value % 1 and value < 1000):
        raise InputError(
            f"{file}, line {line}: {name} is {cell[:40]!r}. Write {'a' if is_loss else 'a whole'} number above zero."
        )
    return value
