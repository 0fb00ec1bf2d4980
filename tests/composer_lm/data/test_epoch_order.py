import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import StreamingDataset
from streaming.base.stream import Stream

from composer_lm.data.epoch_order import EpochOrder, Shuffling

ABSOLUTE = st.sampled_from([{}, {"repeat": 0.7}, {"repeat": 2.5}, {"choose": 3}, {"choose": 41}])
RELATIVE = st.builds(dict, proportion=st.sampled_from([0.1, 0.33, 1, 7]))


@st.composite
def orders(draw):
    shard_rows = draw(st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=4), min_size=1, max_size=3))
    kind = draw(st.sampled_from([ABSOLUTE, RELATIVE, st.just({})]))
    weights = [draw(kind) for _ in shard_rows]
    epoch_size = None if kind is ABSOLUTE else draw(st.none() | st.integers(5, 70))
    return EpochOrder(
        shard_rows, weights, epoch_size, Shuffling(draw(st.booleans()), draw(st.integers(0, 99)), "naive")
    )


def streamings_rows(order, epoch):
    """StreamingDataset's own choice of an epoch's rows, on a dataset that has sizes and no files."""
    dataset, sizes = object.__new__(StreamingDataset), np.concatenate(order.shard_rows)
    streams = [Stream(local="nowhere", **weight) for weight in order.weights]
    Stream.apply_weights(
        streams, np.array(list(map(sum, order.shard_rows))), order.epoch_size, order.shuffling.shuffle_seed
    )
    counts = np.array(list(map(len, order.shard_rows)))
    vars(dataset).update(
        streams=streams,
        num_streams=len(streams),
        shards_per_stream=counts,
        shard_offset_per_stream=counts.cumsum() - counts,
        samples_per_shard=sizes,
        sample_offset_per_shard=sizes.cumsum() - sizes,
        shuffle_seed=order.shuffling.shuffle_seed,
        epoch_seed_change=order.shuffling.shuffle,
        sampling_method="balanced",
        sampling_granularity=1,
    )
    return dataset.resample_streams(epoch)


@settings(max_examples=200)
@given(orders(), st.integers(0, 3))
def test_an_epoch_has_the_rows_and_the_order_that_streaming_gives(order, epoch):
    from streaming.base.shuffle import get_shuffle

    sizes, rows = streamings_rows(order, epoch)
    shuffled = (
        get_shuffle("naive", sizes, 1, order.shuffling.shuffle_seed, epoch, 16)
        if order.shuffling.shuffle
        else slice(None)
    )
    assert order.epoch(epoch).tolist() == rows[shuffled].tolist()
    assert sum(order.stream_rows()) == len(rows)
