"""The law L = E + A / N^alpha + B / D^beta (Hoffmann et al. 2022): fitting it, and how far to trust it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from data_tools.common.errors import InputError

_DELTA = 1e-3  # of the Huber loss, on the logarithm of the loss
_RESAMPLES = 200
_FEWEST = 6  # different points: one more than the law has constants
_FEWEST_VALUES = 3  # of the parameters, and of the tokens
_BOUNDS = [(-30, 30), (-30, 30), (-30, 30), (0.01, 3), (0.01, 3)]


class Points(NamedTuple):
    parameters: np.ndarray
    tokens: np.ndarray
    losses: np.ndarray

    def some(self, chosen: np.ndarray) -> "Points":
        return Points(*(column[chosen] for column in self))

    @property
    def flops(self) -> np.ndarray:
        return 6 * self.parameters * self.tokens

    def shortage(self) -> str | None:
        """Why these cannot determine the law, if they cannot."""
        different = len(set(zip(self.parameters, self.tokens, strict=True)))
        sizes, budgets = len(set(self.parameters)), len(set(self.tokens))
        if different < _FEWEST or min(sizes, budgets) < _FEWEST_VALUES:
            return (
                f"There are too few points. The law has five constants, so it needs {_FEWEST} points, {_FEWEST_VALUES} "
                f"sizes and {_FEWEST_VALUES} token counts at least, and you have {different}, {sizes} and {budgets}."
            )
        if np.corrcoef(np.log(self.parameters), np.log(self.tokens))[0, 1] ** 2 > 0.995:
            return (
                "The tokens follow from the size, so their effects cannot be told apart. Vary the budget at one size."
            )
        return None


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def best_split(self, flops: Any) -> tuple[Any, Any]:
        """The parameters and tokens with the lowest loss, if training takes 6 FLOPs for each pair of them."""
        balance, pairs = np.log(self.alpha * self.A) - np.log(self.beta * self.B), np.log(flops / 6)
        parameters = np.exp(np.clip((balance + self.beta * pairs) / (self.alpha + self.beta), 0, pairs))
        return parameters, flops / 6 / parameters


class HeldOut(NamedTuple):
    """A run, as a fit that has not seen it predicts it."""

    parameters: float
    tokens: float
    loss: float
    predicted: float
    error: float  # relative, and positive if the prediction is too high


@dataclass(frozen=True)
class Fit:
    points: Points

    def __post_init__(self) -> None:
        if shortage := self.points.shortage():
            raise InputError(shortage)

    @cached_property
    def law(self) -> Law:
        return _fit(self.points)

    @property
    def errors(self) -> np.ndarray:
        """The law's relative error at each point."""
        return self.law.loss(self.points.parameters, self.points.tokens) / self.points.losses - 1

    @property
    def idle_factors(self) -> list[str]:
        """Which of "size" and "tokens" changes the law's loss, over all the points, by no more than they scatter."""
        law, (parameters, tokens, losses) = self.law, self.points
        terms = {"size": law.A / parameters**law.alpha, "tokens": law.B / tokens**law.beta}
        scatter = losses.mean() * max(_DELTA, 4 * np.abs(self.errors).mean())
        return [name for name, term in terms.items() if np.ptp(term) < scatter]

    @cached_property
    def held_out(self) -> HeldOut | None:
        """The run with the most compute, predicted from all the others. None if those are too few."""
        parameters, tokens, _ = self.points
        largest = self.points.flops.argmax()
        return self._without((parameters == parameters[largest]) & (tokens == tokens[largest]))

    @cached_property
    def held_out_size(self) -> HeldOut | None:
        """The largest size's longest run, predicted from the smaller sizes alone."""
        return self._without(self.points.parameters == self.points.parameters.max())

    def _without(self, is_left_out: np.ndarray) -> HeldOut | None:
        if (others := self.points.some(~is_left_out)).shortage():
            return None
        parameters, tokens, losses = self.points.some(is_left_out)
        longest = tokens.max()
        loss, predicted = losses[tokens == longest].mean(), _fit(others).loss(parameters[0], longest)  # over its seeds
        return HeldOut(*map(float, (parameters[0], longest, loss, predicted, predicted / loss - 1)))

    def predict(self, parameters: float, tokens: float) -> dict[str, float]:
        """The interval is the bootstrap's 95%, widened on both sides by the larger error on what was held out.

        The bootstrap knows only the points' scatter, and not that the law itself is approximate.
        """
        loss = self.law.loss(parameters, tokens)
        low, high = np.percentile([law.loss(parameters, tokens) for law in self._resampled], [2.5, 97.5])
        errors = [each.error for each in (self.held_out, self.held_out_size) if each] or self.errors
        margin = loss * np.abs(errors).max()
        interval = {"loss": loss, "low": max(0, min(low, loss) - margin), "high": max(high, loss) + margin}
        return {"parameters": parameters, "tokens": tokens} | {name: float(value) for name, value in interval.items()}

    def best_for(self, flops: float) -> dict[str, float]:
        parameters, tokens = map(float, self.law.best_split(flops))
        low, high = np.percentile([law.best_split(flops)[0] for law in self._resampled], [2.5, 97.5])
        sizes = {"parameters_low": float(min(low, parameters)), "parameters_high": float(max(high, parameters))}
        return {"flops": flops} | self.predict(parameters, tokens) | sizes

    @cached_property
    def _resampled(self) -> list[Law]:
        rng, count = np.random.default_rng(0), len(self.points.losses)
        return [_fit(self.points.some(rng.integers(count, size=count)), self.law) for _ in range(_RESAMPLES)]


def _fit(points: Points, near: Law | None = None) -> Law:
    """L-BFGS, from a law that is `near` or else from a grid. Centred logarithms keep its constants independent."""
    logs = np.log(np.stack(points))
    size, budget, loss = logs.mean(1)
    logs[:2] -= [[size], [budget]]
    starts: Iterable[Any]
    if near:
        a, b = np.log(near.A) - near.alpha * size, np.log(near.B) - near.beta * budget
        starts = [(np.log(near.E), a, b, near.alpha, near.beta)]
    else:
        starts = itertools.product(*[loss + np.log([0.1, 0.4, 0.8])] * 3, (0.15, 0.6), (0.15, 0.6))
    options = {"method": "L-BFGS-B", "jac": True, "bounds": _BOUNDS, "options": {"ftol": 1e-13, "gtol": 1e-9}}
    e, a, b, alpha, beta = min((minimize(_huber, x, (logs,), **options) for x in starts), key=lambda end: end.fun).x
    return Law(*map(float, (np.exp(e), np.exp(a + alpha * size), np.exp(b + beta * budget), alpha, beta)))


def _huber(constants: np.ndarray, logs: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed loss and its gradient, over delta so that the gradient is near 1."""
    (e, a, b, alpha, beta), (sizes, budgets, losses) = constants, logs
    terms = np.exp([np.full_like(sizes, e), a - alpha * sizes, b - beta * budgets])
    residuals = np.log(terms.sum(0)) - losses
    slopes = np.clip(residuals / _DELTA, -1, 1)
    pulls = slopes * terms / terms.sum(0)
    return slopes @ (residuals - slopes * _DELTA / 2), np.array([*pulls.sum(1), -pulls[1] @ sizes, -pulls[2] @ budgets])
