import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_lm.data.benchmarks.packing import pack
from composer_lm.data.benchmarks.requests import Request
from composer_lm.models.ops.attention import branching, visible

TEXTS = st.lists(st.tuples(st.lists(st.integers(1, 3), min_size=2, max_size=9), st.integers(1, 8)), min_size=1)


@given(TEXTS, st.booleans(), st.integers(1, 40))
def test_each_scored_token_sees_exactly_the_text_before_it(texts, may_branch, most_tokens):
    requests = [Request(tuple(ids), min(scored, len(ids) - 1), n) for n, (ids, scored) in enumerate(texts)]
    found = []
    for batch in pack(requests, 8, may_branch, most_tokens, most_scored=9, most_rows=3):
        rows, width = batch.input_ids.shape
        assert rows <= 3 and width <= 8 and (rows == 1 or rows * width <= most_tokens)
        with branching():
            seen = visible(torch.from_numpy(batch.positions))[:, 0].numpy()
        for place, target, option in zip(batch.places[batch.place_of], batch.targets, batch.options, strict=True):
            row, column = divmod(place, width)
            columns = seen[row, column] if may_branch else slice(column + 1)
            assert batch.positions[row, columns].tolist() == list(range(len(batch.positions[row, columns])))
            found.append((option, (*batch.input_ids[row, columns].tolist(), target)))
    assert sorted(found) == [(n, ids[: len(ids) - back]) for ids, count, n in requests for back in range(count)[::-1]]


def test_a_shared_context_is_read_once_and_its_last_logits_serve_every_choice():
    requests = [Request((*range(1, 31), 40 + n, 50), 2, n) for n in range(4)]
    (batch,) = pack(requests, 64, True, 1000, 1000, 10)
    assert batch.input_ids.size == 30 + 4 and len(batch.places) == 1 + 4
