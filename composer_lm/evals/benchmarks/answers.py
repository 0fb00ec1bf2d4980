"""Where a generated answer ends, and whether it is right."""

import re
import string

from composer_lm.data.benchmarks.examples import Example
from composer_lm.data.benchmarks.prompts import Benchmark

# A sign or a decimal point changes a number, so those stay.
_PUNCTUATION = re.compile(rf"(?![.-]\d)[{re.escape(string.punctuation)}‘’“”´]")


def end_of(text: str, benchmark: Benchmark) -> int | None:
    """How much of a generated text counts, or None if the model is still writing its answer."""
    cot, stops = benchmark.cot_delimiter, benchmark.task.early_stopping_criteria
    start = len(text) - len(text.lstrip())
    usual = ["\n\n", "\nQuestion:"] if cot else ["\n"]
    ends = [text.find(stop, start) for stop in (usual if stops is None else stops)]
    if cot and cot in text:
        ends.append(text.find("\n", text.index(cot) + len(cot) + 1))
    return min((end for end in ends if end >= 0), default=None)


def is_right(text: str, example: Example, benchmark: Benchmark) -> bool:
    if cot := benchmark.cot_delimiter:
        text = text.split(cot, 1)[-1]
    plain = _normalized if benchmark.task.do_normalization else str.strip
    return plain(text) in map(plain, (example.options[0][1], *example.aliases))


def _normalized(text: str) -> str:
    """An answer that is only an article or a mark, such as the choice A, is kept."""
    words = _PUNCTUATION.sub("", text.casefold()).split() or text.split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)
