"""Runs side by side: a row for each experiment, ranked by the mean over its seeds."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from composer_lm.recipe.benchmarks import MEAN_LABEL
from composer_lm.recipe.metric_names import higher_is_better
from composer_lm.report import noise
from composer_lm.report.groups import Runs, by_experiment, decisive_settings, settings_of
from composer_lm.report.history import History
from composer_lm.report.table import differences
from composer_lm.report.text import aligned
from data_tools.common.errors import InputError, did_you_mean

_NO_SCORE = re.compile(r"(time|memory|l2_norm|activations|stream|throughput)/|[^/]*$|.*(_stderr|/truncated)$")


@dataclass(frozen=True)
class Experiment:
    name: str
    runs: list[History]

    def values(self, metric: str) -> list[float]:
        """The metric's last value under each seed. Empty unless every seed has one."""
        values = [run.summary.get("metrics", {}).get(metric) for run in self.runs]
        return [] if None in values else values


@dataclass(frozen=True)
class Comparison:
    experiments: list[Experiment]  # the best first
    metrics: list[str]  # that are shown. The first ranks them
    is_ranked: bool

    @classmethod
    def of(cls, runs: Runs, metrics: Sequence[str] = (), mode: str | None = None) -> "Comparison":
        """A run that has not ended has a row of its own, and no rank."""
        groups = by_experiment({label: run for label, run in runs.items() if run.has_ended})
        groups |= {label: {label: run} for label, run in runs.items() if not run.has_ended}
        experiments = [Experiment(name, list(group.values())) for name, group in groups.items()]
        known = list(dict.fromkeys(name for run in runs.values() for name in run.summary.get("metrics", {})))
        for metric in (metric for metric in metrics if metric not in known):
            raise InputError(f"No run has logged '{metric}'. {did_you_mean(metric, known)}")
        shown = list(metrics) or _usual_metrics(runs, known)
        mode = mode or _mode_of(runs, shown[:1])
        is_gain = mode == "max" if mode else higher_is_better(shown[0]) if shown else None
        if is_gain is None:
            return cls(experiments, shown, is_ranked=False)

        def rank(experiment: Experiment) -> float:
            values = experiment.values(shown[0]) if experiment.runs[0].has_ended else []
            return statistics.fmean(values) * (-1 if is_gain else 1) if values else math.inf

        return cls(sorted(experiments, key=rank), shown, is_ranked=True)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each experiment as plain data, with every score."""
        logged = (name for each in self.experiments for run in each.runs for name in run.summary.get("metrics", {}))
        metrics = dict.fromkeys([*self.metrics, *(name for name in logged if not _NO_SCORE.match(name))])
        keys = self._differing()
        for experiment in self.experiments:
            runs, (verdict, p) = experiment.runs, self._against_the_best(experiment)
            settings = settings_of(runs[0])
            row = {"name": experiment.name, "runs": [str(run.folder) for run in runs]}
            yield row | {
                "seeds": [run.seed for run in runs],
                "status": ", ".join(dict.fromkeys(run.status for run in runs)),
                **{key: _mean_of(runs, key) for key in ("step", "tokens", "parameters", "flops")},
                "settings": {key: settings.get(key) for key in keys},
                "metrics": {name: _summed_up(values) for name in metrics if (values := experiment.values(name))},
                "verdict": verdict,
                "p_value": p,
                "within_noise": noise.is_noise(p),
            }

    def flat_rows(self) -> list[dict[str, Any]]:
        """The `rows` without nesting, for a spreadsheet."""
        rows = []
        for row in self.rows():
            scores = {
                name if part == "mean" else f"{name} {part}": score[part]
                for name, score in row.pop("metrics").items()
                for part in ("mean", "low", "high")
            }
            settings = row.pop("settings")
            rows.append(row | settings | scores)
        return rows

    def cells(self, with_settings: bool = True) -> list[list[str]]:
        """The table's rows as text, with a heading."""
        keys = self._differing() if with_settings else []
        lines = [["run", "seeds", "status", "steps", *keys, *self.metrics, "against the best"]]
        for experiment, row in zip(self.experiments, self.rows(), strict=True):
            scores = [noise.with_interval(values) if (values := experiment.values(m)) else "-" for m in self.metrics]
            settings = ["-" if value is None else str(value) for value in map(row["settings"].get, keys)]
            facts = [" ".join("-" if seed is None else str(seed) for seed in row["seeds"]), row["status"]]
            lines.append([row["name"], *facts, f"{row['step'] or 0:,.0f}", *settings, *scores, row["verdict"]])
        return lines

    def text(self) -> str:
        return "\n".join(aligned(self.cells()))

    def notes(self) -> Iterator[str]:
        if self.metrics and not self.is_ranked:
            yield f"It is not known which way {self.metrics[0]} is better, so nothing is ranked. Give --mode."
        for run in (run for each in self.experiments for run in each.runs if run.has_ended):
            older = run.older_metrics()
            if old := [name for name in self.metrics if name in older]:
                yield f"{run.folder} last scored {', '.join(old)} before its last step."
        scored_on = [
            key for key in self._differing() if re.match(r"model\.vocab_size|max_seq_len|eval_loader|icl_t", key)
        ]
        if scored_on and self.metrics:
            yield f"The runs differ in {', '.join(scored_on[:3])}, so their scores may not measure the same thing."

    def _differing(self) -> list[str]:
        settings = [decisive_settings(experiment.runs[0]) for experiment in self.experiments]
        return [str(key) for key, *_ in differences(settings)]

    def _against_the_best(self, experiment: Experiment) -> tuple[str, float | None]:
        best = self.experiments[0]
        if not (self.is_ranked and experiment.runs[0].has_ended and (values := experiment.values(self.metrics[0]))):
            return "", None
        if experiment is best:
            return "best", None
        metric = self.metrics[0]
        p = noise.p_value(values, best.values(metric))
        errors = [each.values(f"{metric}_stderr") for each in (best, experiment)]
        if p is None and all(errors) and (error := math.hypot(errors[0][0], errors[1][0])):
            # One seed each: sampling error can show that a gap is noise, but not that it is real.
            by_examples = math.erfc(abs(values[0] - best.values(metric)[0]) / error / math.sqrt(2))
            p = by_examples if noise.is_noise(by_examples) else None
        return noise.verdict(p), p


