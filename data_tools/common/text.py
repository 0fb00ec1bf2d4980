"""Turns the bytes of a text file into text, and keeps a line of JSON one line."""

import json
import re

_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def bom_encoding(head: bytes) -> str | None:
    """The encoding that the BOM at the start of a file names, if it has one."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def decode(data: bytes) -> str:
    """The text of a whole file, which is UTF-8 unless it has a BOM. Raises `UnicodeDecodeError`."""
    return data.decode(bom_encoding(data) or "utf-8")


def escape_line_breaks(json_text: str) -> str:
    """Escape the three characters that JSON allows raw, and that many readers take for the end of a line."""
    return _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", json_text)
