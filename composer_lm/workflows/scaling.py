"""`scaling`: fit the scaling law to runs or to a table, predict from it, and plot it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from composer_lm.checkpoints.run_folder import is_run
from composer_lm.studies.scaling.law import Fit, Points
from composer_lm.studies.scaling.plots import page_of
from composer_lm.studies.scaling.points import MOST_POINTS, Point, points_of_runs, points_of_table
from composer_lm.workflows.outputs import refuse_as_output
from composer_lm.workflows.report import page_file
from composer_lm.workflows.runs import find_runs
from data_tools.common.errors import InputError
from data_tools.common.storage import Store

log = logging.getLogger(__name__)

_PLOT = "scaling.html"
_FAR = 100  # times the largest run's compute
_UNTRIED = 10  # times the most tokens per parameter among the runs, or the fewest over this
_STEEPEST = 0.8  # alpha
_POOR_FIT = 0.02  # the mean error


def scaling(
    sources: Sequence[str],
    *,
    predict: Sequence[float] | None = None,
    budget: float | None = None,
    metric: str | None = None,
    non_embedding: bool = False,
    where: Mapping[str, str] | None = None,
    max_parameters: float | None = None,
    out: str | None = None,
) -> dict[str, Any]:
    """`predict` is parameters and tokens. `budget` is FLOPs: by default those, or ten times the largest run's."""
    points = [p for p in _points(sources, metric, non_embedding, where or {}) if p[0] <= (max_parameters or p[0])]
    if len(points) > MOST_POINTS:
        raise InputError(f"{len(points):,} runs are over the limit of {MOST_POINTS:,}. Give fewer.")
    fit = Fit(Points(*np.array(sorted(points), float).reshape(-1, 3).T))
    first = Path(sources[0]).expanduser()
    file = page_file(out, (first if len(sources) == 1 and first.is_dir() and not is_run(first) else Path()) / _PLOT)
    refuse_as_output(str(file), sources[0], sources)
    errors, largest = np.abs(fit.errors), float(fit.points.flops.max())
    result: dict[str, Any] = fit.law._asdict() | {"points": len(points)}
    result |= {"mean_error": float(errors.mean()), "largest_error": float(errors.max())}
    result["held_out"] = fit.held_out and fit.held_out._asdict()
    result["held_out_size"] = fit.held_out_size and fit.held_out_size._asdict()
    if predict:
        result["prediction"] = fit.predict(*predict)
    asked = 6 * predict[0] * predict[1] if predict else 10 * largest
    result["best"] = _best(fit, budget or asked)
    if errors.mean() > _POOR_FIT:
        log.warning(
            "The law fits these runs poorly. Do they share their data and recipe? --where chooses a table's rows."
        )
    if fit.law.alpha > _STEEPEST and result["best"]:
        log.warning(
            f"The loss falls with N^{fit.law.alpha:.2f}, and published laws have 0.1 to 0.5. The smallest size may be "
            "too narrow for the law, which then predicts too high a loss. Fit without it, and compare."
        )
    if (factor := max(asked, budget or 0) / largest) > _FAR:
        log.warning(
            f"That is {factor:,.0f} times the largest run's compute. So far out, the interval may be too narrow."
        )
    Store(str(file)).write(page_of(fit, result).encode())
    log.info(f"The plots are in {file}")
    return result


def _best(fit: Fit, flops: float) -> dict[str, float] | None:
    if idle := fit.idle_factors:
        log.warning(
            f"The loss does not clearly fall with the {' or the '.join(idle)}, so there is no best size, and a "
            "prediction says little. Check the learning rates, or add runs that are further apart."
        )
        return None
    best, tried = fit.best_for(flops), fit.points.tokens / fit.points.parameters
    if not tried.min() / _UNTRIED < (ratio := best["tokens"] / best["parameters"]) < tried.max() * _UNTRIED:
        log.warning(
            f"The best size takes {ratio:.3g} tokens per parameter, and the runs took {tried.min():.3g} to "
            f"{tried.max():.3g}. Add runs nearer to that before you trust it."
        )
    return best


def _points(sources: Sequence[str], metric: str | None, non_embedding: bool, where: Mapping[str, str]) -> list[Point]:
    folders = [source for source in sources if Path(source).expanduser().is_dir()]
    if folders and where:
        raise InputError("--where chooses among a table's rows. Of runs, name those that you want.")
    points = points_of_runs(find_runs(folders), metric or "val/loss", non_embedding) if folders else []
    tables = dict.fromkeys(source for source in sources if source not in folders)
    return points + [point for table in tables for point in points_of_table(table, metric, non_embedding, where)]
