"""Which files of a folder or an archive are read: by their suffixes, --include and --exclude."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from wcmatch import glob

from data_tools.inputs.formats import ARCHIVES, UNREADABLE, format_by_name, is_markup
from data_tools.inputs.options import ReadOptions

NOTHING_CHOSEN = (
    "There is nothing to convert in {}: no file there has a known suffix or matches --include, or --exclude has "
    "left them all out. Choose some with --include, such as --include '*.py'."
)
_LATER_FORMATS = ("spreadsheet", "html", "warc", *ARCHIVES)  # which the first release passed over in a folder
_NAMES_KEPT = 3


@dataclass
class Choices:
    """What was chosen and what was skipped, for the report to the user."""

    formats: set[str] = field(default_factory=set)
    skipped: int = 0
    skipped_names: list[str] = field(default_factory=list)  # the first few
    used_patterns: set[str] = field(default_factory=set)  # of --exclude
    other_responses: int = 0  # in WARC files: errors, redirections, images and the like

    def skip(self, name: str) -> None:
        self.add(Choices(skipped=1, skipped_names=[name]))

    def take(self) -> "Choices":
        """Return what has been recorded so far, and reset this object."""
        taken = replace(self)
        vars(self).update(vars(Choices()))
        return taken

    def add(self, other: "Choices") -> None:
        self.formats |= other.formats
        self.skipped += other.skipped
        self.skipped_names = (self.skipped_names + other.skipped_names)[:_NAMES_KEPT]
        self.used_patterns |= other.used_patterns
        self.other_responses += other.other_responses


@dataclass(frozen=True)
class Chooser:
    options: ReadOptions
    choices: Choices
    as_first_release: bool = False

    def format_of(self, name: str) -> str | None:
        """The format that a name implies, or None. The first release had no rule for HTML and other markup."""
        format = format_by_name(name)
        return None if self.as_first_release and (format == "html" or is_markup(name)) else format

    def format_within(self, path: str, folder: str = "", archive: str = "") -> str | None:
        """The format of the file at this path within a folder or an archive. None if it is not to be read."""
        format, given = self.format_of(path), self.options.format
        includes = patterns_in(self.options.include)
        # A pattern such as *.zip has chosen the archive, and says nothing about the files in it.
        includes = [each for each in includes if not (format_by_name(each) in ARCHIVES and _matches(archive, each))]
        is_hidden = any(part.startswith((".", "~$")) and part != ".." for part in PurePosixPath(path).parts)
        if is_hidden or self.excludes(path, folder or archive) or (self.as_first_release and format in _LATER_FORMATS):
            return None
        if not includes:
            is_chosen = format not in (None, UNREADABLE)
        else:
            is_readable = format != UNREADABLE or bool(given) or is_markup(path)
            is_chosen = is_readable and any(_matches(path, pattern) for pattern in includes)
        if not is_chosen:
            return None
        return format if format in ARCHIVES else given or (format if format and format != UNREADABLE else "text")

    def excludes(self, path: str, folder: str) -> bool:
        """Whether --exclude names the file, or a folder on its `path`. A pattern with a slash sees `folder` too."""
        patterns = patterns_in(self.options.exclude)
        found = {each for each in patterns if _matches(f"{folder}/{path}" if "/" in each[:-1] else path, each, "/**")}
        self.choices.used_patterns |= found
        return bool(found)


def patterns_in(given: Any) -> list[str]:
    """The patterns in a flag's value or values, each of which may list several between commas."""
    listed = given if isinstance(given, str) else ",".join(given or ())
    return list(filter(None, map(str.strip, listed.split(","))))


def _matches(path: str, pattern: str, ending: str = "") -> bool:
    return _matcher(pattern, ending).match(re.sub(r"^(\.{0,2}/)+", "", path))


@cache
def _matcher(pattern: str, ending: str) -> Any:
    anywhere = f"**/{pattern.removeprefix('./').strip('/')}"
    return glob.compile([anywhere, anywhere + ending], flags=glob.GLOBSTAR | glob.DOTGLOB | glob.IGNORECASE)
