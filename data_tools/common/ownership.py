"""Which files in a folder this program wrote. It replaces and deletes no others, whatever flag it is given."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from data_tools.common.errors import InputError
from data_tools.common.storage import Store

FILENAME = ".composer-lm-files.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class OwnFiles:
    """A list in the folder names our files. A name is added before its file is written, so a kill leaves none out.

    The first release kept no list. For a folder without one, `recognise` gives the names that are ours.
    """

    folder: Store
    recognise: Callable[[], Iterable[str]] = tuple

    def names(self) -> set[str]:
        listed = self._listed()
        return set(self.recognise()) if listed is None else listed

    def check(self, names: Collection[str], fix: str) -> None:
        """Refuse if a file that is not ours has one of these names. `fix` completes "Move it away, or ..."."""
        for name in sorted(set(names) - self.names()):
            if (self.folder / name).version():
                raise not_ours(self.folder / name, fix)

    def claim(self, names: Collection[str], fix: str) -> None:
        """Check these names, and add them to the list."""
        self.check(names, fix)
        self._write(self.names() | set(names))

    def release(self, names: Collection[str]) -> None:
        """Take the names of files that have been removed off the list."""
        self._write(self.names() - set(names))

    def _listed(self) -> set[str] | None:
        try:
            listing = json.loads((self.folder / FILENAME).read())
            if listing["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.folder} was written by a newer composer-lm. Upgrade it.")
            return set(listing["files"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.folder / FILENAME} is damaged. Delete that file.") from None

    def _write(self, names: set[str]) -> None:
        if names != self._listed():
            listing = {"format_version": FORMAT_VERSION, "files": sorted(names)}
            (self.folder / FILENAME).write(json.dumps(listing, indent=2).encode())


def not_ours(file: Store, fix: str) -> InputError:
    return InputError(f"{file} was not written by composer-lm, and would be lost. Move it away, or {fix}")


def is_among(output: Store, inputs: Iterable[object]) -> bool:
    """Whether one of a command's inputs, however it is spelt, is the place that the command would write."""
    scheme = output.url.rpartition("://")[0]  # an input may have one that a `Store` refuses
    alike = (str(given) for given in inputs if given and str(given).rpartition("://")[0] == scheme)
    return any(Store(given).place == output.place for given in alike)
