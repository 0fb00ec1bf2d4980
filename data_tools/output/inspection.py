"""The `inspect` and `cat` commands: describe shards, verify them, and decode their documents."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from data_tools.common.errors import InputError, did_you_mean
from data_tools.common.progress import byte_progress
from data_tools.common.storage import Store
from data_tools.common.text import escape_line_breaks
from data_tools.output.manifest import Manifest
from data_tools.output.shards import HOW_TO_FIX, list_shards, read_rows, read_tokens
from data_tools.tokenizing.dialogues import SCORED, STARTS_DOCUMENT

_VAL_METHODS = {
    "hash": "the documents, by their hash",
    "tail": "the text, from its end",
    "stratified": "the rows, in proportion from each class",
}


def describe(location: str, manifest: Manifest) -> str:
    tokenizer, content = manifest.tokenizer, manifest.kind.replace("preference", "preference pairs")
    if manifest.labels:
        content = "labelled pairs of texts" if manifest.text_pairs else "labelled texts"
    mark = tokenizer.full_fingerprint or tokenizer.fingerprint
    lines = [
        f"shards      {location}",
        f"tokenizer   {tokenizer.name}: {tokenizer.vocab_size:,} tokens, fingerprint {mark}",
        f"bos         {'none' if tokenizer.bos_id is None else f'id {tokenizer.bos_id}'}",
        f"rows        {manifest.seq_len} tokens of {manifest.dtype}, holding {content}",
        f"engine      {manifest.engine}",
    ]
    if method := _VAL_METHODS.get(manifest.settings.get("val_method", "")):
        amount = manifest.settings.get("val_count") or f"{100 * manifest.settings['val_fraction']:g}%"
        lines.append(f"validation  {amount} of {method}")
    if labels := manifest.labels:
        lines.append(f"labels      {len(labels):,}: {', '.join(labels[:5])}{', ...' * (len(labels) > 5)}")
        lines.append(f"truncated   {sum(split.longer_than_a_row for split in manifest.splits.values()):,} texts")
    if truncated := sum(split.truncated for split in manifest.splits.values()):
        lines.append(f"truncated   {truncated:,} dialogues")
    if spelled := sum(manifest.spelled_special_tokens.values()):
        treatment = "kept special" if manifest.settings.get("keep_special_tokens") else "tokenized as ordinary text"
        lines.append(f"spelled out {spelled:,} special tokens, {treatment}")
    left_out = {
        "files": manifest.skipped_files,
        "bad records": manifest.bad_records,
        "empty documents": manifest.empty_documents,
        "short documents": manifest.short_documents,
        "duplicates": manifest.duplicate_documents,
        "dialogues with no answer to learn": manifest.unwanted_dialogues,
        "pairs with equal answers": manifest.equal_pairs,
        "dialogues longer than a row": sum(split.dropped for split in manifest.splits.values()),
    }
    if any(left_out.values()):
        lines.append("left out    " + ", ".join(f"{name}: {count:,}" for name, count in left_out.items() if count))
    lines += [
        f"{'' if number else 'curation':12}{stage.name} {stage.summary()}"
        for number, stage in enumerate(manifest.stages)
    ]
    if manifest.overlap:
        lines.append(f"overlap     {manifest.overlap:,} training documents are in the validation or test input too")
    if budgets := [f"{n:,} {unit}" for unit in ("documents", "tokens") if (n := manifest.settings.get(f"max_{unit}"))]:
        lines.append(f"budget      {' or '.join(budgets)}: {'reached' if manifest.budget_reached else 'not reached'}")
    lines += ["", f"split {'documents':>13} {'tokens':>17} {'rows':>13} {'text bytes':>17} {'bytes/token':>12}"]
    lines += [
        f"{name:5} {split.documents:13,} {split.tokens:17,} {split.rows:13,} {split.bytes:17,} "
        f"{split.bytes / split.tokens:12.2f}"
        for name, split in manifest.splits.items()
    ]
    if measured := {name: split for name, split in manifest.splits.items() if split.document_tokens}:
        lines += ["", "tokens in a document", f"split {'min':>13} {'median':>13} {'p95':>13} {'max':>13}   over a row"]
        for name, split in measured.items():
            lengths = " ".join(f"{length:13,}" for length in split.document_tokens.values())
            lines.append(f"{name:5} {lengths} {split.longer_than_a_row:12,}")
    return "\n".join(lines)


def inspect_shards(location: str, verify: bool) -> None:
    """Print what the shards hold. With `verify`, read every shard and check its size and hash."""
    store = Store(location)
    manifest = Manifest.read(store)
    print(describe(location, manifest))
    if not verify:
        return
    _decoder(store)
    shards = [shard for split in manifest.splits for shard in list_shards(store, split, manifest)]
    with byte_progress("Verifying", sum(shard.size for shard in shards)) as advance:
        for shard in shards:
            advance(len(shard.read()))
    print(f"\nShards verified by size and hash: {len(shards):,}")


def cat(location: str, split: str, mask: bool = False) -> None:
    """Print the documents of a split in order, one {"text": ...} a line."""
    for document in (read_masks if mask else read_documents)(location, split):
        print(json_line(document))


def json_line(value: object) -> str:
    """JSON that is one line to any reader, and that stdout can encode."""
    return escape_line_breaks(json.dumps(value, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"))


def read_documents(location: str, split: str) -> Iterator[dict[str, str]]:
    """Decode each document of a split to its `text`, and any `label` or `rejected` text."""
    store, manifest = _open(location, split)
    decoder = _decoder(store)
    if manifest.kind == "labelled":
        for row in chain.from_iterable(read_rows(store, split, manifest)):
            text = decoder.decode(row["tokens"][: row["length"]].tolist(), skip_special_tokens=not manifest.text_pairs)
            yield {"text": text, "label": manifest.labels[row["label"]]}
        return
    if manifest.kind == "preference":
        yield from ({"text": row["text"], "rejected": row["rejected"]} for row in read_masks(location, split))
        return
    bos_id, eos_id = manifest.tokenizer.bos_id if manifest.kind == "text" else None, manifest.tokenizer.eos_id
    for ids, _ in _documents(read_tokens(store, split, manifest), eos_id):
        first, last = int(ids[0] == bos_id), len(ids) - (ids[-1] == eos_id)
        yield {"text": decoder.decode(ids[first:last], skip_special_tokens=False)}


def read_masks(location: str, split: str) -> Iterator[dict[str, Any]]:
    """Each dialogue's `text` with every token, and its `targets`: the stretches of it that are scored."""
    store, manifest = _open(location, split)
    if manifest.kind not in ("dialogue", "preference"):
        raise InputError(f"--mask is for pairs and chats, and {location} holds others. Leave it out.")
    decoder = _decoder(store)
    if manifest.kind == "dialogue":
        for ids, flags in _documents(read_tokens(store, split, manifest), manifest.tokenizer.eos_id):
            yield dict(zip(("text", "targets"), _masked(decoder, ids, flags), strict=True))
        return
    for row in chain.from_iterable(read_rows(store, split, manifest)):
        chosen, rejected = (
            _masked(decoder, *(row[side + name][: row[f"{side}length"]].tolist() for name in ("tokens", "flags")))
            for side in ("", "rejected_")
        )
        yield dict(zip(("text", "targets", "rejected", "rejected_targets"), (*chosen, *rejected), strict=True))


