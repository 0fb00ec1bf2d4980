"""The rows that the readers of tables and JSON produce."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_RECORD_BYTES = 128 * 2**20
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES // 2**20} MB"
SAVE_AS_TEXT = "Save so long a document as a text file, which has no limit"

# A place in the file, such as "line 3", and the values there by column.
Row = tuple[str, Mapping[str, Any]]


class BadRecord(NamedTuple):
    """Yielded in place of a record that cannot be used, so that the reader can continue past it."""

    place: str
    cause: str
    mend: str = "Fix or remove it"  # the fix, for the message

    def message(self, file: str) -> str:
        return f"{self.summary(file)}. {self.mend}."

    def refusal(self, file: str) -> str:
        """The message of a command that has --skip-bad."""
        return f"{self.summary(file)}. {self.mend}, or pass --skip-bad to leave out such records."

    def summary(self, file: str) -> str:
        return f"{file}, {self.place}: {self.cause}"