def _usual_metrics(runs: Runs, known: list[str]) -> list[str]:
    """The default metrics: the one that chose the best steps, the validation losses and the benchmarks' mean."""
    monitored = [best["metric"] for run in runs.values() if "metric" in (best := run.summary.get("best") or {})]
    losses = [name for name in known if name.endswith("/loss") and not name.startswith(("train/", "stream/"))]
    usual = [name for name in (*monitored[:1], *losses, f"{MEAN_LABEL}/centred_mean") if name in known]
    return list(dict.fromkeys(usual)) or [name for name in known if name == "train/loss"]


def _mode_of(runs: Runs, metrics: list[str]) -> str | None:
    """The direction that a recipe gives, if it monitors one of the metrics."""
    recipes = (run.recipe for run in runs.values())
    sections = (s for r in recipes for s in (r.get("save_best"), (r.get("callbacks") or {}).get("early_stopping")) if s)
    return next((each["mode"] for each in sections if each.get("mode") and each.get("monitor") in metrics), None)


def _mean_of(runs: list[History], key: str) -> float | None:
    values = [run.summary.get(key) for run in runs]
    return None if None in values else statistics.mean(values)  # type: ignore[type-var]


def _summed_up(values: list[float]) -> dict[str, Any]:
    mean, width = statistics.fmean(values), noise.half_width(values)
    low, high = (None, None) if width is None else (mean - width, mean + width)
    return {"mean": mean, "low": low, "high": high, "values": values}