def _masked(decoder: Tokenizer, ids: list[int], flags: list[int]) -> tuple[str, list[str]]:
    targets = [part for part, is_scored in stretches(decoder, ids, flags) if is_scored]
    return decoder.decode(ids, skip_special_tokens=False), targets


def stretches(decoder: Tokenizer, ids: list[int], flags: list[int]) -> list[tuple[str, bool]]:
    """The text of each run of tokens that are all scored or all not, and which it is."""
    runs = groupby(zip(ids, flags, strict=True), lambda token: bool(token[1] & SCORED))
    return [(decoder.decode([i for i, _ in run], skip_special_tokens=False), is_scored) for is_scored, run in runs]


def _open(location: str, split: str) -> tuple[Store, Manifest]:
    store = Store(location)
    manifest = Manifest.read(store)
    if split not in manifest.splits:
        raise InputError(f"{location} has no split '{split}'. {did_you_mean(split, manifest.splits)}")
    return store, manifest


def _decoder(store: Store) -> Tokenizer:
    """Load the shards' tokenizer without `transformers`, which takes seconds to import."""
    file = store / "tokenizer/tokenizer.json"
    try:
        return Tokenizer.from_buffer(file.read())
    except FileNotFoundError:
        raise InputError(f"{file} is missing. {HOW_TO_FIX}") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged ({error}). {HOW_TO_FIX}") from None


def _documents(shards: Iterable[dict[str, np.ndarray]], eos_id: int) -> Iterator[tuple[list[int], list[int]]]:
    """The ids and any flags of each document, which may span several shards."""
    ids: list[int] = []
    flags: list[int] = []
    for shard in shards:
        tokens, marks = shard["tokens"], shard.get("flags", np.empty(0))
        ends = np.flatnonzero(marks & STARTS_DOCUMENT) if len(marks) else np.flatnonzero(tokens == eos_id) + 1
        for start, end in pairwise([0, *ends, None]):
            ids += tokens[start:end].tolist()
            flags += marks[start:end].tolist()
            if ids and end is not None:
                yield ids, flags
                ids, flags = [], []
    if ids:
        yield ids, flags
