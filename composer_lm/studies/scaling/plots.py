"""A fitted law as text, and as a page with its points and predictions."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

from composer_lm.report.chart import Line, line_chart
from composer_lm.report.page import document
from composer_lm.report.table import table
from composer_lm.studies.scaling.law import Fit

_NAMED_SIZES = 8  # as many as there are colours


def lines_of(result: dict[str, Any]) -> Iterator[str]:
    yield "L = {E:.4g} + {A:.4g} / N^{alpha:.3f} + {B:.4g} / D^{beta:.3f}, for N parameters and D tokens".format(
        **result
    )
    yield "It fits {points} runs within {mean_error:.2%} on average, and {largest_error:.2%} at worst.".format(**result)
    if held_out := result["held_out"]:
        outcome = "{predicted:.4f} for a loss of {loss:.4f}, which is off by {error:+.2%}".format(**held_out)
        yield f"The largest run ({_run(held_out)}), predicted from the others: {outcome}."
    else:
        yield "Without the largest run there are too few points, so nothing shows how well this law predicts."
    if held_out := result["held_out_size"]:
        error = held_out["error"]
        yield f"The largest size ({_run(held_out)}), predicted from the smaller ones, is off by {error:+.2%}."
    if prediction := result.get("prediction"):
        yield f"Predicted for {_run(prediction)}: {_loss(prediction)}."
    if best := result["best"]:
        sizes = f"{_short(best['parameters_low'])} to {_short(best['parameters_high'])} parameters"
        yield f"Best for {best['flops']:.2g} FLOPs: {_run(best)} (or {sizes}), with {_loss(best)}."


def page_of(fit: Fit, result: dict[str, Any]) -> str:
    text = "".join(f"<p>{escape(line)}</p>" for line in lines_of(result))
    rows = sorted(zip(*map(np.ndarray.tolist, (*fit.points, 100 * fit.errors)), strict=True))
    listed = table(["Parameters", "Tokens", "Loss", "The law's error, in %"], rows)
    return document(
        "Scaling law", f'{text}<div class="charts">{"".join(_charts(fit, result))}</div><h2>Runs</h2>{listed}'
    )


def _charts(fit: Fit, result: dict[str, Any]) -> Iterator[str]:
    """A colour for each size: its runs as dots, and the law as a curve through them."""
    points, law, target = fit.points, fit.law, result.get("prediction") or result["best"]
    sizes = np.unique(points.parameters)
    for title, x_of in (("tokens", lambda size, tokens: tokens), ("FLOPs", lambda size, tokens: 6 * size * tokens)):
        lines = []
        for colour, size in enumerate(sizes):
            own = points.some(points.parameters == size)
            tokens = np.geomspace(own.tokens.min() / 1.2, own.tokens.max() * 1.5, 30)
            label = _short(size) if len(sizes) <= _NAMED_SIZES else ""
            lines.append(Line("", x_of(size, tokens), law.loss(size, tokens), colour, kind="curve"))
            lines.append(Line(label, x_of(size, own.tokens), own.losses, colour, kind="dots"))
        if target:
            x, band = x_of(target["parameters"], target["tokens"]), np.array([[target["low"]], [target["high"]]])
            lines.append(Line(f"predicted for {_run(target)}", [x], [target["loss"]], len(sizes), band=tuple(band)))
        if title == "FLOPs" and result["best"]:
            flops = np.geomspace(points.flops.min(), max(x, points.flops.max()), 30)
            lines.append(Line("at the best size", flops, law.loss(*law.best_split(flops)), len(sizes), 1, kind="curve"))
        yield line_chart(f"Loss, by {title}", lines, is_wide=True, has_log_x=True)
    if result["best"]:
        flops = np.geomspace(points.flops.min(), max(result["best"]["flops"], points.flops.max()), 30)
        best = Line("parameters", flops, law.best_split(flops)[0], kind="curve")
        yield line_chart("Best size, by FLOPs", [best], may_be_log=True, has_log_x=True)
    errors = Line("error in %", points.flops, 100 * fit.errors, kind="dots")
    yield line_chart("The law's error in %, by FLOPs", [errors], has_log_x=True)


def _run(run: dict[str, float]) -> str:
    return f"{_short(run['parameters'])} parameters and {_short(run['tokens'])} tokens"


def _loss(prediction: dict[str, float]) -> str:
    return "a loss of {loss:.4f} ({low:.4f} to {high:.4f})".format(**prediction)


def _short(count: float) -> str:
    scales = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
    scale, suffix = next((pair for pair in scales if count >= 0.9995 * pair[0]), (1, ""))
    return f"{count / scale:.3g}{suffix}"
