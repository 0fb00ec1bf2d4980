import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.testing import assert_close

from composer_lm.models.network import IGNORE
from composer_lm.models.ops.head_loss import compile_softmax_with
from tests.composer_lm.models import tiny

each_mix = pytest.mark.parametrize("mix", tiny.MIXES.values(), ids=tiny.MIXES)
IDS, TARGETS = tiny.tokens(0), tiny.tokens(1).masked_fill(tiny.tokens(2) < 10, IGNORE)


def loss_and_gradients(network, loss=None):
    loss = network(IDS, TARGETS).nll if loss is None else loss
    return loss, torch.autograd.grad(loss / IDS.numel(), list(network.parameters()))


@each_mix
def test_loss_and_gradients_equal_plain_cross_entropy_of_the_logits(mix):
    network = tiny.model(**mix)
    plain = F.cross_entropy(network.logits(IDS).flatten(0, 1), TARGETS.flatten(), reduction="sum")
    assert_close(loss_and_gradients(network), loss_and_gradients(network, plain))


@each_mix
def test_no_position_sees_a_later_one(mix):
    network = tiny.model(**mix)
    before = network.logits(IDS)
    for position in range(1, tiny.CONTEXT):
        changed = IDS.clone()
        changed[:, position] = (changed[:, position] + 1) % tiny.VOCAB
        after = network.logits(changed)
        assert torch.equal(after[:, :position], before[:, :position])
        assert (after != before)[:, position:].any(-1).all()


@each_mix
def test_cached_logits_equal_uncached(mix):
    network = tiny.model(**mix)
    cache = network.new_cache()
    pieces = [network.logits(piece, cache) for piece in IDS.split([5, 1, 1, 6, 3], dim=1)]
    assert_close(torch.cat(pieces, dim=1), network.logits(IDS))
    with pytest.raises(ValueError, match="17 tokens do not fit"):
        network.logits(IDS[:, :1], cache)


def test_gpt2_small_has_its_published_size():
    with torch.device("meta"):
        size = {"vocab_size": 50257, "max_seq_len": 1024, "d_model": 768, "n_heads": 12, "n_layers": 12}
        network = tiny.config(**size, **tiny.MIXES["gpt2"]).build()
    assert sum(p.numel() for p in network.parameters()) == 124_439_808
    assert network.flops_per_token(1024) == 6 * (12 * 12 * 768**2 + 50257 * 768) + 12 * 12 * 768 * 1024


def test_counts_for_a_gated_block_with_grouped_queries():
    network = tiny.model(n_kv_heads=1, expansion_ratio=3)
    matmuls = 2 * (2 * 32 * 32 + 2 * 32 * 8 + 3 * 32 * 96) + 32 * tiny.VOCAB
    assert sum(p.numel() for p in network.parameters()) == matmuls + 32 * tiny.VOCAB + 5 * 32 + 4 * 8
    assert network.flops_per_token(10) == 6 * matmuls + 12 * 2 * 32 * 10
    assert tiny.model().flops_per_token(10) - tiny.model(sliding_window=4).flops_per_token(10) == 12 * 32 * 6


def kept_per_token(network, ids, positions=None):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        network(ids, ids, positions)
    for parameter in network.parameters():
        kept.pop(parameter.data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values()) / ids.numel()


@each_mix
def test_the_activation_estimate_is_near_what_autograd_keeps(mix):
    network = tiny.model(**mix, d_model=128)
    assert network.activation_bytes_per_token() == pytest.approx(kept_per_token(network, IDS), rel=0.15)


@pytest.mark.parametrize("n_kv_heads", [None, 2])
@pytest.mark.parametrize("isolates", [False, True])
def test_a_token_takes_no_more_memory_in_a_row_ten_times_as_long(n_kv_heads, isolates):
    network = tiny.model(n_kv_heads=n_kv_heads, max_seq_len=640)
    short, long = (
        kept_per_token(network, torch.zeros(1, length, dtype=int), torch.arange(length)[None] if isolates else None)
        for length in (64, 640)
    )
    assert long <= short


@pytest.mark.parametrize(("zero", "projection_std"), [(False, 0.05), (True, 0.0)])
def test_a_model_built_on_meta_is_initialised_in_full(zero, projection_std):
    with torch.device("meta"):
        network = tiny.config(**tiny.GPT2, d_model=128, init_std=0.1, zero_init_projections=zero).build()
    for parameter in network.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    network.reset_parameters()
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1:
            assert (parameter == (0 if name.endswith("bias") else 1)).all()
        else:
            assert parameter.std().item() == pytest.approx(projection_std if ".out." in name else 0.1, rel=0.1)


@each_mix
def test_a_model_built_on_meta_needs_only_the_state_dict(mix):
    original = tiny.model(**mix)
    with torch.device("meta"):
        network = tiny.config(**mix).build()
    network.load_state_dict(original.state_dict(), assign=True)
    assert torch.equal(network.logits(IDS), original.logits(IDS))


def test_dropout_acts_only_in_training():
    network = tiny.model(dropout=0.5)
    assert torch.equal(network.logits(IDS), tiny.model().logits(IDS))
    assert not torch.equal(network.train().logits(IDS), network.logits(IDS))


@each_mix
def test_activation_checkpointing_changes_nothing(mix):
    network = tiny.model(**mix)
    expected = loss_and_gradients(network)
    apply_activation_checkpointing(network, check_fn=network.is_block)
    assert not any(network.is_block(wrapper) for wrapper in network.blocks)
    assert_close(loss_and_gradients(network), expected)


@each_mix
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.bfloat16, torch.bfloat16)],
    ids=str,
)
def test_low_precision_is_near_fp32(mix, weights, autocast):
    network = tiny.model(**mix)
    expected, expected_gradients = loss_and_gradients(network)
    with torch.autocast("cpu", autocast):
        loss = network.to(weights)(IDS, TARGETS).nll
    loss, gradients = loss_and_gradients(network, loss)
    assert_close(loss, expected, rtol=0.01, atol=0)
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert (ours - theirs).norm() < 0.15 * theirs.norm()


def test_it_compiles_to_one_graph_and_once():
    network = tiny.model(**tiny.MIXES["window"])
    expected = loss_and_gradients(network)
    apply_activation_checkpointing(network, check_fn=network.is_block)
    compile_softmax_with(backend="aot_eager")
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert_close(loss_and_gradients(compiled), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(tiny.tokens(3), tiny.tokens(4))
    with torch.no_grad():
        assert_close(compiled(IDS, TARGETS), network(IDS, TARGETS))
