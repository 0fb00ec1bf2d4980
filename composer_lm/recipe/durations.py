"""Durations in any unit, and the clock that turns them all into steps."""

import math
import re
import time
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

_SCALES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_TRAINING_TIME = re.compile(rf"({_NUMBER}) ?([kKMBT]?)(ba|ep|tok|sp|dur)")
_WALL_TIME_PART = re.compile(rf"({_NUMBER}) ?(sec|min|s|m|h|d) ?")


def parse(text: object) -> tuple[Fraction, str]:
    """The amount and unit of a duration. Wall-clock time, such as `1h30min`, comes back in the unit `sec`."""
    words = str(text).strip()
    if match := _TRAINING_TIME.fullmatch(words):
        amount, unit = _number(match[1]) * _SCALES[match[2]], match[3]
        if unit in ("ba", "sp", "tok") and amount.denominator != 1:
            raise ValueError(f"'{text}' is not a whole number of {unit}. Round it, or write a fraction as in 0.5dur.")
        return amount, unit
    if words and not _WALL_TIME_PART.sub("", words):
        return sum((_number(n) * _SECONDS[unit] for n, unit in _WALL_TIME_PART.findall(words)), Fraction()), "sec"
    raise ValueError(
        f"'{text}' is not a duration. Write a number and its unit, as in 1000ba (steps), 2ep (epochs), "
        "5000sp (rows), 300Mtok (tokens) or 0.1dur (of the run)."
    )


def _number(text: str) -> Fraction:
    return Fraction(text.replace("_", ""))


@dataclass(frozen=True)
class Clock:
    """How a run's rows, tokens and epochs map to its steps. A row counts as `seq_len` tokens, padding included."""

    batch_size: int  # of the first step
    seq_len: int
    rows_per_epoch: int
    total_steps: int = 0
    batch_changes: tuple[tuple[int, int], ...] = ()  # a step, and the batch size after it
    cuts_at_epochs: bool = True  # whether an epoch's last batch is cut short, or filled from the next epoch
    duration: str | None = field(default=None, compare=False)  # of the run, as it was written

    @property
    def steps_per_epoch(self) -> int:
        """The steps of an epoch, at the first batch size."""
        return math.ceil(self.rows_per_epoch / self.batch_size)

    def lasting(self, duration: str) -> "Clock":
        return replace(self, total_steps=self.steps(duration), duration=duration)

    def changing_batch_size(self, after_step: int, size: int) -> "Clock":
        if size == self.batch_size_at(after_step + 1):
            return self
        changed = replace(self, batch_changes=(*self.batch_changes, (after_step, size)))
        return changed.lasting(self.duration) if self.duration else changed

    def batch_size_at(self, step: int) -> int:
        return next((size for after, size in reversed(self.batch_changes) if step > after), self.batch_size)

    def steps(self, duration: str) -> int:
        """The number of steps that it takes to get through `duration`. Only a duration of zero takes none."""
        amount, unit = parse(_training_time(duration))
        if unit == "ba":
            return int(amount)
        if unit != "dur":
            return self.steps_for(
                {"sp": amount, "tok": amount / self.seq_len, "ep": amount * self.rows_per_epoch}[unit]
            )
        if rows := self.rows_in(duration):
            return min(self.steps_for(rows), self.total_steps) if amount <= 1 else self.steps_for(rows)
        return max(int(amount * self.total_steps), 1) if amount else 0

    def rows_in(self, duration: str) -> int | None:
        """The rows that `duration` stands for, if its steps depend on where in the run it lies. Otherwise None.

        `dur` is a fraction of the run in the unit of the run's own duration.
        """
        unit = parse(duration)[1]
        if not self.batch_changes or (parse(self.duration or "1ba")[1] if unit == "dur" else unit) in ("ba", "sec"):
            return None
        steady = replace(self, batch_changes=()).lasting(self.duration or "1ba")
        return steady.rows(steady.steps(duration))

    def steps_after(self, step: int, duration: str) -> int:
        """The steps that `duration` takes, if it begins after `step`."""
        rows = self.rows_in(duration)
        return self.steps_for(self.rows(step) + rows) - step if rows else self.steps(duration)

    def steps_until(self, step: int, duration: str) -> int:
        """The steps that `duration` takes, if it ends with `step`."""
        rows = self.rows_in(duration)
        if not rows or rows > self.rows(step):
            return self.steps(duration)
        return step - self.steps_for(self.rows(step) - rows + 1) + 1

    def period(self, duration: str) -> int:
        """The steps of a duration that recurs, for something that can only count steps."""
        amount, unit = parse(duration)
        if not self.rows_in(duration):
            return self.steps(duration)
        if unit == "dur":
            return max(int(amount * self.total_steps), 1)
        raise ValueError(f"the batch size changes, so '{duration}' is no fixed number of steps. Give it in ba.")

    def tokens(self, steps: int) -> int:
        return self.rows(steps) * self.seq_len

    def epochs(self, steps: int) -> float:
        return self.rows(steps) / self.rows_per_epoch

    def rows(self, steps: int) -> int:
        """The rows that the first `steps` steps train on."""
        first, done, size = next(span for span in reversed(self._spans) if span[0] <= steps)
        return self._rows_after(done, steps - first, size)

    def steps_for(self, rows: Fraction | int) -> int:
        """The fewest steps that train on this many rows."""
        first, done, size = next(span for span in reversed(self._spans) if span[1] <= rows)
        rest_of_epoch = -done % self.rows_per_epoch
        if not self.cuts_at_epochs or rows - done <= rest_of_epoch:
            return first + _batches(rows - done, size)
        epochs, rest = divmod(rows - done - rest_of_epoch, self.rows_per_epoch)
        whole_epochs = epochs * _batches(self.rows_per_epoch, size)
        return first + _batches(rest_of_epoch, size) + whole_epochs + _batches(rest, size)

    def steps_of_epoch(self, epoch: int) -> range:
        """The steps, counted from 1, that begin in an epoch, counted from 0."""
        return range(*(self.steps_for(n * self.rows_per_epoch) + 1 for n in (epoch, epoch + 1)))

    @cached_property
    def _spans(self) -> list[tuple[int, int, int]]:
        """For each batch size: the steps before it, their rows, and the size."""
        spans = [(0, 0, self.batch_size)]
        for step, size in self.batch_changes:
            first, done, earlier = spans[-1]
            spans.append((step, self._rows_after(done, step - first, earlier), size))
        return spans

    def _rows_after(self, done: int, steps: int, size: int) -> int:
        rest_of_epoch = -done % self.rows_per_epoch
        if not self.cuts_at_epochs or steps * size <= rest_of_epoch:
            return done + steps * size
        epochs, rest = divmod(steps - _batches(rest_of_epoch, size), _batches(self.rows_per_epoch, size))
        return done + rest_of_epoch + epochs * self.rows_per_epoch + rest * size


