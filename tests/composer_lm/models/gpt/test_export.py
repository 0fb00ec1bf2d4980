import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from data_tools.common.errors import InputError
from tests.composer_lm.models import tiny

FAMILIES = [
    *(("GPT2LMHeadModel", tiny.GPT2 | {"mlp": m, "bias": b}) for m in ("gelu", "relu2") for b in (False, True)),
    *(
        ("LlamaForCausalLM", {"qk_norm": False, "mlp": m, "bias": b, "rope_theta": 50.0})
        for m in ("swiglu", "relu2")
        for b in (False, True)
    ),
    ("Qwen3ForCausalLM", {}),
    ("Qwen3ForCausalLM", {"sliding_window": 3, "n_layers": 6}),
    ("Qwen3ForCausalLM", {"mlp": "relu2", "rope_theta": 50.0, "expansion_ratio": 1.5, "dropout": 0.1}),
]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("n_kv_heads", [None, 2])
@pytest.mark.parametrize(("stock_class", "mix"), FAMILIES)
def test_a_saved_export_gives_our_logits(tmp_path, stock_class, mix, n_kv_heads, tied):
    network = tiny.model(**mix, n_kv_heads=n_kv_heads, tie_embeddings=tied)
    assert network.export_obstacle() is None
    network.to_hf().save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded).__name__ == stock_class
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert_close(loaded(tiny.tokens()).logits, network.logits(tiny.tokens()), atol=1e-4, rtol=0)


def test_an_export_keeps_its_windows_while_it_generates():
    network, prompt = tiny.model(sliding_window=3, n_layers=6), tiny.tokens()[:1, :2]
    exported = network.to_hf()
    assert [kind[0] for kind in exported.config.layer_types] == list("sssfsf")
    text = exported.generate(prompt, max_new_tokens=12, do_sample=False)
    assert torch.equal(network.logits(text).argmax(-1)[:, 1:-1], text[:, 2:])


def test_exporting_copies_the_weights_in_their_dtype_and_spares_the_random_state():
    network = tiny.model().bfloat16()
    state = torch.get_rng_state()
    exported = network.to_hf()
    assert torch.equal(torch.get_rng_state(), state)
    assert exported.dtype == torch.bfloat16
    assert not {p.data_ptr() for p in exported.parameters()} & {p.data_ptr() for p in network.parameters()}


@pytest.mark.parametrize(
    ("mix", "mend"),
    [
        ({"bias": True}, "model.bias=false (for Qwen3) or model.qk_norm=false (for Llama)"),
        (tiny.GPT2 | {"sliding_window": 4}, "model.sliding_window=null (for GPT-2)"),
        ({"mlp": "gelu"}, "model.mlp=swiglu (for Qwen3)"),
        ({"norm": "layernorm"}, "model.norm=rmsnorm (for Qwen3)"),
        (tiny.GPT2 | {"qk_norm": True}, "model.qk_norm=false (for GPT-2)"),
    ],
)
def test_a_mix_without_a_stock_class_names_the_nearest(monkeypatch, mix, mend):
    monkeypatch.setitem(sys.modules, "transformers", None)  # importing it would now fail
    network = tiny.model(**mix)
    assert network.export_obstacle().endswith(f"train with {mend}.")
    with pytest.raises(InputError, match="cannot be exported"):
        network.to_hf()
