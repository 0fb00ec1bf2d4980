"""Assembles shards from the ids of many jobs, where those ids lie. The coordinator only counts.

A split is one stream of ids, so where a job's ids begin is known once all earlier jobs are counted.
"""

from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from operator import attrgetter

from data_tools.common.mds import Entry
from data_tools.common.storage import Store
from data_tools.common.workers import Pool, Workers
from data_tools.output.journal import Journal, Tally
from data_tools.output.manifest import Split
from data_tools.output.packing import LaidOut, RowLayout
from data_tools.output.writing import finish_splits, store_rows
from data_tools.tokenizing.encoding import Encoded
from data_tools.tokenizing.jobs import Job


@dataclass
class _Shard:
    """The next shard of a split, as ranges of the ids of jobs."""

    number: int
    ids: list[Future[LaidOut]] = field(default_factory=list)
    ranges: list[slice] = field(default_factory=list)
    filled: int = 0


class Assembler:
    """Continues the shards of a journal. Give it, in order, the jobs that those do not hold in full."""

    def __init__(self, pool: Pool, out: Store, journal: Journal, layout: RowLayout) -> None:
        self._pool, self._out, self._journal, self._layout = pool, out, journal, layout
        self._tallies = dict(journal.tallies)
        self._written = Counter({split: journal.rows(split) * layout.row_ids for split in journal.shards})
        self._next = {split: _Shard(len(entries)) for split, entries in journal.shards.items()}
        self._storing: deque[tuple[str, Future[Entry], Tally]] = deque()

    def assemble(self, encoded: Iterable[tuple[Job, Future[dict[str, Encoded]]]]) -> None:
        for job, future in encoded:
            for split in job.splits:
                self.add(future, split, job.number)
        self.finish()

    def finish(self) -> None:
        """Write each split's last shard, and wait until all are stored."""
        for split, tally in self._tallies.items():
            self._store(split, tally)
        while self._storing:
            self._record()
        self._journal.tallies = self._tallies

    def add(self, encoded: Future[dict[str, Encoded]] | dict[str, Encoded], split: str, job: int | None = None) -> None:
        """Append one split's ids. Without the number of their `job`, they count as that split's next batch."""
        before, capacity = self._tallies.get(split, Tally()), self._layout.shard_rows * self._layout.seq_len
        laid_out = self._pool.then(_lay_out, encoded, split, replace(before, lengths={}), self._layout)
        after = self._pool.then(attrgetter("tally"), laid_out).result()
        lengths = dict(Counter(before.lengths) + Counter(after.lengths))
        self._tallies[split] = replace(after, batches=after.batches if job is None else job + 1, lengths=lengths)
        start = max(0, self._written[split] - before.position)  # what an earlier run wrote of this job
        while start < after.position - before.position:
            shard = self._next.setdefault(split, _Shard(0))
            stop = min(after.position - before.position, start + capacity - shard.filled)
            shard.ids.append(laid_out)
            shard.ranges.append(slice(start, stop))
            shard.filled, start = shard.filled + stop - start, stop
            if shard.filled == capacity:
                self._store(split, before)
        while self._storing and self._storing[0][1].done():
            self._record()

    def _store(self, split: str, tally: Tally) -> None:
        """Start to write the split's next shard. `tally` counts the jobs that lie wholly in it and earlier shards."""
        if (shard := self._next.get(split)) and shard.filled:
            stored = self._pool.then(_write, self._out / split, shard.number, self._layout, shard.ranges, *shard.ids)
            self._storing.append((split, stored, tally))
            self._next[split] = _Shard(shard.number + 1)
        while len(self._storing) > max(1, self._pool.width):
            self._record()

    def _record(self) -> None:
        split, stored, tally = self._storing.popleft()
        self._journal.record(self._out, split, stored.result(), tally)


def write_batches(batches: Iterable[Encoded], out: Store, journal: Journal, layout: RowLayout) -> dict[str, Split]:
    """Pack and write tokenized batches in this process, after the journal's shards, and sum up each split."""
    with Workers(1).pool(None, 1) as pool:
        assembler = Assembler(pool, out, journal, layout)
        for batch in batches:
            assembler.add({batch.split: batch}, batch.split)
        assembler.finish()
    return finish_splits(out, journal, layout.seq_len)


def _lay_out(encoded: dict[str, Encoded], split: str, before: Tally, layout: RowLayout) -> LaidOut:
    return layout.lay_out(encoded[split], before)


def _write(folder: Store, number: int, layout: RowLayout, ranges: list[slice], *jobs: LaidOut) -> Entry:
    packer = layout.packer(-(-sum(each.stop - each.start for each in ranges) // layout.seq_len))
    full = [
        rows
        for (ids, flags, _), each in zip(jobs, ranges, strict=True)
        for rows in packer.add(ids[each], None if flags is None else flags[each])
    ]
    return store_rows(layout.finished(full[0] if full else next(packer.finish())), folder, number)
