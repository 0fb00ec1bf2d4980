"""What a sweep leaves: its ranking as text and as JSON, the best recipe, and a report across the trials."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

import yaml

from composer_lm.checkpoints.run_folder import REPORT, RunFolder
from composer_lm.report import noise
from composer_lm.report.chart import Line, line_chart, swatch
from composer_lm.report.page import document
from composer_lm.report.table import Markup, differences, table
from composer_lm.report.text import aligned
from composer_lm.studies.sweeps.definition import Sweep
from composer_lm.studies.sweeps.study import Result, without_seed
from data_tools.common.errors import InputError
from data_tools.common.ownership import is_among, not_ours
from data_tools.common.secrets import without_secrets
from data_tools.common.storage import Store

BEST = "best.yaml"
TRIALS = "trials.json"
_MOST_CURVES = 16


def check_results_are_ours(sweep: Sweep) -> None:
    """Refuse if the results would replace a file that this sweep did not write. Each is known by how it begins."""
    beginnings = {
        TRIALS: r'\[\]\Z|\[\n  \{\n    "number": \d+,\n    "status": ',
        REPORT: rf"<!doctype html>\n.*default-src 'none'.*<title>{re.escape(escape(sweep.file.name))}</title>",
        BEST: rf"# Trial \d+ of the sweep {re.escape(sweep.file.name)}: ",
    }
    for name, beginning in beginnings.items():
        file = Store(str(sweep.folder / name))
        if is_among(file, [sweep.recipe]):
            raise InputError(f"{file} is the sweep's recipe, and would be replaced. Give the sweep another --out.")
        if file.path.is_dir() or (file.path.exists() and not re.match(beginning, file.read().decode(errors="replace"))):
            raise not_ours(file, "give the sweep another --out.")


def write_results(sweep: Sweep, ranking: Sequence[Result]) -> None:
    check_results_are_ours(sweep)
    folder = RunFolder(sweep.folder)
    trials = [{key: value for key, value in asdict(result).items() if key != "curve"} for result in ranking]
    folder.write(TRIALS, json.dumps(without_secrets(trials), indent=2).encode())
    folder.write(REPORT, document(sweep.file.name, "\n".join(_sections(sweep, ranking))).encode(errors="replace"))
    if best := best_of(ranking):
        value = best.value if len(best.values) < 2 else f"{_over_seeds(best)}, the mean of {len(best.values)} seeds"
        heading = f"# Trial {best.number} of the sweep {sweep.file.name}: {sweep.file.metric.name} {value}\n"
        # A search over nothing but the seed has only that to give.
        recipe = without_secrets(sweep.standalone_recipe(without_seed(best.settings) or best.settings))
        folder.write(BEST, (heading + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)).encode())


def best_of(ranking: Sequence[Result]) -> Result | None:
    return next((result for result in ranking if result.status == "finished"), None)


def ranked_table(sweep: Sweep, ranking: Sequence[Result]) -> str:
    return "\n".join(aligned(_rows(sweep, ranking)))


def _rows(sweep: Sweep, ranking: Sequence[Result]) -> list[list[str]]:
    """The table's rows, with a heading, and a column for each setting that varies."""
    keys = [str(row[0]) for row in differences([result.settings for result in ranking])]
    rows = [["rank", "trial", "status", sweep.file.metric.name, *keys]]
    for rank, result in enumerate(ranking, 1):
        settings = [_shown(result.settings[key]) if key in result.settings else "-" for key in keys]
        value = "-" if result.value is None else _shown(result.value)
        rows.append([str(rank) if result.status == "finished" else "-", str(result.number), result.status, value])
        rows[-1] += settings
    if any(len(result.values) > 1 for result in ranking):
        rows[0] += ["mean over seeds", "against the best"]
        for row, result in zip(rows[1:], ranking, strict=True):
            row += [_over_seeds(result), _against(ranking[0], result)] if result.values else ["-", ""]
    return rows


def _over_seeds(result: Result) -> str:
    return noise.with_interval(result.values, ".4g")


def _against(best: Result, result: Result) -> str:
    is_same = without_seed(result.settings) == without_seed(best.settings)
    return "best" if is_same else noise.verdict(noise.p_value(best.values, result.values))


def _shown(value: Any) -> str:
    value = without_secrets(value)
    return f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)


def _sections(sweep: Sweep, ranking: Sequence[Result]) -> Iterator[str]:
    if sweep.file.description:
        yield f"<p>{escape(without_secrets(sweep.file.description))}</p>"
    heading, *rows = _rows(sweep, ranking)
    for colour, row in enumerate(rows):
        folder = sweep.run_folder(int(row[1]), *sweep.file.seeds[:1]).relative_to(sweep.folder)
        link = f'<a href="{folder}/{REPORT}">{row[1]}</a>'
        row[1] = Markup(swatch(colour, row[2] != "finished") * (colour < _MOST_CURVES) + link)
    yield table(heading, rows)
    yield f'<div class="charts">{"".join(_charts(sweep, ranking))}</div>'
    if failures := [[result.number, result.cause] for result in ranking if result.status == "failed"]:
        yield f"<h2>Failures</h2>{table(['trial', 'cause'], failures)}"


def _charts(sweep: Sweep, ranking: Sequence[Result]) -> Iterator[str]:
    objective, curves = sweep.file.metric, []
    for colour, result in enumerate(ranking[:_MOST_CURVES]):
        if points := {n: value for n, value in enumerate(result.curve, 1) if math.isfinite(value)}:
            label = f"trial {result.number}"
            curves.append(Line(label, list(points), list(points.values()), colour, result.status != "finished"))
    if curves:
        seed = f" under seed {sweep.file.seeds[0]}" if sweep.file.seeds else ""
        yield line_chart(f"{objective.name}, each time it was logged{seed}", curves, is_wide=True, may_be_log=True)
    scored = [(colour, result, result.value) for colour, result in enumerate(ranking) if result.value is not None]
    for title, positions, categories in [("trial", {r.number: r.number for r in ranking}, []), *_axes(sweep, ranking)]:
        dots = [
            Line(f"trial {result.number}, {result.status}", [positions[result.number]], [value], colour)
            for colour, result, value in scored
            if result.number in positions
        ]
        if dots:
            yield line_chart(f"{objective.name} by {title}", dots, may_be_log=True, categories=categories)


def _axes(sweep: Sweep, ranking: Sequence[Result]) -> Iterator[tuple[str, dict[int, Any], list[str]]]:
    """For each parameter that varies: a title, each trial's place, and the places' names if they are no numbers."""
    for key, parameter in sweep.space.parameters.items():
        values = {result.number: result.settings[key] for result in ranking if key in result.settings}
        if len(names := sorted(set(map(_shown, values.values())))) < 2:
            continue
        if not all(type(value) in (int, float) for value in values.values()):
            yield key, {number: names.index(_shown(value)) for number, value in values.items()}, names
        elif (least := min(values.values())) > 0 and ("log" in parameter.kind or max(values.values()) > 20 * least):
            yield f"log10 of {key}", {number: math.log10(value) for number, value in values.items()}, []
        else:
            yield key, values, []
