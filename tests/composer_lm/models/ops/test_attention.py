import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask
from torch.testing import assert_close

from composer_lm.models.ops.attention import Documents, block_mask, sliding_attention
from tests.composer_lm.models import tiny

LENGTHS = [[5, 1, 10], [16], [9, 7]]


def positions_of(rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


@pytest.mark.parametrize("switches", tiny.MIXES.values(), ids=tiny.MIXES)
def test_packed_documents_have_the_loss_and_gradients_of_each_alone(switches):
    network, ids, targets = tiny.model(**switches), tiny.tokens(), tiny.tokens(1)
    packed = network(ids, targets, positions_of(LENGTHS)).nll
    alone = sum(
        network(inputs[None], outputs[None]).nll
        for row, lengths in enumerate(LENGTHS)
        for inputs, outputs in zip(ids[row].split(lengths), targets[row].split(lengths), strict=True)
    )
    assert_close(packed, alone)
    gradients = (torch.autograd.grad(loss, list(network.parameters())) for loss in (packed, alone))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_changing_a_document_leaves_its_neighbours_unchanged(compiled):
    network, ids, positions = tiny.model(), tiny.tokens(), positions_of([[5, 4, 7]] * 3)
    states = torch.compile(network.hidden_states, backend="eager") if compiled else network.hidden_states
    changed = ids.clone()
    changed[:, 5:9] = (ids[:, 5:9] + 1) % tiny.VOCAB
    differs = (states(ids, positions=positions) != states(changed, positions=positions)).any(-1)
    assert differs.tolist() == [[5 <= column < 9 for column in range(16)]] * 3


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4))
def test_flex_attention_is_given_just_the_blocks_that_hold_a_visible_key(lengths):
    mask, size = block_mask(positions_of([lengths])), sum(lengths)
    visible = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, size, size, "cpu")[0, 0], visible.bool())
    assert torch.equal(mask.to_dense()[0].float(), torch.max_pool2d(visible[None], 128, ceil_mode=True))


@pytest.mark.parametrize("window", [None, 4])
def test_the_mask_that_a_gpu_takes_for_dropout_confines_each_document(window):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 4, 16, 8), *torch.randn(2, 3, 2, 16, 8)
    masked = Documents(positions_of(LENGTHS), window).attend_through_mask(q, k, v, dropout=0.0, scale=0.3)
    for row, lengths in enumerate(LENGTHS):
        is_seen = torch.block_diag(*(torch.ones(n, n).tril().triu(1 - (window or n)) for n in lengths)).bool()
        scores = (0.3 * q[row] @ k[row, [0, 0, 1, 1]].mT).masked_fill(~is_seen, -torch.inf)
        assert_close(masked[row], scores.softmax(-1) @ v[row, [0, 0, 1, 1]])


@pytest.mark.parametrize("length", [17, 48, 61])
@pytest.mark.parametrize("window", [1, 5, 16, 23])
def test_a_sliding_window_has_the_values_and_gradients_of_a_band_mask(window, length):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]
    band = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    ours = sliding_attention(*inputs, window, 0.0, 0.3)
    plain = F.scaled_dot_product_attention(*inputs, band, scale=0.3, enable_gqa=True)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(mixed.sin().sum(), inputs) for mixed in (ours, plain)))
