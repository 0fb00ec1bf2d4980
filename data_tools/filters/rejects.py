"""Writes --rejects: each document that was read and left out, with the reason and its place."""

import io
import os
import re
from itertools import chain
from pathlib import Path

import orjson

from data_tools.common.errors import InputError
from data_tools.common.options import ConvertOptions
from data_tools.common.storage import Store, is_url
from data_tools.common.text import escape_line_breaks
from data_tools.common.work import Work
from data_tools.common.workers import Workers
from data_tools.filters.chunks import BAD, SELECT, KeptChunk
from data_tools.filters.curation import Reason, text_of
from data_tools.filters.decisions import DUPLICATE, NEAR_DUPLICATE
from data_tools.filters.survey import Survey
from data_tools.inputs import hub
from data_tools.inputs.formats import format_by_name
from data_tools.inputs.source import COMPRESSED_SUFFIX

_BEGINNING = re.compile(rb'\Z|\{"reason":".*?","file":".*?","line":\d+,"(sheet|text)":')


def check_rejects_file(options: ConvertOptions) -> None:
    """Refuse a --rejects that would replace anything but an earlier file of rejects."""
    file, out = _resolved(str(options.rejects)), Store(str(options.out))
    name = f"--rejects {options.rejects}"
    if format_by_name(file.url) not in (None, "json", "jsonl") or COMPRESSED_SUFFIX.search(file.url):
        raise InputError(f"{name} would hold JSON lines. End its name in .jsonl.")
    is_special = not file.is_remote and file.path.exists() and not file.path.is_file()
    if is_special or file.place == out.place or (file.is_in(out) and not file.url.endswith(".jsonl")):
        raise InputError(f"{name} is a folder, a pipe or a part of --out. Give a file's name, such as rejects.jsonl.")
    inputs = chain(options.inputs, options.val or (), options.test or (), options.decontaminate or ())
    if file.place in (Store(str(each)).place for each in inputs if not str(each).startswith(hub.SCHEME)):
        raise InputError(f"{name} is an input too. Give another name.")
    if file.version():
        with io.BufferedReader(file.open()) as earlier:
            if not _BEGINNING.match(earlier.read(2**14)):
                raise InputError(f"{name} is there already, and holds something else. Give another name.")
    file.parent.check_writable()


def _resolved(name: str) -> Store:
    """Follow a symbolic link, so that its target is written and the link stays."""
    return Store(name if is_url(name) else Store(name).place)


def write_rejects(name: str, survey: Survey, workers: Workers, scratch: Path) -> None:
    chunks = [(each, survey.lines_before.get(each.name, 0)) for each in survey.chunks if each.documents < each.rows]
    with workers.pool(survey.work, len(chunks)) as pool, (scratch / "rejects").open("wb") as whole:
        whole.writelines(pool.map(_rejects_in, chunks))
    _resolved(name).patient().upload(scratch / "rejects")


def _rejects_in(work: Work, placed: tuple[KeptChunk, int]) -> bytes:
    (chunk, lines_before), lines = placed, []
    table, content = chunk.read(work)
    for verdict, file, place, record in zip(table.rows["verdict"].tolist(), *content, strict=False):
        if verdict and (reason := table.reasons[verdict]) != BAD:
            sheet, _, number = place.rpartition(" ")
            row = {
                "reason": _in_words(reason),
                "file": os.fsencode(file).decode(errors="replace"),
                "line": int(number) + lines_before,
            }
            row |= {"sheet": sheet[len("sheet '") : -len("', row")]} if sheet.startswith("sheet") else {}
            lines.append(orjson.dumps(row | {"text": text_of(record)}, option=orjson.OPT_APPEND_NEWLINE))
    return escape_line_breaks(b"".join(lines).decode()).encode()


def _in_words(reason: Reason) -> str:
    return reason[1] if reason[0] == SELECT or reason in (DUPLICATE, NEAR_DUPLICATE) else ": ".join(reason)
