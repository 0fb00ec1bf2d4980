"""The examples of LLM Foundry's `finetuning` loader, as our shards: one to a row, unless they are to be packed."""

import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from composer_lm.data.foundry.stored_examples import dialogue_of_turns, stored_rows
from data_tools.common.errors import InputError, Unusable, import_extra
from data_tools.common.records import AnyDialogue
from data_tools.filters.findings import Findings
from data_tools.inputs.fields import records_of
from data_tools.inputs.options import ReadOptions
from data_tools.inputs.rows import BadRecord
from data_tools.output.assembly import write_batches
from data_tools.output.destination import Destination
from data_tools.output.journal import Journal
from data_tools.output.manifest import Manifest, describe_tokenizer
from data_tools.output.notes import report_dialogues
from data_tools.output.packing import RowLayout
from data_tools.tokenizing.checks import TextChecks
from data_tools.tokenizing.dialogues import SCORED, Dialogue, DialogueEncoder
from data_tools.tokenizing.encoding import Encoded
from data_tools.tokenizing.engines import REFERENCE
from data_tools.tokenizing.tokenizer import token_dtype, vocab_size

log = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 1000


@dataclass(frozen=True)
class Examples:
    hf_name: str  # or the place of their MDS shards
    hf_kwargs: dict[str, Any]
    split: str | None
    preprocessing_fn: str | None
    last_response_only: bool
    packed: bool
    stored_as: str | None = None  # if they are in MDS shards, the type of any ids that those hold as bytes

    def digest(self) -> str:
        """A hash of the examples, after preprocessing."""
        state = xxhash.xxh64()
        for record in self._records():
            state.update(repr(record).encode())
        return state.hexdigest()

    def write(self, out: Path, tokenizer: Any, seq_len: int) -> None:
        info = describe_tokenizer(tokenizer.name_or_path, tokenizer, None)
        destination, journal = Destination(str(out)), Journal({}, info.fingerprint, REFERENCE)
        destination.begin(journal)
        tokenizer.save_pretrained(out / "tokenizer")
        layout = RowLayout.of({"no_packing": not self.packed}, seq_len, info, "dialogue", with_flags=True)
        batches = _batches(self._fitted(self._dialogues(tokenizer), seq_len))
        splits = write_batches(batches, destination.store, journal, layout)
        if not splits:
            raise InputError(f"No example of {self._name} has a response within {seq_len} tokens. Raise max_seq_len.")
        splits["train"] = replace(splits["train"], document_tokens={})  # as in the caches of earlier releases
        destination.finish(Manifest(seq_len, token_dtype(info.vocab_size), info, splits, {}, kind="dialogue"))

    @property
    def _name(self) -> str:
        return f"{self.hf_name} ({self.split})"

    def _fitted(self, dialogues: Iterable[Dialogue], seq_len: int) -> Iterator[Dialogue]:
        cut = dropped = 0
        for ids, flags, size in dialogues:
            if self.last_response_only and (starts := np.flatnonzero(np.diff((flags & SCORED).astype(int)) > 0)).size:
                flags[1 : starts[-1] + 1] = 0
            if not (flags[:seq_len] & SCORED).any():
                dropped += 1
                continue
            cut += len(ids) > seq_len
            yield Dialogue(ids[:seq_len], flags[:seq_len], size)
        if cut or dropped:
            log.warning(f"{self._name}: cut to max_seq_len: {cut:,}. Left out, as no response fits: {dropped:,}.")

    def _dialogues(self, tokenizer: Any) -> Iterator[Dialogue]:
        encoder, size = DialogueEncoder(tokenizer), vocab_size(tokenizer)
        checks, found = TextChecks(tokenizer, keeps_special=False, pair_format="plain"), Findings()
        for number, record in enumerate(self._records(), 1):
            try:
                if not isinstance(record, AnyDialogue):
                    yield dialogue_of_turns(record, size, tokenizer.eos_token_id)
                elif getattr(record, "scored", True):
                    checks(record, self._name, f"example {number}", found)
                    yield encoder.encode(record)
            except Unusable as error:
                raise InputError(f"{self._name}, example {number}: {error.cause}. {error.fix}.") from None
        report_dialogues(found, checks)

    def _records(self) -> Iterator[Any]:
        """A record for each example or, if it is tokenized already, its turns."""
        rows = stored_rows(self.hf_name, self.split, self.stored_as) if self.stored_as else self._dataset
        for number, given in enumerate(rows, 1):
            if "turns" in (row := self._prepared(given, number)):
                yield row["turns"]
                continue
            for record in records_of([(f"example {number}", row)], self._name, ReadOptions()):
                if isinstance(record, BadRecord):
                    raise InputError(record.message(self._name))
                yield record

    def _prepared(self, row: dict[str, Any], number: int) -> dict[str, Any]:
        try:
            row = dict(self._preprocess(row))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.preprocessing_fn} fails on example {number}: {error!r}. Correct it.") from error
        for keys in (["turns"], ["messages"], ["prompt", "response"], ["prompt", "completion"]):
            if all(key in row for key in keys):
                return {key: row[key] for key in (*keys, "tools", "label") if key in row}
        raise InputError(
            f"{self._name}, example {number}: it has {', '.join(row)}, and neither `messages` nor `prompt` and "
            "`response`. Name a function that makes those, as in `preprocessing_fn: module:function`."
        )

    @cached_property
    def _preprocess(self) -> Callable[[Any], Any]:
        if not self.preprocessing_fn:
            return dict
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            return pkgutil.resolve_name(self.preprocessing_fn)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import the preprocessing_fn {self.preprocessing_fn}: {error}. "
                "Write module:function, for a module in the working folder or on PYTHONPATH."
            ) from None

    @cached_property
    def _dataset(self) -> Any:
        datasets = import_extra("datasets", "hf", "The finetuning loader")
        name, options = self.hf_name, self.hf_kwargs
        if not options and (file := Path(name, f"{self.split}.jsonl")).is_file():
            name, options = "json", {"data_files": {self.split: str(file)}}
        try:
            return datasets.load_dataset(name, split=self.split, **options)
        except Exception as error:  # the library passes on whatever its HTTP client and file readers raise
            cause = str(error.__cause__ or error).rstrip(".")
            raise InputError(f"Cannot load {self._name}: {cause}. Check hf_name, hf_kwargs and split.") from None


def _batches(dialogues: Iterator[Dialogue]) -> Iterator[Encoded]:
    while some := list(islice(dialogues, _EXAMPLES_AT_ONCE)):
        ids, flags, sizes = zip(*some, strict=True)
        yield Encoded("train", np.concatenate(ids), np.concatenate(flags), np.cumsum(list(map(len, ids))), sum(sizes))