def _batches(rows: Fraction | int, size: int) -> int:
    return -(-rows // size)


def _training_time(text: Any) -> str:
    if parse(text)[1] == "sec":
        raise ValueError(f"'{text}' is wall-clock time, which would make the run differ each time. Use ba, ep or tok.")
    return text


def _wall_time(text: Any) -> str:
    if parse(text)[1] != "sec":
        raise ValueError(f"'{text}' is not wall-clock time. Write it as in 45min or 3h50min.")
    return text


def _above_zero(text: Any) -> str:
    if not parse(text)[0]:
        raise ValueError(f"'{text}' is a duration of zero. Give a longer one.")
    return text


def _to_steps(text: Any, info: ValidationInfo) -> int:
    """A duration in steps. There is no clock when a saved model is loaded, and its options hold steps already."""
    return info.context.steps(text) if info.context else text


def _to_period(text: Any, info: ValidationInfo) -> int:
    return info.context.period(text) if info.context else text


Interval = Annotated[str, BeforeValidator(_above_zero)]  # of training time or of wall-clock time
Duration = Annotated[Interval, BeforeValidator(_training_time)]
WallTime = Annotated[Interval, BeforeValidator(_wall_time)]
Steps = Annotated[int, BeforeValidator(_to_steps)]  # a duration in the recipe, and steps in a component's code
Period = Annotated[int, BeforeValidator(_to_period)]  # likewise, for one that recurs


class Every:
    """Something that recurs, by steps or by the wall clock. With no interval it is due only at the step `also`."""

    def __init__(self, interval: str | None, clock: Clock, also: int | None = None) -> None:
        self.also = also
        by_wall_clock = interval is not None and parse(interval)[1] == "sec"
        self.seconds = float(parse(interval)[0]) if by_wall_clock else None
        self.steps = None if by_wall_clock or interval is None else clock.steps(interval)
        self.clock, self.rows = clock, clock.rows_in(interval) if interval else None
        self.restart()

    def is_due(self, step: int) -> bool:
        if step == self.also:
            return True
        if self.seconds:
            return time.monotonic() - self._since >= self.seconds
        if self.rows and step:
            return self.clock.rows(step) // self.rows > self.clock.rows(step - 1) // self.rows
        return self.steps is not None and step % self.steps == 0

    def restart(self) -> None:
        self._since = time.monotonic()
