"""Every option of peft's `LoraConfig`, and QLoRA, against plain peft and transformers."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from composer_lm.models.hf.config import HFCausalConfig
from composer_lm.models.hf.lora_config import Lora
from composer_lm.models.loading.adapter_export import write_adapter
from composer_lm.models.loading.trained import Trained, load_model
from composer_lm.models.pretrained import Origin
from composer_lm.workflows.export import export
from data_tools.common.errors import InputError
from data_tools.tokenizing.vocabularies import byte_tokenizer
from tests import bases, runs

IDS = torch.arange(40, 60)[None]
OPTIONS = [
    ("llama", {"use_dora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    ("llama", {"target_modules": None, "layers_to_transform": 0}),
    ("llama", {"exclude_modules": ["o_proj"], "init_lora_weights": "pissa"}),
    ("llama", {"modules_to_save": ["lm_head", "down_proj", "norm"]}),
    ("gpt2", {"modules_to_save": ["wte"], "bias": "all"}),
    ("gpt2", {"target_modules": ["c_attn", "wte", "lm_head"]}),
    ("gpt2", {"trainable_token_indices": [41, 42]}),
    ("gptj", {"target_modules": ["fc_in"], "lora_bias": True}),
]


def started(folder, **options):
    description = HFCausalConfig(pretrained_model_name_or_path=folder, vocab_size=257, max_seq_len=32, **options)
    return description, description.start(Origin(byte_tokenizer(), torch.float32, 0, list, lambda work: work()))


def test_every_key_of_the_installed_peft_is_known():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= vars(Lora()).keys()


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
@torch.no_grad()
def test_an_adapter_gives_the_same_logits_merged_in_peft_restored_and_reloaded(base, tmp_path, kind, options):
    description, network = started(base(kind), peft_config=Lora(**options))
    assert_close(network.logits(IDS), AutoModelForCausalLM.from_pretrained(base(kind))(IDS).logits, atol=1e-4, rtol=0)
    for parameter in (p for p in network.parameters() if p.requires_grad):
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    logits = network.eval().logits(IDS)

    network.to_hf().save_pretrained("merged")
    Path("adapter").mkdir()
    write_adapter(Trained(network, None), Path("adapter"), "fp32")
    network.save_architecture(tmp_path / "architecture")
    restored = description.restore(tmp_path / "architecture")
    restored.load_state_dict(network.state_dict())
    in_peft = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base(kind)), "adapter")
    for model in (AutoModelForCausalLM.from_pretrained("merged"), in_peft):
        assert_close(model(IDS).logits, logits, atol=1e-4, rtol=0)
    for ours in (restored.eval(), load_model("adapter").network):
        assert_close(ours.logits(IDS), logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_adapter_in_which_peft_trained_a_copy_of_a_tied_head_loads(base):
    config = peft.LoraConfig(target_modules=["c_attn"], modules_to_save=["lm_head"], fan_in_fan_out=True)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base("gpt2")), config).eval()
    for parameter in (p for p in theirs.parameters() if p.requires_grad):
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    theirs.save_pretrained("adapter")
    export("adapter", "merged")
    assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)
    pasted = json.loads(Path("adapter/adapter_config.json").read_text()) | {"inference_mode": False}
    assert Lora(**pasted).for_peft()["modules_to_save"] == ["lm_head"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.peft_config.init_lora_weights=eva", "pass over the data"),
        ("model.peft_config.layer_replication=[[0, 1]]", "cannot be merged"),
        ("model.peft_config.lora_bias=true", "export_folder.*no bias to merge"),
        ("model.load_in_4bit=true", "NO_SHARD"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(base, shards, override, message):
    with pytest.raises(InputError, match=message):
        bases.adapt(base("llama"), shards, "run", "model.peft_config.r=2", "export_folder=exported", override)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_four_bits_give_the_loss_and_gradients_of_transformers_own(shards, kind):
    """bitsandbytes' own layer needs rows of whole blocks on a CPU, so these models are wider."""
    widths = {"hidden_size": 64, "intermediate_size": 128} if kind == "llama" else {"n_embd": 64}
    folder = bases.write_base("base", kind, shards, **widths)
    _, ours = started(folder, peft_config=Lora(), load_in_4bit=True, train="adapter_and_embeddings")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    loading = {"quantization_config": settings, "torch_dtype": torch.float32, "device_map": "cpu"}
    theirs = AutoModelForCausalLM.from_pretrained(folder, **loading).train()
    losses = ours(IDS[:, :-1], IDS[:, 1:]).nll / 19, theirs(IDS, labels=IDS).loss
    assert_close(*losses)
    assert abs(losses[0] - AutoModelForCausalLM.from_pretrained(folder)(IDS, labels=IDS).loss) > 1e-3
    tables = (model.get_input_embeddings().weight for model in (ours.model, theirs))
    assert_close(*(torch.autograd.grad(*pair)[0][:256] for pair in zip(losses, tables, strict=True)))


def test_qlora_resumes_exactly_and_exports(base, shards):
    qlora = ["model.peft_config.r=2", "model.load_in_4bit=true", "fsdp_config=null", "scheduler={name: constant}"]
    summary = bases.adapt(base("llama"), shards, "whole", *qlora, "max_duration=4ba", "eval_interval=2ba")
    for steps in (2, 4):
        bases.adapt(base("llama"), shards, "resumed", *qlora, f"max_duration={steps}ba", "eval_interval=2ba")
    runs.assert_same_run("whole", "resumed")
    assert summary["frozen_parameters"] == AutoModelForCausalLM.from_pretrained(base("llama")).num_parameters()
    assert export("whole", "adapter", adapter=True) == "LoRA adapter"
    export("whole", "merged")
    assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, load_model("whole").network.logits(IDS))
