"""The decisions that take the whole corpus: copies, the budgets and the size of the validation split.

They are one task, which reads the chunks' tables and no text.
"""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from data_tools.common.records import slice_record
from data_tools.common.work import Work, key_of
from data_tools.common.workers import results_in_order
from data_tools.filters.chunks import BAD, KEPT, ROW, SELECT, KeptChunk, Table, read_content
from data_tools.filters.copies import exact_copies, near_copies
from data_tools.filters.curation import Reason
from data_tools.filters.holdout import Holdout
from data_tools.filters.measures import measure
from data_tools.filters.minhash import BANDS
from data_tools.filters.selection import Selection

DUPLICATE: Reason = ("dedup", "duplicate")
NEAR_DUPLICATE: Reason = ("near-dedup", "near-duplicate")
_REQUESTS_AT_ONCE = 8


class Screened(NamedTuple):
    name: str
    split: str
    documents: int  # that screening has kept
    is_long: bool


@dataclass
class Decision:
    holdout: Holdout
    chunks: list[KeptChunk] = field(default_factory=list)  # without those after the end of a budget
    digest: str = ""  # of the kept documents. It stays the same when files are moved, or saved in another format
    dropped: dict[str, Counter[Reason]] = field(default_factory=dict)  # by split
    edited: Counter[int] = field(default_factory=Counter)  # the documents, by their table's `editors`
    overlap: int = 0  # the training documents whose text is in --val or --test too
    budget_reached: bool = False

    @property
    def left_out(self) -> Counter[str]:
        """The documents dropped from all splits, by reason, apart from those that curation has dropped."""
        every = sum(self.dropped.values(), Counter[Reason]()).items()
        return Counter({why: count for (stage, why), count in every if stage in (SELECT, BAD[0], DUPLICATE[0])})


def decide(work: Work, chunks: list[Screened], selection: Selection, near_dedup: bool, val_fraction: float) -> Decision:
    name = f"{key_of(chunks, selection, near_dedup, val_fraction)}.decision"
    if (decision := work.find(name)) is None:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            decision = _Decider(work, chunks, selection, threads).decide(near_dedup, val_fraction)
        work.save(name, decision)
    return decision


class _Decider:
    def __init__(self, work: Work, chunks: list[Screened], selection: Selection, threads: ThreadPoolExecutor) -> None:
        self._work, self._selection, self._threads = work, selection, threads
        self._by_split: dict[str, list[Screened]] = {"train": []}
        for chunk in chunks:
            self._by_split.setdefault(chunk.split, []).append(chunk)
        self._held_out = [chunk for chunk in chunks if chunk.split != "train"]

    def decide(self, near_dedup: bool, val_fraction: float) -> Decision:
        decision, digest = Decision(Holdout(val_fraction)), xxhash.xxh3_128()
        held_hashes = np.unique(self._column(self._held_out, "hash"))
        for split in self._by_split:
            decision.dropped[split] = Counter()
            for table, chunk in self._decided(split, near_dedup and split == "train", decision):
                kept = table.rows[table.rows["verdict"] == KEPT]
                named = np.empty(len(kept), [("split", f"S{len(split)}"), ("digest", "V16")])
                named["split"], named["digest"] = split, kept["digest"]
                digest.update(named.tobytes())
                decision.chunks.append(chunk)
                decision.edited.update(table.rows["editors"][table.rows["editors"] > 0].tolist())
                counts = np.bincount(table.rows["verdict"]).tolist()
                decision.dropped[split].update(dict(zip(table.reasons[1:], counts[1:], strict=False)))
                if split == "train":
                    decision.holdout.count_all(kept["size"], kept["hash"])
                    if len(held_hashes):
                        nearest = held_hashes[np.searchsorted(held_hashes, kept["hash"]) % len(held_hashes)]
                        decision.overlap += int((nearest == kept["hash"]).sum())
        decision.digest = digest.hexdigest()
        return decision

    def _decided(self, split: str, near_dedup: bool, decision: Decision) -> Iterator[tuple[Table, KeptChunk]]:
        """Each chunk of a split with its final table, which is saved if it is new."""
        chunks, copies = self._by_split[split], {}
        if near_dedup:  # held-out documents come first, so that it is the training document that goes
            bands = (
                np.frombuffer(data, np.uint64).reshape(BANDS, -1)
                for data in self._load(self._held_out + chunks, "bands")
            )
            # Under a budget, the result must not depend on how much of the input happens to have been read.
            found = near_copies(bands, through_later=not self._selection.has_budget)
            copies[NEAR_DUPLICATE] = found[sum(chunk.documents for chunk in self._held_out) :]
        if self._selection.dedup:
            copies[DUPLICATE] = exact_copies(self._column(chunks, "digest"))
        screened = documents = size = 0
        for chunk, table in zip(chunks, self._load(chunks, "table"), strict=True):
            before, rows = bytes(table.data), np.flatnonzero(table.rows["verdict"] == KEPT)
            for reason, are_copies in copies.items():
                table.rows["verdict"][rows[are_copies[screened : screened + len(rows)]]] = table.verdict(reason)
            screened += len(rows)
            is_last, is_cut = self._end_at_budget(chunk, table, documents, size) if split == "train" else (False, False)
            name = f"{chunk.name}.table"
            if table.data != before:
                self._work.save(name := f"{chunk.name}.{xxhash.xxh3_64_hexdigest(table.data)}.table", table)
            kept = table.rows[table.rows["verdict"] == KEPT]
            amounts = len(table.rows), len(kept), int(kept["size"].sum()), int(kept["bytes"].sum())
            yield table, KeptChunk(chunk.name, split, name, *amounts, size, is_cut, chunk.is_long)
            documents, size = documents + amounts[1], size + amounts[2]
            if is_last:
                decision.budget_reached = True
                return

    def _end_at_budget(self, chunk: Screened, table: Table, documents: int, size: int) -> tuple[bool, bool]:
        """End the table where a budget ends. Say whether one does, and whether that is within a document."""
        most_documents, most_size = self._selection.max_documents or np.inf, self._selection.max_size or np.inf
        kept = np.flatnonzero(table.rows["verdict"] == KEPT)
        sizes = size + np.cumsum(table.rows["size"][kept])
        last = int(min(most_documents - documents - 1, np.searchsorted(sizes, most_size)))
        if last >= len(kept):
            return False, False
        row = kept[last]
        table.data = table.data[: (row + 1) * table.rows.itemsize]
        if sizes[last] <= most_size:
            return True, False
        record = read_content(self._work, chunk.name).records[row]
        cut = measure(chunk.split, slice_record(record, 0, int(table.rows["size"][row] - (sizes[last] - most_size))))
        table.rows[row] = (*cut[2:], table.rows["editors"][row], KEPT)
        return True, True

    def _column(self, chunks: list[Screened], name: str) -> np.ndarray:
        """One column of the chunks' tables, for the documents that screening has kept."""
        column, start = np.empty(sum(chunk.documents for chunk in chunks), ROW[name]), 0
        for chunk, table in zip(chunks, self._load(chunks, "table"), strict=True):
            column[start : start + chunk.documents] = table.rows[name][table.rows["verdict"] == KEPT]
            start += chunk.documents
        return column

    def _load(self, chunks: list[Screened], kind: str) -> Iterator[Any]:
        futures = (self._threads.submit(self._work.load, f"{chunk.name}.{kind}") for chunk in chunks)
        return results_in_order(futures, _REQUESTS_AT_ONCE)
