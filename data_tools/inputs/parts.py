"""Divides a corpus into parts that are read independently: groups of small files, and spans of large JSONL files."""

import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from data_tools.common.errors import InputError
from data_tools.common.records import Answered, Labelled, LongText, TokenFile, texts
from data_tools.common.storage import is_url
from data_tools.inputs.corpus import Corpus, Entry
from data_tools.inputs.json_rows import can_be_read_in_spans
from data_tools.inputs.source import Source, Span, local_version

PART_BYTES = (2**20, 2**23)  # min and max. A small corpus gets small parts, so that all workers have some
_PARTS_WANTED = 16
_FILE_BYTES = 4096  # the cost of opening a file, as bytes of a part
_RECORD_CHARACTERS = 64  # the overhead of a record in memory, as characters
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Part:
    split: str
    sources: tuple[Source, ...]
    most: int  # roughly the most characters in one `Group` of its records

    @property
    def size(self) -> int:
        return sum(source.stored_bytes for source in self.sources)

    @property
    def span(self) -> Span | None:
        return self.sources[0].span


@dataclass
class Group:
    """Consecutive records of a part, as many as fit in memory. A long document or a token file is alone in one."""

    entries: list[Entry]
    is_last: bool = False
    error: str = ""  # the error that stopped the reading after these entries


def parts_of(corpus: Corpus) -> list[Part]:
    """Divide the corpus. The parts depend only on the files, and the shards do not depend on the parts."""
    size = min(max(2 ** (corpus.size // _PARTS_WANTED).bit_length(), PART_BYTES[0]), PART_BYTES[1])
    size, parts = size if corpus.size else PART_BYTES[1], []
    for split, sources in corpus.sources.items():
        room, groups = 0, list[list[Source]]()
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            large = threads.map(partial(_spans, corpus, size), (each for each in sources if each.size > size))
            for source in (span for each in sources for span in (next(large) if each.size > size else [each])):
                needed = size if source.span else source.size + _FILE_BYTES
                if needed > room:
                    room = size
                    groups.append([])
                room -= needed
                groups[-1].append(source)
        parts += [Part(split, tuple(group), size * 3 // 2) for group in groups]
    return parts


def _spans(corpus: Corpus, size: int, source: Source) -> list[Source]:
    with suppress(InputError):  # the error is reported when the file is read
        if not corpus.options.label_field and can_be_read_in_spans(source, corpus.options):
            version = source.store.status().version if is_url(source.name) else source.version
            spans = (Span(start, min(start + size, source.size)) for start in range(0, source.size, size))
            return [replace(source, span=span, version=version) for span in spans]
    return [source]


def read_groups(corpus: Corpus, part: Part, on_read: Callable[[int], object] | None = None) -> Iterator[Group]:
    entries: list[Entry] = []
    size = 0
    try:
        for source in _in_memory(part.sources):
            for entry in corpus.entries(part.split, source, on_read):
                record = entry[2]
                if type(record) is str:
                    size += len(record) + _RECORD_CHARACTERS
                elif isinstance(record, LongText | TokenFile):
                    if entries:
                        yield Group(entries)
                    entries, size = [], part.most
                else:
                    size += sum(map(len, texts(record))) if isinstance(record, Answered | Labelled) else 0
                    size += 4 * _RECORD_CHARACTERS
                entries.append(entry)
                if size >= part.most:
                    yield Group(entries)
                    entries, size = [], 0
            _require_unchanged(source)
    except InputError as error:
        yield Group(entries, is_last=True, error=str(error))
    else:
        yield Group(entries, is_last=True)


def _in_memory(sources: tuple[Source, ...]) -> Iterator[Source]:
    """The sources, with small remote objects fetched in parallel and kept, as a reader opens a file several times."""
    if len(sources) == 1 or not any(is_url(source.name) for source in sources):
        return iter(sources)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return threads.map(_fetched, sources)


def _fetched(source: Source) -> Source:
    with suppress(OSError, InputError):
        if is_url(source.name) and source.format != "hf":
            return replace(source, opener=partial(io.BytesIO, source.store.read()))
    return source


def _require_unchanged(source: Source) -> None:
    """Refuse a file that has changed. A remote object that is read whole is checked by `ReadAhead` instead."""
    if source.copy or not source.version or (is_url(source.name) and not source.span):
        return
    with suppress(FileNotFoundError):
        now = source.store.version() if is_url(source.name) else local_version(os.stat(source.store.url))
        if now == source.version:
            return
    raise InputError(f"The input changed during the conversion: {source.name}. Once it is final, run again.")
