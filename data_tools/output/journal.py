"""The progress of an unfinished conversion. It is removed once the manifest is written."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from data_tools.common.buckets.transfers import PARTS_AT_ONCE, in_parallel
from data_tools.common.storage import Store
from data_tools.common.work import WORK_FOLDER, key_of
from data_tools.output.manifest import SPLITS, UNFINISHED, Split

_VERSION = 2  # the first was written whole after every shard


@dataclass(frozen=True)
class Tally:
    """Running totals over the batches of a split."""

    batches: int = 0
    position: int = 0  # ids, with the padding between dialogues
    tokens: int = 0
    bytes: int = 0
    last_end: int = 0  # the tokens up to the end of the last whole document
    longest: int = 0
    longer_than_a_row: int = 0
    lengths: dict[str, int] = field(default_factory=dict)  # a histogram of document lengths, to 3 significant digits
    dropped: int = 0
    truncated: int = 0
    label_counts: list[int] = field(default_factory=list)

    def plus(self, ends: np.ndarray, tokens: int, padding: int, size: int, seq_len: int) -> "Tally":
        new = np.diff(ends + self.tokens, prepend=self.last_end)
        lengths = self.lengths.copy()
        for length, count in zip(*np.unique(new, return_counts=True), strict=True):
            rounded = str(length)[:3].ljust(len(str(length)), "0")
            lengths[rounded] = lengths.get(rounded, 0) + int(count)
        return replace(
            self,
            batches=self.batches + 1,
            position=self.position + tokens + padding,
            tokens=self.tokens + tokens,
            bytes=self.bytes + size,
            last_end=self.last_end + int(new.sum()),
            longest=int(new.max(initial=self.longest)),
            longer_than_a_row=self.longer_than_a_row + int((new > seq_len).sum()),
            lengths=lengths,
        )

    def summary(self, seq_len: int) -> Split:
        lengths = sorted(self.lengths, key=int)
        up_to = np.cumsum([self.lengths[length] for length in lengths])
        shares = {"min": 0, "median": 0.5, "p95": 0.95}
        quantiles = {name: int(lengths[np.searchsorted(up_to, share * up_to[-1])]) for name, share in shares.items()}
        return Split(
            documents=int(up_to[-1]),
            tokens=self.tokens,
            bytes=self.bytes,
            rows=-(-self.position // seq_len),
            document_tokens=quantiles | {"max": self.longest},
            longer_than_a_row=self.longer_than_a_row,
            dropped=self.dropped,
            truncated=self.truncated,
            label_counts=self.label_counts,
        )


@dataclass
class Journal:
    """The shards written so far. It is saved whole when a run begins, and then each shard adds small files."""

    settings: dict[str, Any]
    fingerprint: str
    engine: str
    shards: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by split, their entries for index.json
    tallies: dict[str, Tally] = field(default_factory=dict)  # by split, of the batches that lie wholly in those shards
    jobs: str = ""  # the key of the jobs that the tallies count as batches
    format_version: int = _VERSION

    def files(self) -> dict[str, int]:
        """The size of each shard that is written."""
        raw = [(split, entry["raw_data"]) for split, entries in self.shards.items() for entry in entries]
        return {f"{split}/{file['basename']}": file["bytes"] for split, file in raw}

    def rows(self, split: str) -> int:
        return sum(entry["samples"] for entry in self.shards.get(split, []))

    def write(self, out: Store) -> None:
        if not self.shards:  # an earlier attempt's shards are about to be removed
            self._progress(out).remove_folder()
        (out / UNFINISHED).write(json.dumps(asdict(self) | {"format_version": _VERSION}).encode())

    def record(self, out: Store, split: str, entry: dict[str, Any], tally: Tally) -> None:
        """Record a stored shard. If its tally is lost, a resumed run only tokenizes a little more again."""
        entries = self.shards.setdefault(split, [])
        (self._progress(out) / f"{split}.{len(entries)}.json").write(json.dumps(entry).encode())
        entries.append(entry)
        if tally != self.tallies.get(split):
            (self._progress(out) / f"{split}.json").write(json.dumps(vars(tally)).encode())
            self.tallies[split] = tally

    @classmethod
    def read(cls, out: Store) -> "Journal | None":
        """The journal in `out`, or None if the file there is missing or is not a journal."""
        try:
            journal = cls(**{"format_version": 1} | json.loads((out / UNFINISHED).read()))
            tallies: dict[str, Any] = journal.tallies
            journal.tallies = {split: Tally(**tally) for split, tally in tallies.items()}
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return None
        journal._add_progress(journal._progress(out))
        return journal

    def _progress(self, out: Store) -> Store:
        key = key_of(json.dumps(self.settings), self.fingerprint, self.engine, self.jobs)
        return out / WORK_FOLDER / f"journal-{key}"

    def _add_progress(self, folder: Store) -> None:
        def read(name: str, _: object) -> Any:
            with suppress(FileNotFoundError, ValueError):
                return json.loads((folder / name).read())

        names = [name for name in folder.files() if not name.startswith(".")]
        found = dict(zip(names, in_parallel(read, names, PARTS_AT_ONCE if folder.is_remote else 1), strict=True))
        for split in SPLITS:
            while entry := found.get(f"{split}.{len(self.shards.get(split, []))}.json"):
                self.shards.setdefault(split, []).append(entry)
            is_whole = all(found.values()) and f"{split}.{len(self.shards.get(split, [])) + 1}.json" not in found
            if is_whole and (tally := found.get(f"{split}.json")):
                self.tallies[split] = Tally(**tally)
