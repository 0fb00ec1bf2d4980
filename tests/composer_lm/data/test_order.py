import subprocess
import sys
import tracemalloc
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from composer_lm.data.epoch_order import EpochOrder, Shuffling
from composer_lm.data.index import Spans
from composer_lm.data.interleaving import Interleaving, shares_of
from composer_lm.data.order import FILLER, DataOrder, Mix, StreamOrder, rank_share
from composer_lm.data.walk import LazyWalk, WholeWalk
from composer_lm.distributed.world import World
from composer_lm.recipe.durations import Clock

pytestmark = pytest.mark.filterwarnings("ignore:Shuffle block size")

STEPS = 30
shard_rows = st.lists(st.integers(1, 12), min_size=1, max_size=5)
shufflings = st.builds(
    Shuffling,
    st.booleans(),
    st.integers(0, 99),
    st.sampled_from(["py1e", "py1br", "py1s", "py2s", "naive"]),
    st.integers(4, 20),
    st.integers(1, 4),
)


@pytest.fixture(autouse=True, scope="module")
def small_groups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("composer_lm.data.walk.GROUP", 16)
        yield


@st.composite
def orders(draw):
    """Any streams, shares, phases and batch sizes."""
    shuffling, pieces = draw(shufflings), draw(st.integers(1, 2))
    walks = [
        WholeWalk(EpochOrder([rows], [{}], None, shuffling), pieces) if is_whole else LazyWalk(rows, pieces, shuffling)
        for rows, is_whole in draw(st.lists(st.tuples(shard_rows, st.booleans()), min_size=1, max_size=5))
    ]
    firsts = accumulate((walk.length for walk in walks), initial=0)
    weights = st.lists(st.just(0) | st.floats(0.001, 10), min_size=len(walks), max_size=len(walks)).filter(any)
    starts = sorted(draw(st.sets(st.integers(1, STEPS), max_size=6)))
    clock = Clock(draw(st.integers(1, 9)), 1, draw(st.integers(9, 60)), cuts_at_epochs=draw(st.booleans()))
    for start in starts[::2]:
        clock = clock.changing_batch_size(start, draw(st.integers(1, 9)))
    streams = [StreamOrder(walk, first, str(n)) for n, (walk, first) in enumerate(zip(walks, firsts, strict=False))]
    return DataOrder(streams, [Mix(start, shares_of(draw(weights))) for start in (0, *starts)], clock)


def streams_of(order, numbers):
    return Spans([stream.walk.length for stream in order.streams]).of(numbers)


@settings(max_examples=150)
@given(orders(), st.integers(1, 3), st.integers(1, 3))
def test_what_the_ranks_read_keeps_to_the_shares_and_repeats_nothing_early(order, nodes, per_node):
    worlds = [World(rank, nodes * per_node, rank % per_node, per_node) for rank in range(nodes * per_node)]
    count = len(order.streams)
    due, times_read = [Fraction()] * count, np.zeros(sum(stream.walk.length for stream in order.streams), int)
    for step in range(1, STEPS + 1):
        shares = [rank_share(order.batch(step), order.clock.batch_size_at(step), world) for world in worlds]
        assert len(set(map(len, shares))) == 1
        read = np.concatenate([share[share != FILLER] for share in shares])
        np.add.at(times_read, read, 1)
        mix = [mix for mix in order.mixes if mix.after_step < step][-1]
        assert all(mix.shares[stream] for stream in streams_of(order, read))
        for n, stream in enumerate(order.streams):
            own = times_read[stream.first : stream.first + stream.walk.length]
            due[n] += mix.shares[n] * len(read)
            assert abs(own.sum() - due[n]) <= count
            assert own.max() - own.min() <= 1
            assert own.sum() == order.trained(step)[n]


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=8), st.integers(0, 10**12))
@example([8, 2], 10**12)
def test_without_phases_a_stream_is_within_half_a_row_for_each_other_one_at_any_position(weights, rows):
    shares = shares_of(weights)
    interleaving = Interleaving(shares, [Fraction()] * len(shares), list(map(str, weights)))
    counts = interleaving.counts(rows)
    assert sum(counts) == rows
    assert max(abs(count - share * rows) for count, share in zip(counts, shares, strict=True)) <= (len(shares) - 1) / 2
    assert np.bincount(interleaving.streams(rows, rows + sum(weights))).tolist() == weights


