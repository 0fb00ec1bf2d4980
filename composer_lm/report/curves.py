"""The report's charts: metrics against steps, tokens, FLOPs or time, with a band over an experiment's seeds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from html import escape

import numpy as np

from composer_lm.report.chart import DASHES, Line, Mark, line_chart
from composer_lm.report.groups import Runs
from composer_lm.report.history import AXES, History

_HEADLINES = {
    "train/reward": "Reward",
    "train/reward_margin": "Reward margin",
    "lr": "Learning rate",
    "throughput/tokens_per_sec": "Tokens per second",
    "grad_norm": "Gradient norm",
}
_BENCHMARK_SCORES = ("acc", "acc_norm", "exact_match", "centred_mean", "bits_per_byte")
_MOST_CHARTS = 60


@dataclass(frozen=True)
class Curves:
    experiments: dict[str, Runs]

    @cached_property
    def names(self) -> list[str]:
        runs = (run for group in self.experiments.values() for run in group.values())
        return list(dict.fromkeys(name for run in runs for name in run.metrics))

    @property
    def losses(self) -> list[str]:
        return [name for name in self.names if name.endswith("/loss") and not name.startswith("stream/")]

    def main(self) -> str:
        """One set of charts for each axis. Radio buttons choose among them, as the page may run no script."""
        axes = [
            axis for axis in AXES if any(run.has_axis(axis) for g in self.experiments.values() for run in g.values())
        ]
        buttons = "".join(
            f'<input type="radio" name="axis" id="by-{axis}"{" checked" * (axis == axes[0])}>'
            f'<label for="by-{axis}">by {axis}</label>'
            for axis in axes
        )
        views = "".join(f'<div class="view by-{axis}">{"".join(self._view(axis))}</div>' for axis in axes)
        return f'<div class="axes">{buttons}{views}</div>'

    def others(self) -> tuple[str, str] | None:
        """A heading and the charts of all metrics that have no place of their own."""
        placed = {*self.losses, *_HEADLINES, *self.benchmarks}.union(*self._streams().values())
        names = [name for name in self.names if name not in placed and not re.search("_stderr$|^time/trained", name)]
        count = f"{_MOST_CHARTS} of {len(names)}" if len(names) > _MOST_CHARTS else len(names)
        charts = [chart for name in names[:_MOST_CHARTS] for chart in self._charts(name, [name], "step")]
        return (f"Other metrics ({count})", _grid(charts)) if names else None

    def _view(self, axis: str) -> Iterator[str]:
        runs = {label: run for group in self.experiments.values() for label, run in group.items()}
        if absent := [label for label, run in runs.items() if run.metrics and not run.has_axis(axis)]:
            yield f"<p>Left out, as they did not record this: {escape(', '.join(absent))}</p>"
        charts = list(self._charts(f"Loss, by {axis}", self.losses, axis, is_wide=True))
        charts += [chart for name, title in _HEADLINES.items() for chart in self._charts(title, [name], axis)]
        yield _grid(charts)
        if benchmarks := self.benchmarks[:_MOST_CHARTS]:
            yield f"<h2>Benchmarks</h2>{_grid([c for name in benchmarks for c in self._charts(name, [name], axis)])}"
        if streams := self._streams():
            charts = [c for title, names in streams.items() for c in self._charts(title, names, axis, is_wide=True)]
            yield f"<h2>Streams</h2>{_grid(charts)}"

    @property
    def benchmarks(self) -> list[str]:
        names = self.names
        return [name for name in names if name.rpartition("/")[2] in _BENCHMARK_SCORES and f"{name}_stderr" in names]

    def _streams(self) -> dict[str, list[str]]:
        kinds = {"loss": "Loss of each stream", "tokens": "Tokens from each stream", "epochs": "Epochs of each stream"}
        found = {
            title: [n for n in self.names if re.fullmatch(f"stream/.+/{kind}", n)] for kind, title in kinds.items()
        }
        return {title: names for title, names in found.items() if names}

    def _charts(self, title: str, names: list[str], axis: str, is_wide: bool = False) -> Iterator[str]:
        """Colour tells experiments apart and dashes their metrics, or with one experiment colour does.

        Metrics that would look alike go to a further chart.
        """
        are_many = len(self.experiments) > 1
        for first in range(0, len(names), size := DASHES if are_many else 8):
            lines, marks = [], []
            for place, (label, group) in enumerate(self.experiments.items()):
                runs = [run for run in group.values() if run.has_axis(axis)]
                prefix = f"{label}: " if are_many else ""
                for index, name in enumerate(names[first : first + size]):
                    style = (place, index) if are_many else (index, int(is_wide and name in self.losses[1:]))
                    lines += _line(prefix + name, [run for run in runs if name in run.metrics], name, axis, *style)
                for run in runs:
                    marks += [Mark(run.at(axis, [n])[0], prefix + what, place, kind) for n, kind, what in run.events()]
            if lines:
                yield line_chart(title, lines, marks, is_wide=is_wide, may_be_log=names != ["lr"])


def _line(label: str, runs: list[History], name: str, axis: str, colour: int, dash: int) -> list[Line]:
    """The mean over the seeds, as far as all have come, in a band from the least to the most.

    A single run's band is its standard error, if it has one.
    """
    if not runs:
        return []
    steps, values = map(np.asarray, runs[0].metrics[name])
    band = None
    if len(runs) > 1:
        first, last = max(run.metrics[name][0][0] for run in runs), min(run.metrics[name][0][-1] for run in runs)
        steps = steps[(first <= steps) & (steps <= last)]
        if not len(steps):
            return [
                line for run in runs for line in _line(f"{label}, seed {run.seed}", [run], name, axis, colour, dash)
            ]
        each = np.array([np.interp(steps, *run.metrics[name]) for run in runs])
        label, values, band = f"{label}, {len(runs)} seeds", each.mean(0), (each.min(0), each.max(0))
    elif errors := runs[0].metrics.get(f"{name}_stderr"):
        band = values - np.interp(steps, *errors), values + np.interp(steps, *errors)
    x = np.mean([run.at(axis, steps) for run in runs], axis=0)
    return [Line(label, x, values, colour, dash, band)]


def _grid(charts: list[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'
