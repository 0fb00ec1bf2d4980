"""A run's order of data, and how it continues from a checkpoint: its future may change, and its past may not."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any

from composer_lm.checkpoints.record import Record
from composer_lm.data.epoch_order import Shuffling
from composer_lm.data.mixture import Mixture, Passes
from composer_lm.data.order import DataOrder, Skip
from composer_lm.recipe.changes import Change
from composer_lm.recipe.loaders import Stream
from composer_lm.training.job import Job
from composer_lm.training.phases import in_percent, mixes_of

Saved = dict[str, Any]  # a record's `order`
_WEIGHT = re.compile(r"train_loader\.dataset\.streams\..*\.(proportion|repeat|choose)")
_OTHER_SHARDS = "the training data: train_loader.dataset has other shards than the run read"


class PastChanged(Exception):
    """Each argument is one way in which the recipe would have given the steps that are done other rows."""

    def __init__(self, *differences: str, phase_after: int | None = None) -> None:
        super().__init__(*differences)
        self.phase_after = phase_after  # the step after which the phases differ, if they do


@dataclass
class RunOrder:
    job: Job
    order: DataOrder  # a rewind replaces it
    passes: list[Passes] | None  # None under the first release's order of a mixture

    @classmethod
    def fresh(cls, job: Job) -> "RunOrder":
        return cls._of(job, job.train.passes(job.pieces, job.clock.rows_per_epoch), ())

    @classmethod
    def continuing(cls, job: Job, record: Record, recipe: dict[str, Any], changed: list[Change]) -> "RunOrder":
        """The order after a checkpoint whose `recipe` differs from the job's by `changed`. Raises `PastChanged`."""
        saved = record.order or _first_release_order(job, record, recipe)
        if saved is None or (saved["streams"] is None and record.data != job.train.fingerprint):
            raise PastChanged(*_changed_weights(changed) or [_OTHER_SHARDS])
        if saved["streams"] is None:
            if len(mixes_of(job.stages)) > 1:
                raise PastChanged(
                    "phases: an earlier release began this run, and its order has no place for each stream"
                )
            passes, places = None, {0: 0}
        else:
            places = _match_streams(job.train, saved, record.step)
            _check_mixes(job, saved, places, record.step, changed)
            passes = job.train.passes(job.pieces, job.clock.rows_per_epoch)
            for old, new in places.items():
                passes[new] = Passes(saved["streams"][old]["is_whole"], saved["streams"][old]["left_out"])
        _check_batch_sizes(job, saved, record.step)
        return cls._of(job, passes, _kept_skips(job, saved, places, len(passes or [0]), record.step))

    @classmethod
    def _of(cls, job: Job, passes: list[Passes] | None, skips: tuple[Skip, ...]) -> "RunOrder":
        shuffling = Shuffling(**job.recipe.train_loader.dataset.shuffling(job.recipe.seed))
        if passes:
            order = job.train.order(shuffling, job.pieces, job.clock, passes)
            order = replace(order, mixes=mixes_of(job.stages) or order.mixes)
        else:
            order = job.train.released_order(shuffling, job.pieces, job.clock)
        order = replace(order, skips=skips)
        for first, last in job.recipe.skip_batches:
            if [first, last] not in _listed_skips(skips):
                order = order.skipping(first, last)
        return cls(job, order, passes)

    def saved(self) -> Saved:
        train, clock, streams = self.job.train, self.order.clock, None
        if self.passes:
            named = zip(_names(train), train.sources, self.passes, strict=True)
            streams = [{"name": name, "fingerprint": s.fingerprint, **passes._asdict()} for name, s, passes in named]
        return {
            "streams": streams,
            "rows_per_epoch": clock.rows_per_epoch,
            "batch_changes": list(map(list, clock.batch_changes)),
            "mixes": [[mix.after_step, list(map(str, mix.shares))] for mix in self.order.mixes],
            "skips": [asdict(skip) | {"rows": list(skip.rows)} for skip in self.order.skips],
        }

    def summary(self) -> dict[str, Any]:
        """Its entries in summary.json."""
        rewinds = self.order.rewinds
        return {
            "phases_after": [stage.after_step for stage in self.job.stages[1:]],
            "skipped_batches": [self._steps_of(skip) for skip in self.order.skips if skip.spike_step is None],
            "rewinds": [{"step": skip.spike_step, "skipped": [skip.first, skip.last]} for skip in rewinds],
        }

    def _steps_of(self, skip: Skip) -> list[int]:
        """The steps that a skip applies to. An earlier rewind moves them before those that the recipe names."""
        first = self.order.clock.steps_for(skip.position + 1)
        return [first, first + skip.last - skip.first]


def streams_read_again(job: Job, record: Record, recipe: dict[str, Any]) -> list[str]:
    """The locations of the job's streams that the run which saved `record` has read already."""
    saved = record.order or _first_release_order(job, record, recipe)
    if not (saved and saved["streams"]):
        return [str(source.root) for source in job.train.sources if record.data == job.train.fingerprint]
    read = {saved["streams"][n]["fingerprint"] for n in _streams_read(saved, record.step)}
    ours = zip(job.train.sources, job.train.shares, strict=True)
    return [str(source.root) for source, share in ours if share and source.fingerprint in read]


