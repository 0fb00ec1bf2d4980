import itertools
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from composer_lm.recipe import durations
from composer_lm.recipe.durations import Clock, Every, parse

clocks = st.builds(Clock, st.integers(1, 9), st.integers(1, 9), st.integers(1, 40), st.integers(1, 500))


def rows_seen(clock):
    """The rows seen after 0, 1, 2, ... steps, counted batch by batch."""
    rows = range(clock.rows_per_epoch)
    epoch = [len(rows[start : start + clock.batch_size]) for start in rows[:: clock.batch_size]]
    return itertools.accumulate(itertools.cycle(epoch), initial=0)


def steps_to_see(rows, clock):
    return next(step for step, seen in enumerate(rows_seen(clock)) if seen >= rows)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("10_000ba", 10_000, "ba"),
        ("1e9tok", 10**9, "tok"),
        ("2.5Btok", 2_500_000_000, "tok"),
        ("300 Mtok", 300_000_000, "tok"),
        (".1dur", Fraction(1, 10), "dur"),
        ("1.5ep", Fraction(3, 2), "ep"),
        ("1h30min", 5400, "sec"),
    ],
)
def test_durations_are_read_exactly(text, amount, unit):
    assert parse(text) == (amount, unit)


@pytest.mark.parametrize("text", [100, None, True, "", "ba", "-1ba", "1.5ba", "1,000ba", "10steps", "3mtok", "5ms"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        parse(text)


@given(st.integers(0, 10**9), st.sampled_from(["k", "M", "B", "T"]), st.sampled_from(["ba", "sp", "tok"]))
def test_a_scaled_decimal_loses_no_digit(thousandths, scale, unit):
    text = f"{thousandths // 1000}.{thousandths % 1000:03}{scale}{unit}"
    assert parse(text) == (thousandths * 1000 ** "kMBT".index(scale), unit)


@given(st.lists(st.sampled_from([*"019._e- kMsh", "ba", "tok", "dur", "min"]), max_size=6).map("".join))
def test_any_text_is_a_duration_or_is_explained(text):
    try:
        assert parse(text)[0] >= 0
    except ValueError as error:
        assert str(error).startswith(f"'{text}' is not a")


@given(clocks, st.integers(0, 300))
def test_steps_equal_a_count_batch_by_batch(clock, amount):
    assert clock.steps(f"{amount}ba") == amount
    assert clock.steps(f"{amount}sp") == steps_to_see(amount, clock)
    assert clock.steps(f"{amount}tok") == steps_to_see(Fraction(amount, clock.seq_len), clock)
    assert clock.steps(f"{amount}e-2ep") == steps_to_see(Fraction(amount, 100) * clock.rows_per_epoch, clock)


@given(clocks, st.integers(0, 300))
def test_tokens_equal_a_count_and_lead_back_to_their_step(clock, steps):
    assert clock.tokens(steps) == next(itertools.islice(rows_seen(clock), steps, None)) * clock.seq_len
    assert clock.steps(f"{clock.tokens(steps)}tok") == steps


@given(clocks, st.integers(1, 100))
def test_a_fraction_of_the_run_rounds_down_but_never_to_zero(clock, percent):
    assert clock.steps(f"{percent / 100}dur") == max(1, percent * clock.total_steps // 100)


def test_an_interval_recurs_by_steps_or_never(clock):
    assert [step for step in range(1, 26) if Every("1ep", clock).is_due(step)] == [10, 20]
    assert not Every(None, clock).is_due(10)


def test_a_wall_clock_interval_is_due_until_it_is_restarted(clock, monkeypatch):
    monkeypatch.setattr(durations.time, "monotonic", lambda: 0)
    every = Every("1min", clock)
    assert not every.is_due(1)
    monkeypatch.setattr(durations.time, "monotonic", lambda: 60)
    assert every.is_due(1)
    every.restart()
    assert not every.is_due(2)


@given(clocks, st.booleans(), st.dictionaries(st.integers(1, 30), st.integers(1, 9), max_size=3), st.integers(1, 200))
def test_with_changing_batch_sizes_rows_and_steps_equal_a_count(clock, cuts, changes, rows):
    clock, size, seen = replace(clock, cuts_at_epochs=cuts), clock.batch_size, [0]
    for step, new in sorted(changes.items()):
        clock = clock.changing_batch_size(step, new)
    for done in range(220):
        size, rest_of_epoch = changes.get(done, size), clock.rows_per_epoch - seen[-1] % clock.rows_per_epoch
        seen.append(seen[-1] + (min(size, rest_of_epoch) if cuts else size))
    assert [clock.rows(step) for step in range(221)] == seen
    assert clock.steps(f"{rows}sp") == next(step for step, count in enumerate(seen) if count >= rows)
