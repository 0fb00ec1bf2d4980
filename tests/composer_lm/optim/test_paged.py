"""What a CPU can show. There bitsandbytes does the same arithmetic, in memory that is not paged."""

import copy
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from composer_lm.optim.optimizers import paged_adamw
from data_tools.common.errors import InputError
from tests import runs


def build(monkeypatch, weight, **settings):
    pytest.importorskip("bitsandbytes")
    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: True)
        return paged_adamw([{"params": [weight]}], **settings)


def test_a_machine_without_a_gpu_is_refused(shards, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match=r"no GPU\. Set optimizer\.name=adamw"):
        runs.train(shards, "run", "optimizer.name=paged_adamw")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[paged\]'"):
        paged_adamw([])


@pytest.mark.parametrize(("placed", "mend"), [(torch.ones(2), "device=gpu"), (Mock(DTensor), "NO_SHARD")])
def test_weights_that_it_cannot_update_are_refused_before_the_forward_pass(monkeypatch, placed, mend):
    optimizer = build(monkeypatch, nn.Parameter(torch.ones(2)))
    optimizer.param_groups[0]["params"] = [placed]
    with pytest.raises(InputError, match=mend):
        optimizer.step(lambda: pytest.fail("the forward pass ran"))


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.is_available():
        return "cuda"
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("composer_lm.optim.paged._check_placement", lambda parameter: None)
    return "cpu"


def test_its_steps_are_adamws(monkeypatch, device):
    start, *gradients = torch.randn(4, 400, 300, generator=torch.manual_seed(0)).to(device)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    settings = {"lr": 1e-3, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}
    for weight, optimizer in (
        (ours, build(monkeypatch, ours, **settings)),
        (theirs, torch.optim.AdamW([theirs], **settings)),
    ):
        for gradient in gradients:
            weight.grad = gradient.clone()
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_loading_fills_the_buffers_that_it_has_and_keeps_them_fp32(monkeypatch, device):
    weight = nn.Parameter(torch.ones(400, 300, dtype=torch.bfloat16, device=device))
    weight.grad = torch.randn_like(weight)
    optimizer = build(monkeypatch, weight)
    optimizer.step()
    saved, buffer = copy.deepcopy(optimizer.state_dict()), optimizer.state[weight]["state1"]
    optimizer.step()
    optimizer.load_state_dict(saved)
    assert optimizer.state[weight]["state1"] is buffer
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], atol=0, rtol=0)
