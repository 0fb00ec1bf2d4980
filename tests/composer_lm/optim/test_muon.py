import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from composer_lm.optim.groups import parameter_groups
from composer_lm.optim.muon import Muon, newton_schulz


def small_model():
    """A block of two tall matrices, a wide one and a square one, between an embedding and a head."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 20), nn.Linear(8, 8), nn.LayerNorm(8))
    model = nn.ModuleDict({"embedding": nn.Embedding(11, 8), "block": block, "head": nn.Linear(8, 11)})
    model.network = SimpleNamespace(is_block=lambda module: isinstance(module, nn.Sequential))
    return model


def orthogonalised(matrix):
    """The Newton-Schulz polynomial, applied to the singular values themselves."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s @ vh).float()


@pytest.mark.parametrize("stack_elements", [2**26, 1])
def test_steps_follow_the_formula_for_the_matrices_and_adamw_for_the_rest(monkeypatch, stack_elements):
    monkeypatch.setattr("composer_lm.optim.muon._STACK_ELEMENTS", stack_elements)
    model = small_model()
    plain = copy.deepcopy(model)
    muon = Muon(parameter_groups(model), model, lr=0.05, momentum=0.8, weight_decay=0.1, adamw_lr=0.01)
    buffers = {layer.weight: torch.zeros_like(layer.weight) for layer in plain["block"][:4]}
    vectors = {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0}
    tables = {"params": [plain["embedding"].weight, plain["head"].weight], "weight_decay": 0.1}
    adamw = torch.optim.AdamW([vectors, tables], lr=0.01, betas=(0.9, 0.95))
    for _ in range(4):
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = torch.randn_like(ours)
            ours.grad = theirs.grad.clone()
        muon.step()
        adamw.step()
        for matrix, buffer in buffers.items():
            update = orthogonalised(matrix.grad + 0.8 * buffer.mul_(0.8).add_(matrix.grad))
            matrix.data = (1 - 0.05 * 0.1) * matrix.data - 0.05 * max(1, len(matrix) / matrix.size(1)) ** 0.5 * update
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


def test_a_bf16_matrix_is_orthogonalised_and_stays_bf16():
    matrix = torch.randn(20, 8, generator=torch.manual_seed(0)).bfloat16()
    torch.testing.assert_close(newton_schulz(matrix[None])[0], orthogonalised(matrix).bfloat16(), atol=4e-3, rtol=0)


@pytest.mark.parametrize("shape", [(64, 64), (64, 256), (1024, 256)])
def test_singular_values_over_five_orders_of_magnitude_follow_the_polynomial(shape):
    u, _, vh = torch.linalg.svd(torch.randn(shape, generator=torch.manual_seed(0)), full_matrices=False)
    matrix = u * torch.logspace(0, -5, min(shape)) @ vh
    expected = orthogonalised(matrix)
    assert (newton_schulz(matrix[None])[0] - expected).norm() < 1e-4 * expected.norm()


def test_a_zero_gradient_gives_a_zero_update():
    assert not newton_schulz(torch.zeros(1, 4, 6)).any()
