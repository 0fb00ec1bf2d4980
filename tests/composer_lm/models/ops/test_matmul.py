import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from composer_lm.models.ops import matmul
from composer_lm.models.ops.head_loss import head_loss

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.fixture(autouse=True)
def _onednn(monkeypatch):
    monkeypatch.setattr(matmul, "_prefers_onednn", lambda: True)
    torch.manual_seed(0)


@pytest.mark.parametrize("widths", [(7, 19), (19, 7)])
def test_a_linear_layer_has_torchs_values_and_gradients(widths):
    layer, x = matmul.Linear(*widths), torch.randn(2, 9, widths[0], requires_grad=True)
    inputs, ours, plain = [x, *layer.parameters()], layer(x), F.linear(x, layer.weight, layer.bias)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, plain)))


def test_any_models_layers_keep_their_gradients_and_a_frozen_one_keeps_no_input():
    model, x = torch.nn.Sequential(torch.nn.Linear(7, 19), torch.nn.Linear(19, 3)), torch.randn(20, 7)
    model[1].requires_grad_(False)
    expected = torch.autograd.grad(model(x).square().sum(), list(model[0].parameters()))
    matmul.use_faster_linear_layers(model)
    output = model(x)
    assert output.grad_fn.saved_tensors[0] is None
    assert_close(torch.autograd.grad(output.square().sum(), list(model[0].parameters())), expected)


def test_the_head_has_torchs_loss_and_gradients():
    inputs = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (37, 8), (37,))]
    targets = torch.randint(37, (9,))
    ours = head_loss(hidden, weight, targets, bias, chunk_size=4).nll
    plain = F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="sum")
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in (ours, plain)))
