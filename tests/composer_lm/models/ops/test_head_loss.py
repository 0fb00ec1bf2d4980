from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from composer_lm.models.network import IGNORE, TokenLosses
from composer_lm.models.ops.head_loss import compile_softmax_with, head_loss, logits_loss


@pytest.fixture(autouse=True, params=[16, 1024], ids=["tiled", "whole"])
def _tile(request, monkeypatch):
    monkeypatch.setattr("composer_lm.models.ops.head_loss.CPU_TILE", request.param)


def problem(positions=22, vocab=37, width=8):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(2, positions // 2, width), torch.randn(vocab, width), torch.randn(vocab)
    targets = torch.randint(vocab, (2, positions // 2))
    targets[0, 2:9] = IGNORE
    return hidden.requires_grad_(), weight.requires_grad_(), targets, bias.requires_grad_()


def plain(hidden, weight, targets, bias=None):
    return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, -2), targets.flatten(), reduction="sum")


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("chunk_size", [1, 5, 11, 100, None])
@pytest.mark.parametrize("biased", [False, True])
def test_loss_and_gradients_equal_the_plain_ones(chunk_size, biased):
    hidden, weight, targets, bias = problem()
    inputs, bias = ([hidden, weight, bias], bias) if biased else ([hidden, weight], None)
    nll, correct = head_loss(hidden, weight, targets, bias, chunk_size=chunk_size)
    expected = plain(hidden, weight, targets, bias)
    assert correct is None
    assert_close(nll, expected)
    assert_close(torch.autograd.grad(nll.mul_(0.3), inputs), torch.autograd.grad(expected * 0.3, inputs))


def test_without_gradients_it_counts_the_correct_positions():
    hidden, weight, targets, bias = problem()
    top = F.linear(hidden, weight, bias).argmax(-1)
    targets[1, :6] = top[1, :6]
    with torch.no_grad():
        nll, correct = head_loss(hidden, weight, targets, bias, chunk_size=5)
    assert_close(nll, plain(hidden, weight, targets, bias))
    assert correct == (top == targets).sum() >= 6


def test_a_hopeless_target_has_a_finite_loss():
    hidden, weight, targets, _ = problem()
    assert_close(head_loss(100 * hidden, weight, targets).nll, plain(100 * hidden, weight, targets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_wholly_ignored_batch_gives_zeros(dtype):
    hidden, weight, targets, bias = problem()
    nll = head_loss(hidden.to(dtype), weight.to(dtype), torch.full_like(targets, IGNORE), bias).nll
    assert nll == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(nll, [hidden, weight, bias]))


@pytest.mark.parametrize(("training", "frozen", "matmuls"), [(True, False, 3), (True, True, 2), (False, False, 1)])
def test_only_the_needed_matmuls_run(training, frozen, matmuls, monkeypatch):
    monkeypatch.setattr("composer_lm.models.ops.matmul._prefers_onednn", lambda: False)  # its products are not counted
    hidden, weight, targets, _ = problem(vocab=48)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, torch.set_grad_enabled(training):
        nll = head_loss(hidden, weight.requires_grad_(not frozen), targets, chunk_size=5).nll
        if training:
            nll.backward()
    assert counter.get_total_flops() == matmuls * 2 * targets.numel() * weight.numel()


def compiled(backend):
    torch.compiler.reset()
    counters.clear()
    compile_softmax_with(backend=backend)
    return torch.compile(head_loss, fullgraph=True, backend=backend)


def peak_bytes(loss_function):
    """In a pass of eight chunks, each with 256 kB of logits."""
    hidden, weight, targets, _ = problem(positions=512, vocab=1024, width=2)
    loss_function(hidden, weight, targets, chunk_size=64).nll.backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss_function(hidden, weight, targets, chunk_size=64).nll.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def test_one_chunk_of_logits_is_all_that_is_held_at_a_time():
    assert 1 <= peak_bytes(head_loss) / 2**18 < 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)], ids=str)
def test_under_autocast_it_is_near_fp32(dtype, tolerance):
    hidden, weight, targets, bias = problem()
    with torch.autocast("cpu", dtype):
        nll = head_loss(hidden, weight, targets, bias, chunk_size=5).nll
    expected = plain(hidden, weight, targets, bias)
    assert nll.dtype == torch.float32
    assert 0 < relative_error(nll, expected) < tolerance
    inputs = [hidden, weight, bias]
    for ours, theirs in zip(torch.autograd.grad(nll, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert relative_error(ours, theirs) < tolerance


def test_fp16_neither_loses_tiny_gradients_nor_overflows_on_large_ones():
    hidden = torch.full((4096, 1), 64.0, requires_grad=True)
    weight = torch.tensor([[0.0], [-18 / 64], [-1.0]], requires_grad=True)  # probabilities of 1, 1.5e-8 and 0
    targets = torch.full((4096,), 2)
    with torch.autocast("cpu", torch.float16):
        nll = head_loss(hidden, weight, targets).nll
    ours = torch.autograd.grad(nll * 2**16, [hidden, weight])
    assert_close(ours, torch.autograd.grad(plain(hidden, weight, targets) * 2**16, [hidden, weight]), rtol=0.01, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 4e-3)], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_chunks_give_the_plain_gradients(dtype, tolerance, frozen):
    hidden, weight, targets, bias = problem()
    inputs = [hidden, bias] if frozen else [hidden, weight, bias]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        nll = compiled("aot_eager")(hidden, weight.requires_grad_(not frozen), targets, bias, chunk_size=8).nll
    expected = plain(hidden, weight, targets, bias)
    assert relative_error(nll, expected) < tolerance
    for ours, theirs in zip(torch.autograd.grad(nll, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert relative_error(ours, theirs) < tolerance
    assert counters["stats"]["unique_graphs"] == 2  # the caller's, and one for chunks of 8, 8 and 6 positions


@pytest.mark.parametrize("kind", ["chunked", "compiled", "whole logits"])
def test_the_z_loss_and_each_positions_loss_equal_the_plain_ones(kind):
    hidden, weight, targets, bias = problem()
    by_token, inputs = TokenLosses(z_weight=0.01), [hidden, weight, bias]
    if kind == "whole logits":
        nll = logits_loss(F.linear(hidden, weight, bias), targets, by_token)
    else:
        loss = compiled("aot_eager") if kind == "compiled" else head_loss
        nll = loss(hidden, weight, targets, bias, chunk_size=8, by_token=by_token).nll
    logits = F.linear(hidden, weight, bias)
    z_loss = 0.01 * logits.logsumexp(-1)[targets != IGNORE].square().sum()
    assert_close((nll, by_token.z_loss), (plain(hidden, weight, targets, bias), z_loss))
    assert_close(by_token.nll, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none"))
    expected = torch.autograd.grad(plain(hidden, weight, targets, bias) + z_loss, inputs)
    assert_close(torch.autograd.grad(nll + by_token.z_loss, inputs), expected)
