"""Finds the labels that are not the classes that their author means: scores, lists, and several spellings of one."""

import logging
import re
from collections import Counter, defaultdict

from data_tools.common.errors import InputError

log = logging.getLogger(__name__)

_MOST_GRADES = 20  # such as half stars. More different fractions than this are measurements
_FEWEST_ROWS = 3  # in a class, on average
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


def check_classes(sizes: Counter[str]) -> None:
    """Refuse labels that are scores, and warn of doubtful ones. `sizes` counts the rows of each label."""
    numbers = {label: float(label.replace(",", ".")) for label in sizes if _NUMBER.fullmatch(label)}
    fractions = [label for label, number in numbers.items() if not number.is_integer()]
    are_sparse = sizes.total() < _FEWEST_ROWS * len(sizes)
    made = f"{sizes.total():,} rows would make {len(sizes):,} classes"
    if fractions and 2 * len(numbers) > len(sizes):
        if len(fractions) > _MOST_GRADES or are_sparse:
            raise InputError(
                f"The labels are scores, such as {fractions[0]}, and {made}. A classifier cannot predict a number. "
                "Group the scores into a few named classes. If they are codes, put a letter before each."
            )
        log.warning(f"Labels such as {fractions[0]} are taken as names of classes, with no order among them.")
    elif are_sparse and len(sizes) > _MOST_GRADES:
        log.warning(f"Most labels are rare: {made}. Check that --label-field names a class, not a score or an id.")
    for label in sizes:
        parts = re.split(r"\s*[,;|]\s*", label)
        if len(parts) > 1 and label not in numbers and all(part in sizes for part in parts):
            log.warning(f"The label '{label}' looks like a list of others. It is taken as one class of its own.")
            break
    _warn_of_spellings(sizes, numbers)


def _warn_of_spellings(sizes: Counter[str], numbers: dict[str, float]) -> None:
    alike = defaultdict(list)
    for label in sorted(sizes):
        alike[numbers.get(label, re.sub(r"[\W_]+", "", label.casefold()) or label)].append(label)
    if groups := [" and ".join(map(repr, labels)) for labels in alike.values() if len(labels) > 1]:
        more = f", and {len(groups) - 5:,} more" if len(groups) > 5 else ""
        log.warning(
            f"Labels that differ only in case or punctuation are separate classes: {'; '.join(groups[:5])}{more}. "
            "If they mean the same, spell them alike."
        )
