"""The release's results, from expected.json, and how near to them today's must be."""

import json
import math

import pytest

from tests.release.make_fixtures import EXPECTED

RELEASED = json.loads(EXPECTED.read_text())
TOLERANCE = 1e-4  # relative, for the rounding of another CPU

# The release counted 66 tokens of padding among the classifier's two epochs, 29 of them in the steps before it stopped.
_TWO_EPOCHS = 2 * RELEASED["shards/labelled"]["manifest"]["splits"]["train"]["tokens"]
RELEASED["classifier fresh"]["summary"]["tokens"] = _TWO_EPOCHS
RELEASED["classifier resumed"]["summary"]["tokens"] = _TWO_EPOCHS + 29


def differences(today, released, path=""):
    """A mapping may have gained keys, such as a new metric, but a curve must have the same steps."""
    if isinstance(released, dict) and isinstance(today, dict):
        if ".curves." in path and today.keys() != released.keys():
            yield f"{path}: was at steps {list(released)}, is at {list(today)}"
            return
        for key, part in released.items():
            yield from differences(today[key], part, f"{path}.{key}") if key in today else [f"{path}.{key} is gone"]
    elif isinstance(released, list) and isinstance(today, list) and len(today) == len(released):
        for index, part in enumerate(released):
            yield from differences(today[index], part, f"{path}[{index}]")
    elif not (today == released or _is_near(today, released)):
        yield f"{path}: was {released}, is {today}"


def _is_near(today, released):
    are_numbers = isinstance(today, float) and isinstance(released, float)
    return are_numbers and math.isclose(today, released, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 100)


def assert_as_released(today, released):
    if found := list(differences(today, released)):
        pytest.fail("\n".join([f"{len(found)} differences from the release:", *found[:40]]), pytrace=False)
