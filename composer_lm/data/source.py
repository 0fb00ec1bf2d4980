"""One split of a converted corpus, found and checked without reading a row. No torch here."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from composer_lm.data.foundry.shards import describe_foreign, find_foreign
from composer_lm.data.index import ShardIndex, read_index, stored_name
from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.storage import Store
from data_tools.output.manifest import Manifest


class MissingSplit(InputError):
    pass


@dataclass(frozen=True)
class Source:
    root: Store  # the converter's output
    origin: Store  # the split's folder in it
    manifest: Manifest
    index: bytes  # the split's index.json
    cache: Path | None  # where downloaded or decompressed shards go; None if they are read in place
    versions: dict[str, str] = field(default_factory=dict)  # at the start, of the shards that have no hash

    def __post_init__(self) -> None:
        _ = self.entries  # while `read_index` still caches what `find` has parsed

    @classmethod
    def find(
        cls, local: str | None, remote: str | None, split: str | None, tokenizer: Callable[[], Any] | None = None
    ) -> "Source":
        """Find and check a split. `tokenizer` is called only for another program's shards, which name none."""
        root = Store(remote or local or "")
        try:
            manifest = Manifest.read(root)
        except InputError:
            origin, index = find_foreign(root, split)
            if index is None:
                if split != "train" and any(find_foreign(root, other)[1] for other in ("train", "val")):
                    fix = "Name other shards, or remove the loader."
                    raise MissingSplit(f"{root} has no split '{split}'. {fix}") from None
                raise
            manifest = describe_foreign(origin, index, tokenizer)
            is_packed = any(shard["zip_data"] for shard in read_index(index))
            versions = _versions(origin, index)
            cache = _cache(local, origin, index, versions) if remote or is_packed else None
            return cls(root, origin, manifest, index, cache, versions)
        if split is None or split not in manifest.splits:
            raise MissingSplit(
                f"{root} has no split '{split}'. {did_you_mean(split, manifest.splits)} "
                "The converter makes splits with --val-fraction, --val and --test."
            )
        try:
            index = (root / split / "index.json").read()
            read_index(index)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"{root / split}/index.json is missing or damaged. Convert the corpus again.") from None
        versions = _versions(root / split, index)
        cache = _cache(local, root / split, index, versions) if remote else None
        return cls(root, root / split, manifest, index, cache, versions)

    def cut_at(self, eos_id: int | None, bos_id: int | None) -> "Source":
        """This source with documents that end at `eos_id` or begin at `bos_id`. Our own shards must agree already."""
        known = self.manifest.tokenizer
        if eos_id in (None, known.eos_id) and bos_id is None:
            return self
        key, given, own = ("eos", eos_id, known.eos_id) if bos_id is None else ("bos", bos_id, known.bos_id)
        if self.manifest.splits:
            if given == own:
                return self
            raise InputError(f"{key}_token_id is {given}, but the documents of {self.root} have {own}. Remove the key.")
        if given is not None and given >= known.vocab_size:
            raise InputError(
                f"{key}_token_id is {given}, and {known.name} has only {known.vocab_size:,} ids. Correct it."
            )
        tokenizer = replace(known, bos_id=bos_id) if bos_id is not None else replace(known, eos_id=int(given or 0))
        manifest = replace(self.manifest, tokenizer=tokenizer, settings={"starts_at_bos": bos_id is not None})
        return replace(self, manifest=manifest)

    @property
    def split(self) -> str:
        return self.origin.url.rstrip("/").rpartition("/")[2]

    @property
    def folder(self) -> Path:
        """Where the shards are read from."""
        return self.cache or self.origin.path

    @cached_property
    def entries(self) -> ShardIndex:
        return read_index(self.index)

    @property
    def shards(self) -> list[dict[str, Any]]:
        return list(self.entries)

    @property
    def rows(self) -> int:
        return sum(self.entries.rows)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the split's content, since the index holds each shard's hash."""
        return xxhash.xxh64_hexdigest(self.index)

    def pieces(self, seq_len: int) -> int:
        """How many sequences of `seq_len` tokens each row is cut into."""
        row_length = self.manifest.seq_len
        if self.manifest.kind == "labelled":
            if seq_len < row_length:
                raise InputError(f"A labelled row cannot be cut to {seq_len} tokens. Convert with --seq-len {seq_len}.")
            return 1
        if row_length % seq_len:
            raise InputError(
                f"The rows of {self.root} hold {row_length} tokens, which do not cut into sequences of {seq_len} "
                f"(max_seq_len). Use {row_length} or a divisor of it, or convert again with --seq-len {seq_len}."
            )
        return row_length // seq_len

    def check_labels(self, labels: list[str], text_pairs: bool | None = None) -> None:
        """Refuse rows that a classifier with these labels, of pairs of texts or of single ones, cannot be given."""
        if self.manifest.kind != "labelled":
            raise InputError(f"A classifier needs labels, and {self.root} has none. Convert with --label-field.")
        if unknown := [label for label in self.manifest.labels if label not in labels]:
            raise InputError(f"{self.root} has the label '{unknown[0]}', which the model lacks. Leave out such rows.")
        if text_pairs not in (None, self.manifest.text_pairs):
            kinds = ["pairs of texts", "single texts"][:: 1 if self.manifest.text_pairs else -1]
            raise InputError(f"{self.root} holds {kinds[0]}, and the model takes {kinds[1]}. Convert them alike.")

    def check_tokenizer(self, fingerprint: str, owner: str) -> None:
        if fingerprint != self.manifest.tokenizer.fingerprint:
            raise InputError(
                f"{self.root} was made with another tokenizer ({self.manifest.tokenizer.name}) than {owner}, so its "
                "ids mean other things. Convert the corpus again, with --tokenizer naming that one's folder or name."
            )


def _versions(origin: Store, index: bytes) -> dict[str, str]:
    """The versions of the shards that have no hash, since such an index can be the same for other content."""
    try:
        names = [stored_name(shard) for shard in read_index(index) if not shard["raw_data"]["hashes"]]
    except (KeyError, TypeError):  # `plan` makes up an index for data that is absent
        return {}
    try:
        listed = origin.versions() if names else {}
    except InputError:  # some buckets can be read and not listed
        return {}
    return {name: listed[name] for name in names if listed.get(name)}


def _cache(local: str | None, origin: Store, index: bytes, versions: dict[str, str]) -> Path:
    """The cache folder. It is named by its content, so that it is never stale, nor mistaken for a corpus."""
    for name in (shard["raw_data"]["basename"] for shard in read_index(index)):
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{origin}/index.json names a shard outside its folder, {name}. Convert the corpus again.")
    base = Path(local).expanduser() if local else None
    if base is None or (base.exists() and not os.access(base, os.W_OK)):
        base = Path(tempfile.gettempdir(), f"composer-lm-{os.getuid()}")
    return base / f"cache-{xxhash.xxh64_hexdigest(index + ''.join(versions.values()).encode())}"
