"""Finds the format of an input file, from its name or its first bytes."""

import os
import re

from data_tools.inputs.source import COMPRESSED_SUFFIX
from data_tools.inputs.token_files import TOKEN_FILE

UNREADABLE = "unreadable"
ARCHIVES = ("zip", "tar")
DESCRIPTIONS = {"warc": "a WARC file", "zip": "a zip archive", "tar": "a tar archive"}
DESCRIPTIONS |= {"parquet": "a Parquet file", "arrow": "an Arrow file"}

_SUFFIXES = {
    "text": ".txt .text .md .markdown .rst",
    "jsonl": ".jsonl .ndjson",
    "json": ".json",
    "csv": ".csv",
    "tsv": ".tsv .tab",
    "spreadsheet": ".xlsx .xlsm .xlsb .xls .ods",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .arrows .feather",
    "mds": ".mds",
    "html": ".html .htm .xhtml",
    "warc": ".warc .wet",
    "zip": ".zip",
    "tar": ".tar .tgz .tbz2 .txz .tzst",
}
_FORMATS = {suffix: format for format, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}

# What is not read, by its suffixes and by how it begins. A file of an unknown kind would be taken for text.
_MARKUP = {"XML": ".xml", "a notebook": ".ipynb", "e-mail": ".mbox .eml .mht .mhtml", "an SVG image": ".svg"}
_BINARY = {
    "a PDF file": (".pdf", rb"%PDF-\d"),
    "an office document": (".doc .docx .odt .ppt .pptx .odp .numbers .pages", rb"\xd0\xcf\x11\xe0\xa1\xb1"),
    "an RTF file": (".rtf", rb"\{\\rtf\d"),
    "an e-book": (".epub .mobi .djvu", rb"AT&TFORM"),
    "a 7z or RAR archive": (".7z .rar", rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07"),
    "a software package": (".deb .rpm", rb"!<arch>\n|\xed\xab\xee\xdb"),
    "compressed with LZ4, Brotli or Snappy": (".lz4 .br .snappy", rb"\x04\x22\x4d\x18"),
    "an image": (".png .jpg .jpeg .gif .webp .tif .tiff", rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0\xe1]|GIF8[79]a"),
    "sound or video": (".wav .mp3 .flac .ogg .mp4", rb"RIFF....(WAVE|WEBP|AVI )|OggS\0|\0...ftyp"),
    "a database": (".sqlite .sqlite3 .db", rb"SQLite format 3\0"),
    "an Avro, ORC or HDF5 file": (".avro .orc .h5 .hdf5", rb"Obj\x01|\x89HDF\r\n"),
    "a file of arrays or Python objects": (".bin .npy .npz .pkl .pickle .pt .safetensors", rb"\x93NUMPY"),
    "a program": (".exe .so", rb"\x7fELF"),
    "a WAT or ARC file of a crawl": (".wat .arc", rb"filedesc://"),
}
_UNREAD = _MARKUP | {kind: suffixes for kind, (suffixes, _) in _BINARY.items()}
_UNREAD_BY_SUFFIX = {suffix: kind for kind, suffixes in _UNREAD.items() for suffix in suffixes.split()}
_BEGINNINGS = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0|\xff\xff\xff\xff",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb".{257}ustar(\0|  \0)",
    "warc": rb"(\xef\xbb\xbf)?WARC/\d\.\d+\r?\n",
} | {kind: beginning for kind, (_, beginning) in _BINARY.items()}
_PATTERNS = {kind: re.compile(beginning, re.DOTALL) for kind, beginning in _BEGINNINGS.items()}
_HTML = re.compile(rb"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype\s+html|html[\s>])", re.IGNORECASE | re.DOTALL)


def format_by_name(name: str) -> str | None:
    if TOKEN_FILE.search(COMPRESSED_SUFFIX.sub("", name)):
        return "tokens"
    return UNREADABLE if unread_kind(name) else _FORMATS.get(_suffix(name))


def unread_kind(name: str) -> str | None:
    """What a file is, in words, if its name shows that it is of a format that is not read."""
    return _UNREAD_BY_SUFFIX.get(_suffix(name))


def is_markup(name: str) -> bool:
    """Whether it is of a format that is not read, but that is text all the same, as in a corpus of code."""
    return unread_kind(name) in _MARKUP


def format_by_content(head: bytes) -> str:
    """The format of a pipe, or of a file with an unknown suffix."""
    if found := recognise(head):
        return found if found in DESCRIPTIONS else UNREADABLE
    ascii_only = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff")  # whatever the BOM and the width of a character
    if _HTML.match(ascii_only):
        return "html"
    if re.match(rb"\s*<(\?xml\s|mediawiki\s)", ascii_only):
        return UNREADABLE
    return "json" if re.match(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', ascii_only) else "text"


def recognise(head: bytes) -> str | None:
    """For bytes that no plain text begins with: their format if it is read, and otherwise what they are, in words."""
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(head)), None)


def is_bookkeeping(name: str, beside_mds: bool, beside_arrow: bool) -> bool:
    """Whether this is a metadata file of the `streaming` or `datasets` library, and so holds no documents."""
    name = os.path.basename(name)
    if name == "index.json":
        return beside_mds
    return beside_arrow and name in ("dataset_info.json", "dataset_dict.json", "state.json")


def _suffix(name: str) -> str:
    return os.path.splitext(COMPRESSED_SUFFIX.sub("", re.sub(r"(?<=\.mds)\.\w+$", "", name)).lower())[1]
