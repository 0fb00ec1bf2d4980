"""Keeping credentials out of messages and logs, and of whatever a recipe is copied to."""

import fnmatch
import glob
import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"secret|passw|credential|(api|access|account|private)_?key|connection_string"
    r"|^token$|(api|auth|access|hf|hub|session|tracking|sas)_token",
    re.IGNORECASE,
)
# In these schemes, what comes before an @ is a bucket, a container or a repository.
_NAMES_BEFORE_AT = "".join(f"(?<!{name})" for name in ("oci", "azure", "az", "abfs", "abfss", "wasb", "wasbs", "hf"))
# Each keeps its first group. A URL that has been through `Path` has only one slash left.
_SECRET_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"((?<=\w)://?)[^/\s:]*:(?:(?!://)\S){0,4096}(?=@)",  # to the last @, as a password may hold / and @
        rf"((?<=\w){_NAMES_BEFORE_AT}://?)[^/\s?#]+(?=@)",
        r"((?:[?&;](?:sig|key|pwd|pass|auth)|passw(?:or)?d|secret|credentials?|signature|token"
        r"|(?:api|access|account|private|secret)[_-]?key)=)(?!(?:VALUE|null)\.(?:\s|$))[^&\s]+",  # but not our advice
    )
]


def without_secrets(value: Any) -> Any:
    """A copy without values under secret-sounding keys, secrets in URLs, or secrets from the environment."""
    # Values under 12 characters, like "testing", would match ordinary text by chance.
    named = (secret for name, secret in os.environ.items() if _SECRET_NAME.search(name) or name.endswith("_TOKEN"))
    return _hide(value, [secret for secret in named if len(secret) >= 12])


def could_be(saved: Any, value: Any) -> bool:
    """Whether `saved` is `value` with some of it hidden. How much depends on the release, and on the environment."""
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(could_be(saved[key], value[key]) for key in saved)
    if isinstance(saved, list) and isinstance(value, list | tuple):
        return len(saved) == len(value) and all(map(could_be, saved, value))
    if isinstance(saved, str) and isinstance(value, str) and HIDDEN in saved:
        return fnmatch.fnmatchcase(value, glob.escape(saved).replace(HIDDEN, "*"))
    return saved == value


def _hide(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: HIDDEN if _is_secret(key, inner) else _hide(inner, known) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_hide(inner, known) for inner in value]
    if isinstance(value, str):
        for secret in known:
            value = value.replace(secret, HIDDEN)
        for pattern in _SECRET_TEXT:
            value = pattern.sub(rf"\1{HIDDEN}", value)
    return value


def _is_secret(key: object, value: Any) -> bool:
    return bool(_SECRET_NAME.search(str(key))) and value is not None and not isinstance(value, bool)
