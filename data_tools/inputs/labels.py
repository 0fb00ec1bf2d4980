"""Turns a row that holds a text, or two, and a class into a record."""

import re
import reprlib

from data_tools.common.errors import Unusable
from data_tools.inputs.values import Values, value_of

# The two texts of a pair, by the names that GLUE and others give their columns.
TEXT_PAIRS = [
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
]
_LIST = re.compile(r"""\[\s*(['"].*|[\d\s.,+-]*)\]|\[.*,.*\]""", re.DOTALL)  # as JSON, Python or numpy write one
_ONE_CLASS = "A classifier chooses one class for each text. Give each row one name or whole number"


def label_of(name: str, values: Values) -> str:
    label = value_of(name, values)
    if isinstance(label, float) and label.is_integer():  # as a table with gaps stores whole numbers
        label = int(label)
    if label is None or label != label or not str(label).strip():
        raise Unusable(f"its label '{name}' is missing", "Label or remove it")
    if not isinstance(label, str | int) or _LIST.fullmatch(str(label).strip()):
        kind = "a score" if isinstance(label, float) else "a list" if isinstance(label, list | str) else "a mapping"
        cause = f"its label '{name}' is {reprlib.repr(label)}, which is {kind}, not a name or a whole number"
        raise Unusable(cause, _ONE_CLASS)
    return " ".join(str(label).split())