def _first_release_order(job: Job, record: Record, recipe: dict[str, Any]) -> Saved | None:
    """What a checkpoint without an `order` would have saved. None if the job has other data.

    The first release read a plain dataset in the same order, except that it shuffled it whole at any size.
    """
    dataset, clock = recipe["train_loader"]["dataset"], job.clock
    saved: Saved = {"rows_per_epoch": clock.rows_per_epoch, "batch_changes": [], "mixes": [[0, ["1"]]], "skips": []}
    weights = [Stream.model_construct(**stream).weight for stream in dataset["streams"].values()] or [{}]
    if len(weights) > 1 or dataset["epoch_size"] or weights[0].keys() - {"proportion"}:
        return saved | {"streams": None} if record.data == job.train.fingerprint else None
    for source in (source for source in job.train.sources if Mixture([source], weights).fingerprint == record.data):
        rows = source.rows * job.pieces
        left_out = rows % clock.batch_size if job.recipe.train_loader.drop_last else 0
        stream = {"name": None, "fingerprint": source.fingerprint, "is_whole": True, "left_out": left_out}
        return saved | {"streams": [stream], "rows_per_epoch": rows - left_out}
    return None


def _changed_weights(changed: list[Change]) -> list[str]:
    return [str(change) for change in changed if _WEIGHT.fullmatch(change.key)]


def _names(train: Mixture) -> list[str | None]:
    return [*train.names] or [None]


def _streams_read(saved: Saved, step: int) -> set[int]:
    return {n for after, shares in saved["mixes"] if after < step for n, share in enumerate(shares) if share != "0"}


def _match_streams(train: Mixture, saved: Saved, step: int) -> dict[int, int]:
    """Each saved stream's index -> its index in `train`. They match by content, so one may be renamed or moved."""
    places: dict[int, int] = {}
    names = _names(train)
    for needs_name in (True, False):
        for old, stream in enumerate(saved["streams"]):
            for new, source in enumerate(train.sources):
                name_fits = names[new] == stream["name"] or not needs_name
                is_same = name_fits and source.fingerprint == stream["fingerprint"]
                if is_same and old not in places and new not in places.values():
                    places[old] = new
    lost = [saved["streams"][old]["name"] for old in sorted(_streams_read(saved, step) - places.keys())]
    if lost:
        raise PastChanged(*(_lost_stream(train, name) for name in lost))
    return places


def _lost_stream(train: Mixture, name: str | None) -> str:
    if name is None:
        return _OTHER_SHARDS
    if name in train.names:
        root = train.sources[train.names.index(name)].root
        return f"the training data of the stream '{name}': {root} has other shards than the run read"
    return f"the training data: the run read the stream '{name}', which is missing. Keep it, and give it 0 in a phase"


def _check_mixes(job: Job, saved: Saved, places: dict[int, int], step: int, changed: list[Change]) -> None:
    names = job.train.names or ["the dataset"]
    before = {
        after: {names[places[n]]: Fraction(share) for n, share in enumerate(shares) if share != "0"}
        for after, shares in saved["mixes"]
        if after < step
    }
    now = {
        mix.after_step: {name: share for name, share in zip(names, mix.shares, strict=True) if share}
        for mix in mixes_of(job.stages)
        if mix.after_step < step
    }
    weights = _changed_weights(changed)
    for after in sorted(after for after in before | now if before.get(after) != now.get(after)):
        old, new = (in_percent(mixes[max(n for n in mixes if n <= after)]) for mixes in (before, now))
        if after:
            raise PastChanged(f"phases: the streams' shares at step {after + 1}: {old} -> {new}", phase_after=after)
        raise PastChanged(*weights or [f"train_loader.dataset.streams: the shares at step 1: {old} -> {new}"])
    if saved["rows_per_epoch"] != job.clock.rows_per_epoch and not any(change.is_refused for change in changed):
        raise PastChanged(*weights, f"the rows in an epoch: {saved['rows_per_epoch']} -> {job.clock.rows_per_epoch}")


def _check_batch_sizes(job: Job, saved: Saved, step: int) -> None:
    before = replace(job.clock, batch_changes=tuple(map(tuple, saved["batch_changes"])))
    for after, _ in sorted((*before.batch_changes, *job.clock.batch_changes)):
        old, new = (clock.batch_size_at(after + 1) for clock in (before, job.clock))
        if after < step and old != new:
            raise PastChanged(
                f"phases: the global_train_batch_size at step {after + 1}: {old} -> {new}", phase_after=after
            )


def _kept_skips(job: Job, saved: Saved, places: dict[int, int], streams: int, step: int) -> tuple[Skip, ...]:
    """The saved skips that are done, are a rewind's, or were moved by one. The recipe gives the others anew."""
    olds, asked, kept = {new: old for old, new in places.items()}, job.recipe.skip_batches, []
    has_rewound = any(skip["spike_step"] is not None for skip in saved["skips"])
    for entry in saved["skips"]:
        skip = Skip(**entry | {"rows": tuple(entry["rows"][olds[n]] if n in olds else 0 for n in range(streams))})
        is_done, is_asked = skip.position < job.clock.rows(step), [skip.first, skip.last] in asked
        if skip.spike_step is not None or (is_asked and (is_done or has_rewound)):
            kept.append(skip)
        elif is_done:
            raise PastChanged(f"skip_batches: [{skip.first}, {skip.last}] has been skipped, and is no longer listed")
    for first, last in asked:
        if first <= step and [first, last] not in _listed_skips(kept):
            raise PastChanged(
                f"skip_batches: [{first}, {last}] is new, and step {first} is done. "
                "Go back to a checkpoint before it with resume_from=STEP"
            )
    return tuple(kept)


def _listed_skips(skips: Iterable[Skip]) -> list[list[int]]:
    """The skips that come from `skip_batches` and not from a rewind, as that key writes them."""
    return [[skip.first, skip.last] for skip in skips if skip.spike_step is None]
