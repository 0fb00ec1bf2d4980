"""From what a model gave each example to the benchmark's scores, with their standard errors."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from composer_lm.data.benchmarks.examples import GENERATED
from composer_lm.data.benchmarks.prompts import Benchmark
from composer_lm.data.benchmarks.requests import Encoded
from composer_lm.evals.benchmarks.answers import is_right
from composer_lm.recipe.metric_names import Mode

_OF_EACH_KIND = {
    "multiple_choice": ("acc", "acc_norm"),
    "schema": ("acc",),
    "minimal_pairs": ("acc",),
    "language_modeling": ("acc", "perplexity"),
    GENERATED: ("exact_match",),
}
MEAN_DIRECTIONS: dict[str, Mode] = {"centred_mean": "max", "centred_mean_stderr": "min"}


def directions_of(benchmark: Benchmark) -> dict[str, Mode]:
    """The names of its metrics, the main one first, each with the way in which it is better."""
    names = [*_OF_EACH_KIND[benchmark.kind], "bits_per_byte"]
    directions: dict[str, Mode] = {}
    for name in names:
        directions |= {name: "min" if name in ("perplexity", "bits_per_byte") else "max", f"{name}_stderr": "min"}
    directions["truncated"] = "min"
    return directions | dict.fromkeys(_categories(benchmark), "max")


@dataclass(frozen=True)
class Outcome:
    """What a model gave a whole benchmark."""

    benchmark: Benchmark
    encoded: Encoded
    log_likelihoods: np.ndarray  # of each option
    misses: np.ndarray  # how many of each option's tokens were not the likeliest
    texts: dict[int, str]  # generated, by the example's number

    @cached_property
    def examples(self) -> list[dict[str, Any]]:
        """Each example's result."""
        benchmark, results, first = self.benchmark, [], 0
        for number, example in enumerate(benchmark.examples):
            scores, gold = self.log_likelihoods[first : first + len(example.options)], example.gold
            result: dict[str, Any] = {"task": benchmark.label, "line": int(example.place.split()[-1])}
            result |= {"category": example.category} if example.category else {}
            result |= {"log_likelihoods": scores.tolist(), "gold": gold}
            if benchmark.kind == GENERATED:
                text = self.texts[number]
                result |= {"generated": text, "exact_match": is_right(text, example, benchmark)}
            elif benchmark.kind == "language_modeling":
                result["acc"] = not self.misses[first]
            else:
                result |= {"predicted": int(scores.argmax()), "acc": bool(scores.argmax() == gold)}
            if benchmark.kind == "multiple_choice":
                result["acc_norm"] = bool((scores / [len(choice) for _, choice in example.options]).argmax() == gold)
            result |= {"bytes": self.encoded.option_bytes[first + gold], "truncated": self.encoded.is_cut[number]}
            results.append(result)
            first += len(scores)
        return results

    @cached_property
    def scores(self) -> dict[str, float]:
        def column(name: str) -> np.ndarray:
            return np.array([result[name] for result in self.examples], float)

        nll = np.array([-result["log_likelihoods"][result["gold"]] for result in self.examples])
        found = {"bits_per_byte": _ratio(nll / math.log(2), column("bytes"))}
        for name in (names := _OF_EACH_KIND[self.benchmark.kind]):
            mean, error = _ratio(nll if name == "perplexity" else column(name), np.ones(len(nll)))
            found[name] = (np.exp(mean), np.exp(mean) * error) if name == "perplexity" else (mean, error)
        scores = {"truncated": column("truncated").sum()}
        for name, (value, error) in found.items():
            scores |= {name: value, f"{name}_stderr": error}
        main = column(names[0])
        scores |= {name: main[members].mean() for name, members in _categories(self.benchmark).items()}
        return {name: float(scores[name]) for name in directions_of(self.benchmark)}

    @property
    def centred(self) -> tuple[float, float]:
        """The main score where guessing gives 0 and no mistake gives 1, and its standard error."""
        counts = [len(example.options) for example in self.benchmark.examples]
        chance = sum(1 / count for count in counts if count > 1) / len(counts)
        name = _OF_EACH_KIND[self.benchmark.kind][0]
        return (self.scores[name] - chance) / (1 - chance), self.scores[f"{name}_stderr"] / (1 - chance)


def mean_scores(outcomes: Sequence[Outcome]) -> dict[str, float]:
    values, errors = zip(*(outcome.centred for outcome in outcomes), strict=True)
    return dict(zip(MEAN_DIRECTIONS, (sum(values) / len(values), math.hypot(*errors) / len(values)), strict=True))


def _ratio(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """The ratio of two sums over the examples, and its standard error. One example has none."""
    ratio, count = numerators.sum() / denominators.sum(), len(numerators)
    spread = (numerators - ratio * denominators).std(ddof=1) if count > 1 else math.nan
    return ratio, spread / math.sqrt(count) / denominators.mean()


def _categories(benchmark: Benchmark) -> dict[str, list[int]]:
    """The examples behind each category's metric, which is named as in `acc.anatomy`."""
    members: dict[str, list[int]] = {}
    for number, example in enumerate(benchmark.examples if benchmark.task.has_categories else ()):
        name = re.sub(r"\W+", "_", example.category)
        members.setdefault(f"{_OF_EACH_KIND[benchmark.kind][0]}.{name}", []).append(number)
    return members
