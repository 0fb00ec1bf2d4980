"""The report's page: one run, or several overlaid."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import yaml

from composer_lm.report.chart import Line, Mark, line_chart, swatch
from composer_lm.report.history import History
from composer_lm.report.table import Markup, differences, table
from data_tools.common.storage import Store

_HEADLINES = {"lr": "Learning rate", "throughput/tokens_per_sec": "Tokens per second", "grad_norm": "Gradient norm"}
_NAMING = ("run_name", "run_dir", "save_folder", "variables.")  # these differ without changing what a run does
_MOST_CHARTS = 60
_MOST_SAMPLINGS = 20

Runs = dict[str, History]  # by a label of their own


def write_report(folders: list[Path], out: Path) -> None:
    runs = _labelled([History.read(folder) for folder in folders])
    title = next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs"
    body = [
        _overview(runs),
        *_charts(runs),
        *_events(runs),
        *_differences(runs),
        *_samples(runs),
        *_tables(runs),
        *_recipes(runs),
    ]
    Store(str(out)).write(document(title, "\n".join(body)).encode(errors="replace"))


def document(title: str, body: str) -> str:
    """A whole page around some HTML. Its policy forbids the browser to run or fetch anything."""
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{style}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}\n</body></html>\n"
    )


def _labelled(histories: list[History]) -> Runs:
    """Runs of one recipe often share their name, and then their folders tell them apart."""
    for labels in ([run.name for run in histories], [run.folder.resolve().name for run in histories]):
        if len(set(labels)) == len(histories):
            return dict(zip(labels, histories, strict=True))
    return {str(run.folder): run for run in histories}


def _names(runs: Runs) -> list[Markup]:
    return [Markup(swatch(colour) * (len(runs) > 1) + escape(label)) for colour, label in enumerate(runs)]


def _metric_names(runs: Runs) -> list[str]:
    return list(dict.fromkeys(name for run in runs.values() for name in run.metrics))


def _losses(runs: Runs) -> list[str]:
    return [name for name in _metric_names(runs) if name.endswith("/loss") and not name.startswith("stream/")]


def _overview(runs: Runs) -> str:
    rows, losses = [], _losses(runs)
    for name, run in zip(_names(runs), runs.values(), strict=True):
        summary, best = run.summary, run.summary.get("best") or {}
        facts = [summary.get(key) for key in ("step", "tokens", "parameters")]
        latest = [summary.get("metrics", {}).get(loss) for loss in losses]
        status = summary.get("status", "not begun").replace("_", " ")
        rows.append([name, status, *facts, *latest, best.get("value"), best.get("step")])
    return table(["Run", "Status", "Steps", "Tokens", "Parameters", *losses, "Best score", "At step"], rows)


def _charts(runs: Runs) -> Iterator[str]:
    names, losses = _metric_names(runs), _losses(runs)
    if not names:
        yield "<p>No metrics have been logged.</p>"
        return
    main = [_chart(runs, "Loss, by step", losses, is_wide=True)] if losses else []
    by_stream = [name for name in names if name.startswith("stream/") and name.endswith("/loss")]
    main += [_chart(runs, "Loss of each stream", by_stream, is_wide=True)] if by_stream else []
    main += [_chart(runs, title, [name]) for name, title in _HEADLINES.items() if name in names]
    yield f'<div class="charts">{"".join(main)}</div>'
    if others := [name for name in names if name not in (*losses, *by_stream, *_HEADLINES)]:
        charts = "".join(_chart(runs, name, [name]) for name in others[:_MOST_CHARTS])
        count = f"{_MOST_CHARTS} of {len(others)}" if len(others) > _MOST_CHARTS else len(others)
        yield _folded(f"Other metrics ({count})", f'<div class="charts">{charts}</div>')


def _chart(runs: Runs, title: str, names: list[str], is_wide: bool = False) -> str:
    """Colour tells the runs apart, or in the report of one run its metrics."""
    lines, marks = [], []
    for place, (label, run) in enumerate(runs.items()):
        prefix = f"{label}: " if len(runs) > 1 else ""
        for index, name in enumerate(names):
            if name in run.metrics:
                is_dashed = len(names) > 1 and name != "train/loss" and not name.startswith("stream/")
                lines.append(Line(prefix + name, *run.metrics[name], place if prefix else index, is_dashed))
        marks += [Mark(step, prefix + what, place, kind) for step, kind, what in run.events()]
    return line_chart(title, lines, marks, is_wide=is_wide, may_be_log=names != ["lr"])


def _events(runs: Runs) -> Iterator[str]:
    named = zip(_names(runs), runs.values(), strict=True)
    if rows := [[name, step, what] for name, run in named for step, kind, what in run.events() if kind != "resumed"]:
        yield f"<h2>Phases, skips and rewinds</h2>{table(['Run', 'Step', 'What happened'], rows)}"


def _differences(runs: Runs) -> Iterator[str]:
    if len(runs) > 1:
        settings = [{k: v for k, v in run.settings.items() if not k.startswith(_NAMING)} for run in runs.values()]
        rows = differences(settings)
        yield "<h2>Settings that differ</h2>"
        yield table(["Setting", *_names(runs)], rows) if rows else "<p>None, apart from names and folders.</p>"


def _samples(runs: Runs) -> Iterator[str]:
    cards = []
    for name, run in zip(_names(runs), runs.values(), strict=True):
        if samplings := run.tables.get("samples"):
            *earlier, latest = samplings
            shown = earlier[::-1][:: len(earlier) // _MOST_SAMPLINGS + 1]
            folded = _folded("Earlier", "".join(_sampling(each, name) for each in shown)) if shown else ""
            cards.append(f"<div>{_sampling(latest, name)}{folded}</div>")
    if cards:
        yield f'<h2>Samples</h2><div class="samples">{"".join(cards)}</div>'


def _sampling(samples: dict[str, Any], name: Markup) -> str:
    rows = [dict(zip(samples["columns"], map(str, row), strict=True)) for row in samples["rows"]]
    texts = "".join(f"<pre><b>{escape(row.get('prompt', ''))}</b>{escape(row.get('text', ''))}</pre>" for row in rows)
    return f"<h3>{name}, step {samples['step']:,}</h3>{texts}"


def _tables(runs: Runs) -> Iterator[str]:
    for title in dict.fromkeys(title for run in runs.values() for title in run.tables if title != "samples"):
        yield f"<h2>{escape(title)}</h2>"
        for name, run in zip(_names(runs), runs.values(), strict=True):
            for latest in run.tables.get(title, [])[-1:]:
                yield f"<h3>{name}, step {latest['step']:,}</h3>{table(latest['columns'], latest['rows'])}"


def _recipes(runs: Runs) -> Iterator[str]:
    yield "<h2>Recipes</h2>" if len(runs) > 1 else "<h2>Recipe</h2>"
    for label, run in runs.items():
        yield _folded(label, f"<pre>{escape(yaml.safe_dump(run.recipe, sort_keys=False, allow_unicode=True))}</pre>")


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body}</details>"