@given(shard_rows, shufflings, st.integers(1, 3), st.integers(0, 2), st.integers(0, 200), st.integers(0, 50))
def test_any_part_of_a_lazy_walk_is_that_of_the_whole(rows, shuffling, pieces, left_out, start, count):
    left_out = min(left_out, sum(rows) * pieces - 1)
    whole = LazyWalk(rows, pieces, shuffling, left_out).take(0, 250)
    part = LazyWalk(rows, pieces, shuffling, left_out).take(start, start + count)
    assert part.tolist() == whole[start : start + count].tolist()
    if not shuffling.shuffle:
        streamings = WholeWalk(EpochOrder([rows], [{}], None, shuffling), pieces, left_out)
        assert whole.tolist() == streamings.take(0, 250).tolist()


def test_a_lazy_walk_is_shuffled_anew_in_each_pass_and_under_each_seed():
    first, second = LazyWalk([10] * 40, 1, Shuffling(True, 1, "py1e", 64)).take(0, 800).reshape(2, -1)
    other = LazyWalk([10] * 40, 1, Shuffling(True, 2, "py1e", 64)).take(0, 400)
    assert max(np.mean(first == each) for each in (second, other, np.arange(400))) < 0.1
    assert np.mean(np.diff(first // 10) == 0) < 0.5  # rows of one shard seldom follow each other


def test_a_lazy_walk_gives_the_rows_that_saved_runs_rest_on():
    assert LazyWalk([7, 9, 8, 5] * 3, 1, Shuffling(True, 17, "py1e", 16, 2)).take(80, 92).tolist() == [
        86,
        42,
        83,
        55,
        6,
        54,
        40,
        2,
        53,
        5,
        55,
        6,
    ]


@given(orders(), st.integers(1, 10), st.integers(0, 9))
def test_a_skip_leaves_the_past_and_continues_with_the_rows_after_it(order, first, more):
    last, clock = first + more, order.clock
    skipping = order.skipping(first, last)
    before, after = clock.rows(first - 1), clock.rows(last)
    assert skipping.take(0, before).tolist() == order.take(0, before).tolist()
    for n in range(len(order.streams)):
        ours, theirs = skipping.take(before, before + 90), order.take(after, after + 90)
        ours, theirs = (numbers[streams_of(order, numbers) == n].tolist() for numbers in (ours, theirs))
        assert ours[: len(theirs)] == theirs[: len(ours)]
    steady = replace(order, mixes=order.mixes[:1], clock=Clock(clock.batch_size, 1, 10**6))
    assert steady.skipping(first, last).batch(first + 3).tolist() == steady.batch(last + 4).tolist()


def test_a_skip_keeps_passing_over_its_rows_when_one_is_put_before_it():
    order = DataOrder([StreamOrder(LazyWalk([99], 1, Shuffling()))], [Mix(0, shares_of([1]))], Clock(1, 1, 99))
    assert order.skipping(7, 8).skipping(2, 4).take(0, 5).tolist() == [0, 4, 5, 8, 9]
    assert order.skipping(3, 4).skipping(2, 4).take(0, 3).tolist() == [0, 6, 7]


def test_a_step_among_a_billion_rows_takes_little_memory():
    shuffling, shards = Shuffling(True, shuffle_block_size=1 << 16), [8192] * 61_000
    streams = [StreamOrder(LazyWalk(shards, 1, shuffling), n * sum(shards)) for n in range(2)]
    order = DataOrder(streams, [Mix(0, shares_of([0.8, 0.2]))], Clock(1000, 1, 10**9))
    order.batch(1)  # which imports the shuffles
    tracemalloc.start()
    batch = order.batch(987_654)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.bincount(streams_of(order, np.unique(batch))).tolist() == [800, 200]
    assert peak < 30e6


def test_the_order_needs_no_torch():
    code = "import sys, composer_lm.training.run_order; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
