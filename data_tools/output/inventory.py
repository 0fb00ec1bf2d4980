"""Distinguishes the converter's own files from those of other programs, which use the same names."""

import json
import re
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields
from typing import Any

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.output.journal import Journal
from data_tools.output.manifest import FILENAME, SPLITS, UNFINISHED, Manifest
from data_tools.output.shards import INDEX

# The manifest and the indexes explain every file but the tokenizer's, so this lists those. The first release had none.
TOKENIZER_LIST = ".tokenizer-files.json"
_LIST_VERSION = 1
_OUR_NAMES = re.compile(
    r"""(manifest|unfinished|\.tokenizer-files)\.json
    | (train|val|test) / (index\.json | shard\.\d{5,}\.mds)
    | tokenizer / ( (tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json | (vocab|merges)\.txt
                  | (tokenizer|spiece|spm|sentencepiece\.bpe)\.model | chat_template\.(jinja|json) )""",
    re.VERBOSE,
)
_HALF_WRITTEN = re.compile(r"(.*/|)\.([^/]+)\.[0-9a-f]{8}\.tmp")  # what a kill leaves of an atomic write
_UNREADABLE = object()  # the content of a file that is absent, or is not JSON


@dataclass(frozen=True)
class Inventory:
    own: dict[str, int]  # the size of each file that the converter wrote
    foreign: list[str]  # files that it did not write, under names that it uses
    journal: Journal | None

    @classmethod
    def take(cls, out: Store) -> "Inventory":
        sizes = _files(out)
        journal = Journal.read(out) if UNFINISHED in sizes else None
        own = _recognise(out, sizes, journal)
        for name in sizes:
            if (half := _HALF_WRITTEN.fullmatch(name)) and _OUR_NAMES.fullmatch(half[1] + half[2]):
                own.add(name)
        foreign = [name for name in sizes if name not in own and _OUR_NAMES.fullmatch(name)]
        return cls({name: size for name, size in sizes.items() if name in own}, foreign, journal)


def is_tokenizer_file(name: str) -> bool:
    return bool(_OUR_NAMES.fullmatch(f"tokenizer/{name}"))


def list_tokenizer(out: Store, names: Iterable[str]) -> None:
    """Record the tokenizer's files as ours, before they are written."""
    (out / TOKENIZER_LIST).write(json.dumps({"format_version": _LIST_VERSION, "files": sorted(names)}).encode())


def _files(out: Store) -> dict[str, int]:
    sizes = out.files()
    for folder in (*SPLITS, "tokenizer"):
        if not out.is_remote and (out / folder).path.is_symlink():  # a listing skips a link, and a write follows it
            sizes |= {f"{folder}/{name}": size for name, size in (out / folder).files().items()}
    return sizes


def _recognise(out: Store, sizes: dict[str, int], journal: Journal | None) -> set[str]:
    """Nothing is ours unless some file proves that a conversion is here. If one does, damaged files are ours too."""

    def content(name: str) -> Any:
        try:
            return json.loads((out / name).read()) if name in sizes else _UNREADABLE
        except (FileNotFoundError, ValueError):
            return _UNREADABLE

    try:
        manifest = Manifest.read(out) if FILENAME in sizes else None
    except InputError:
        manifest = None
    indexes = {split: content(f"{split}/{INDEX}") for split in SPLITS}
    tokenizer = _listed(content(TOKENIZER_LIST))
    if not (manifest or journal or tokenizer or any(map(_own_shards, indexes.values()))):
        return set()

    named = set(filter(_OUR_NAMES.fullmatch, sizes))
    own = {TOKENIZER_LIST} | (tokenizer or {name for name in named if name.startswith("tokenizer/")})
    if manifest or _is_like_a_manifest(content(FILENAME)):
        own.add(FILENAME)
    if journal or content(UNFINISHED) is _UNREADABLE:
        own.add(UNFINISHED)
    for split, index in indexes.items():
        summary, shards = manifest.splits.get(split) if manifest else None, _own_shards(index)
        is_damaged = index is _UNREADABLE or index in ({}, {"shards": [], "version": 2})
        if shards and not journal and (not summary or summary.rows == sum(shards.values())):
            own |= {f"{split}/{name}" for name in (INDEX, *shards)}
        elif shards or (is_damaged and (journal or summary or not manifest)):
            own |= {name for name in named if name.startswith(f"{split}/")}
    return own


def _listed(listing: Any) -> set[str]:
    try:
        return {f"tokenizer/{name}" for name in listing["files"]} if listing["format_version"] else set()
    except (KeyError, TypeError):
        return set()


def _own_shards(index: Any) -> dict[str, int]:
    """The rows of each shard, if the converter wrote this index. streaming's writer records its limit on the size."""
    try:
        entries = index["shards"]
        if all({"tokens", "length"} <= set(entry["column_names"]) and not entry["size_limit"] for entry in entries):
            return {entry["raw_data"]["basename"]: int(entry["samples"]) for entry in entries}
    except (KeyError, TypeError, ValueError):
        pass
    return {}


def _is_like_a_manifest(content: Any) -> bool:
    """Whether it could be ours: damaged, or from a later release."""
    if not isinstance(content, dict):
        return content is _UNREADABLE
    required = {field.name for field in fields(Manifest) if field.default is field.default_factory is MISSING}
    return content.keys() <= {field.name for field in fields(Manifest)} or content.keys() >= required
