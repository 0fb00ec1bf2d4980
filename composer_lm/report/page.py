"""The report's page: one run, or several overlaid."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import yaml

from composer_lm.report.chart import swatch
from composer_lm.report.comparison import Comparison
from composer_lm.report.curves import Curves
from composer_lm.report.groups import NAMING, Runs, by_experiment, labelled
from composer_lm.report.history import History
from composer_lm.report.table import Markup, differences, table
from data_tools.common.storage import Store

_MOST_SAMPLINGS = 20


def write_report(folders: list[Path], out: Path) -> None:
    runs = labelled([History.read(folder) for folder in folders])
    title = next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs"
    curves = Curves(by_experiment(runs))
    names = _names(runs, curves.experiments)
    body = [
        _overview(runs, names, curves.losses),
        *_benchmark_scores(runs, names, curves.benchmarks),
        *_over_seeds(runs, curves.experiments),
        *_charts(curves),
        *_events(runs, names),
        *_differences(runs, names),
        *_samples(runs, names),
        *_tables(runs, names),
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


def _names(runs: Runs, experiments: dict[str, Runs]) -> list[Markup]:
    """Each run's label, with the colour of its experiment."""
    colours = {label: colour for colour, group in enumerate(experiments.values()) for label in group}
    return [Markup(swatch(colours[label]) * (len(experiments) > 1) + escape(label)) for label in runs]


def _overview(runs: Runs, names: list[Markup], losses: list[str]) -> str:
    rows, bests = [], [run.summary.get("best") or {} for run in runs.values()]
    monitored = list(dict.fromkeys(best.get("metric", "score") for best in bests if best))
    for name, run, best in zip(names, runs.values(), bests, strict=True):
        facts = [run.summary.get(key) for key in ("step", "tokens", "parameters", "flops")]
        latest = [run.summary.get("metrics", {}).get(loss) for loss in losses]
        scores = [best.get("value") if best.get("metric", "score") == metric else None for metric in monitored]
        rows.append([name, run.status, *facts, *latest, *scores, *([best.get("step")] if monitored else [])])
    headings = [*(f"Best {metric}" for metric in monitored), *(["At step"] if monitored else [])]
    return table(["Run", "Status", "Steps", "Tokens", "Parameters", "FLOPs", *losses, *headings], rows)


def _benchmark_scores(runs: Runs, names: list[Markup], metrics: list[str]) -> Iterator[str]:
    def latest(run: History, metric: str) -> str | None:
        found = [run.metrics[name][1][-1] for name in (metric, f"{metric}_stderr") if name in run.metrics]
        return " ± ".join(f"{value:.4f}" for value in found) or None

    if rows := [[metric, *(latest(run, metric) for run in runs.values())] for metric in metrics]:
        yield f"<h2>Latest benchmark scores, with standard errors</h2>{table(['Score', *names], rows)}"


def _over_seeds(runs: Runs, experiments: dict[str, Runs]) -> Iterator[str]:
    if len(experiments) < len(runs):
        heading, *rows = Comparison.of(runs).cells(with_settings=False)  # those have a table of their own
        yield f"<h2>Means over seeds, with 95% intervals</h2>{table(heading, rows)}"


def _charts(curves: Curves) -> Iterator[str]:
    yield curves.main() if curves.names else "<p>No metrics have been logged.</p>"
    if others := curves.others():
        yield _folded(*others)


def _events(runs: Runs, names: list[Markup]) -> Iterator[str]:
    named = zip(names, runs.values(), strict=True)
    if rows := [[name, step, what] for name, run in named for step, kind, what in run.events() if kind != "resumed"]:
        yield f"<h2>Phases, skips and rewinds</h2>{table(['Run', 'Step', 'What happened'], rows)}"


def _differences(runs: Runs, names: list[Markup]) -> Iterator[str]:
    if len(runs) > 1:
        settings = [
            {k: v for k, v in run.settings.items() if k.partition(".")[0] not in NAMING} for run in runs.values()
        ]
        rows = differences(settings)
        yield "<h2>Settings that differ</h2>"
        yield table(["Setting", *names], rows) if rows else "<p>None, apart from names and folders.</p>"


def _samples(runs: Runs, names: list[Markup]) -> Iterator[str]:
    cards = []
    for name, run in zip(names, runs.values(), strict=True):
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


def _tables(runs: Runs, names: list[Markup]) -> Iterator[str]:
    for title in dict.fromkeys(title for run in runs.values() for title in run.tables if title != "samples"):
        yield f"<h2>{escape(title)}</h2>"
        for name, run in zip(names, runs.values(), strict=True):
            for latest in run.tables.get(title, [])[-1:]:
                yield f"<h3>{name}, step {latest['step']:,}</h3>{table(latest['columns'], latest['rows'])}"


def _recipes(runs: Runs) -> Iterator[str]:
    yield "<h2>Recipes</h2>" if len(runs) > 1 else "<h2>Recipe</h2>"
    for label, run in runs.items():
        yield _folded(label, f"<pre>{escape(yaml.safe_dump(run.recipe, sort_keys=False, allow_unicode=True))}</pre>")


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body}</details>"
