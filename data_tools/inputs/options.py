"""The flags that say how the inputs are read."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.flags import add_flags, check_choices, flag, flag_name

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "tokens", "spreadsheet", "html", "warc")
ROW_FORMATS = {"json", "jsonl", "csv", "tsv", "spreadsheet", "parquet", "arrow", "mds", "hf"}
# The scope of a flag: the formats that it applies to, and how a message names them.
_ROWS = (ROW_FORMATS, "rows, such as JSONL, CSV or Parquet")
_FILES = (set(FORMATS), "files")
_PLAIN_TEXT = ({"text"}, "plain text")
_ANY_TEXT = ({"text", "json", "jsonl", "csv", "tsv", "html", "warc"}, "text, JSON, CSV and web pages")
_CSV = ({"csv", "tsv"}, "CSV and TSV")
_TABLES = ({"csv", "tsv", "spreadsheet"}, "CSV, TSV and spreadsheets")
_HUB = ({"hf"}, "hf:// datasets")
_TOKENS = ({"tokens"}, "token files, such as train.bin")


@dataclass(frozen=True)
class ReadOptions:
    """Each field is both a flag and a keyword of `convert`. None leaves the choice to the reader."""

    text_field: str | None = flag("K", "the column that holds the text (default: found by its name)", scope=_ROWS)
    prompt_field: str | None = flag("K", "the column that holds the prompt of a pair", scope=_ROWS)
    response_field: str | None = flag("K", "the column that holds the response of a pair", scope=_ROWS)
    messages_field: str | None = flag("K", "the column that holds a chat's list of messages", scope=_ROWS)
    format: str | None = flag(None, "what the files are (default: by their names)", scope=_FILES, choices=FORMATS)
    include: str | None = flag("PATTERNS", "the files to take from folders and archives, such as '*.py,*.c'")
    split_on: str | None = flag(
        None, "what ends a document (default: file)", scope=_PLAIN_TEXT, choices=("file", "lines", "blank-lines")
    )
    separator: str | None = flag("TEXT", "text that ends a document, such as '<|endoftext|>'", scope=_PLAIN_TEXT)
    encoding: str | None = flag("NAME", "the encoding of files without a BOM (default: UTF-8)", scope=_ANY_TEXT)
    delimiter: str | None = flag("CHAR", "what separates CSV cells (default: found from the header)", scope=_CSV)
    no_quotes: bool = flag(None, "quotation marks in CSV and TSV files are ordinary text", False, scope=_CSV)
    hf_config: str | None = flag("NAME", "the config of hf:// datasets", scope=_HUB)
    hf_split: str | None = flag("NAME", "the split of hf:// datasets to train on (default: train)", scope=_HUB)
    token_dtype: str | None = flag(
        None, "the type of the ids in token files (default: uint16)", scope=_TOKENS, choices=("uint16", "uint32")
    )
    skip_bad: bool = flag(None, "leave out bad records, and list them, instead of stopping", False)
    label_field: str | None = flag("K", "the column that holds each text's class, for a classifier", scope=_ROWS)
    text_pair_field: str | None = flag("K", "with --text-field: the column of a second text to classify", scope=_ROWS)
    rejected_field: str | None = flag("K", "with --response-field: the column of a worse response", scope=_ROWS)
    exclude: Sequence[str] | None = flag("GLOB", "files or folders to leave out; may be repeated", action="append")
    no_header: bool = flag(None, "the first row is data, and the columns are named 1, 2, ...", False, scope=_TABLES)
    quote_char: str | None = flag("CHAR", "what quotes CSV cells (default: the double quotation mark)", scope=_CSV)

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) == "":
                raise InputError(f"{flag_name(field.name)} is empty. Give it a value, or leave it out.")
        check_choices(self)
        if bool(self.prompt_field) != bool(self.response_field):
            raise InputError("--prompt-field and --response-field name the two halves of a pair. Give both.")
        if self.rejected_field and self.response_field in (None, self.rejected_field):
            raise InputError("--rejected-field names the worse of two responses. Name the other with --response-field.")
        if sum(map(bool, [self.text_field, self.prompt_field, self.messages_field])) > 1:
            raise InputError("--text-field, --prompt-field and --messages-field each say what a row is. Give one.")
        if self.label_field and (self.prompt_field or self.messages_field or self.label_field == self.text_field):
            raise InputError("--label-field labels one text. Name that with --text-field, in another column.")
        if self.text_pair_field and self.text_field in (None, self.text_pair_field):
            raise InputError("--text-pair-field names the second of two texts. Name the first with --text-field.")
        if self.split_on and self.separator:
            raise InputError("--split-on and --separator both say where a document ends. Give one of them.")
        if self.delimiter and (len(unescape(self.delimiter)) != 1 or unescape(self.delimiter) in '\r\n"'):
            raise InputError(
                f"--delimiter {self.delimiter} is not a valid delimiter. Give one character, such as ';' or '\\t'."
            )
        if self.quote_char and (len(self.quote_char) != 1 or self.quote_char in f"\r\n{self.delimiter or ',;'}"):
            raise InputError(f"""--quote-char {self.quote_char} cannot quote a cell. Give one such as "'".""")
        if self.quote_char and self.no_quotes:
            raise InputError("--quote-char and --no-quotes both say how cells are quoted. Give one of them.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Give one such as cp1252 or utf-16-le.") from None

    def check_they_apply(self, formats: Collection[str]) -> None:
        """Refuse a flag that applies to none of these input formats."""
        if self.label_field and (others := set(formats) - _ROWS[0]):
            raise InputError(f"--label-field needs {_ROWS[1]}, and an input is {others.pop()}. Leave that one out.")
        for field in fields(self):
            if getattr(self, field.name) and (scope := field.metadata["scope"]) and scope[0].isdisjoint(formats):
                raise InputError(
                    f"{flag_name(field.name)} is for {scope[1]}, and the inputs are {', '.join(sorted(formats))}. "
                    "Leave it out, or say what they are with --format."
                )


def pop_read_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of `ReadOptions` from a function's keywords, and return them."""
    return {field.name: flags.pop(field.name) for field in fields(ReadOptions) if field.name in flags}


def unescape(typed: str) -> str:
    """Replace \\n and \\t, since real line breaks and tabs are hard to type in a shell."""
    return typed.replace("\\n", "\n").replace("\\t", "\t")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("reading the inputs"), ReadOptions)
