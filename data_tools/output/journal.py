"""The progress of an unfinished conversion. It is saved after each shard, and removed once the manifest is written."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from data_tools.common.storage import Store
from data_tools.output.manifest import UNFINISHED, Split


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
    settings: dict[str, Any]
    fingerprint: str
    engine: str
    shards: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by split, their entries for index.json
    tallies: dict[str, Tally] = field(default_factory=dict)  # by split, of the batches that lie wholly in those shards

    def files(self) -> dict[str, int]:
        """The size of each shard that is written."""
        raw = [(split, entry["raw_data"]) for split, entries in self.shards.items() for entry in entries]
        return {f"{split}/{file['basename']}": file["bytes"] for split, file in raw}

    def rows(self, split: str) -> int:
        return sum(entry["samples"] for entry in self.shards.get(split, []))

    def write(self, out: Store) -> None:
        (out / UNFINISHED).write(json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, out: Store) -> "Journal | None":
        """The journal in `out`, or None if the file there is missing or is not a journal."""
        try:
            journal = cls(**json.loads((out / UNFINISHED).read()))
            tallies: dict[str, Any] = journal.tallies
            return replace(journal, tallies={split: Tally(**tally) for split, tally in tallies.items()})
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return None
