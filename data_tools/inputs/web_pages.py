"""Reads HTML files, and the pages of a crawl in WARC or WET files. A page becomes its main text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import redirect_stderr
from itertools import accumulate
from typing import Any

from data_tools.common.errors import InputError, import_extra
from data_tools.common.text import bom_encoding
from data_tools.inputs.choosing import Choices
from data_tools.inputs.decoding import NAME_THE_ENCODING, full_of_nuls, undecodable_cause
from data_tools.inputs.formats import recognise
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import MAX_RECORD_BYTES, TOO_LARGE, BadRecord
from data_tools.inputs.source import Source

_DEEPEST = 2000  # `div` elements within each other. The time to find the main text grows with the square of that
_HEAD_BYTES = 2**16
_COMMENT = re.compile(r"<!--.*?(-->|\Z)", re.DOTALL)
# Browsers read each of these encodings as its superset.
_SUPERSETS = {
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "gbk": "gb18030",
    "big5": "big5hkscs",
    "iso8859-11": "cp874",
}
_CLOSED_AS_XML = re.compile(r"<(title|script|style)\b[^<>]*/>", re.IGNORECASE)  # in HTML it would hold all the rest
# Sphinx and others make a section's id from its heading, and one such as "related-work" would be taken for a menu.
_SECTION_ID = re.compile(r'(<section|<div class="section") id="[^"<>]*"')
_META_CHARSET = re.compile(r"""<(?:meta[^<>]*?charset|\?xml[^<>]*?encoding)\s*=\s*["']?\s*([\w-]+)""", re.IGNORECASE)
_HEADER_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_PAGE_TYPES = ("text/html", "application/xhtml+xml", "text/plain")

Page = tuple[str, str | BadRecord]  # a place in the file, and the text there


def html_page(source: Source, options: ReadOptions) -> Page:
    with source.open() as file:
        return "line 1", _text_of(file.read(MAX_RECORD_BYTES), "text/html", "line 1", source, options)


def crawled_pages(source: Source, options: ReadOptions, choices: Choices) -> Iterator[Page]:
    """The pages of a crawl. Requests and metadata are skipped, and other responses are counted in `choices`."""
    warcio = import_extra("warcio.archiveiterator", "web", f"Reading {source.name}")
    with source.open() as file:
        file.read(3 * file.peek(3).startswith(b"\xef\xbb\xbf"))
        records, number = warcio.WARCIterator(file), 0
        while True:
            place = f"record {(number := number + 1)}"
            try:
                if (record := next(records, None)) is None:
                    return
            except (warcio.ArchiveLoadFailed, AttributeError):  # the latter for a header that is cut short
                raise source.damaged(f"{place} does not begin as a WARC record does") from None
            holds_content = record.rec_type in ("conversion", "resource", "response")
            content_type = _page_type(record) if holds_content else None
            content = record.content_stream().read(MAX_RECORD_BYTES) if content_type else b""
            with redirect_stderr(io.StringIO()):  # the library's own warning
                records.read_to_end()
            if records.err_count or record.length is None or record.raw_stream.limit:
                raise InputError(
                    f"{source.name}, {place}: its length is not the one in its header. The file is cut short, or an "
                    "editor has changed its line ends or its encoding. Download it again."
                )
            packing = record.http_headers.get_header("Content-Encoding", "").lower() if record.http_headers else ""
            if content_type and packing == "zstd":
                yield place, BadRecord(place, "it was sent compressed with zstd", "Crawl it again without that")
            elif content_type and ("html" not in content_type or not recognise(content[:_HEAD_BYTES])):
                is_cut = bool(record.rec_headers.get_header("WARC-Truncated"))
                yield place, _text_of(content, content_type, place, source, options, is_cut)
            else:
                choices.other_responses += holds_content


def _page_type(record: Any) -> str | None:
    """The content type of a record that holds a page."""
    if record.rec_type == "conversion":
        return "text/plain; charset=utf-8"
    if (http := record.http_headers) and http.get_statuscode() != "200":
        return None
    content_type = (http.get_header("Content-Type", "text/html") if http else record.content_type or "").lower()
    is_about_the_crawl = str(record.rec_headers.get_header("WARC-Target-URI")).startswith("metadata:")  # wget's log
    return content_type if content_type.strip().startswith(_PAGE_TYPES) and not is_about_the_crawl else None


def _text_of(
    content: bytes, content_type: str, place: str, source: Source, options: ReadOptions, is_cut: bool = False
) -> str | BadRecord:
    if len(content) >= MAX_RECORD_BYTES:
        return BadRecord(place, TOO_LARGE)
    if not (bom_encoding(content) or options.encoding) and (bad := full_of_nuls(content[:_HEAD_BYTES], place)):
        return bad
    for encoding in _encodings(content, content_type, source, options):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(content, final=not is_cut)
        except UnicodeError as error:
            cause = undecodable_cause(error)
        else:
            return _main_text(text, place, source) if "html" in content_type else text.replace("\r\n", "\n")
    return BadRecord(place, cause, NAME_THE_ENCODING)


def _encodings(content: bytes, content_type: str, source: Source, options: ReadOptions) -> list[str]:
    """The encodings to try. UTF-8 is first: a re-saved page keeps its old label, and little else is valid UTF-8."""
    if by_bom := bom_encoding(content):
        return [by_bom]
    head = _COMMENT.sub("", content[:_HEAD_BYTES].decode("latin-1")) if "html" in content_type else ""
    label = _HEADER_CHARSET.search(content_type) or _META_CHARSET.search(head)
    declared = None
    if label and not label[1].lower().startswith(("utf", "ucs", "unicode")):  # a page in UTF-16 has a BOM
        names = import_extra("resiliparse.parse.encoding", "web", f"Reading {source.name}")
        declared = codecs.lookup(names.map_encoding_to_html5(label[1].lower())).name
    others = list(filter(None, [_SUPERSETS.get(declared or "", declared), options.encoding]))
    return others if others and content.isascii() else ["utf-8", *others]


def _main_text(html: str, place: str, source: Source) -> str | BadRecord:
    html2text = import_extra("resiliparse.extract.html2text", "web", f"Reading {source.name}")
    steps = (-1 if closes else 1 for closes in re.findall(r"<(/?)div\b", html, re.IGNORECASE))
    if max(accumulate(steps), default=0) > _DEEPEST:
        return BadRecord(place, f"its elements nest over {_DEEPEST:,} deep")
    html = _SECTION_ID.sub(r"\1", _CLOSED_AS_XML.sub("", html))
    return html2text.extract_plain_text(html, main_content=True, alt_texts=False).strip()
