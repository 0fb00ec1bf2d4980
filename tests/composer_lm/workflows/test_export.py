"""An export is compared with the trained model, and what would stop it is found before training."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig

from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.export import export
from data_tools.common.errors import InputError
from tests import bases, runs

IDS = torch.arange(40, 60)[None]
EXAMPLE = runs.ROOT / "examples/sparse_gpt.py"


def test_the_example_plug_in_trains_with_its_auxiliary_loss_and_exports(shards):
    runs.fit(EXAMPLE.with_suffix(".yaml"), runs.tiny(shards, "run", "max_duration=3ba"))
    assert min(runs.series("run", "train/aux_loss/sparsity")) > 0
    plain = AutoModelForCausalLM.from_pretrained("run/exported")
    assert plain.config.hidden_act == "relu"
    assert_close(plain(IDS).logits, load_model("run").network.logits(IDS))


def test_a_subclass_that_would_export_as_another_model_is_refused_before_and_after_training(shards, caplog):
    Path("forgetful.py").write_text(
        EXAMPLE.read_text().partition("    def to_hf")[0].replace("sparse_gpt", "forgetful")
    )
    forgetful = ["code_paths=[forgetful.py]", "model.name=forgetful", "model.zero_init_projections=true"]
    forgetful += ["model.mlp=swiglu", "model.qk_norm=false", "max_duration=3ba"]
    with pytest.raises(InputError, match=r"export_folder.*another model"):
        runs.train(shards, "run", *forgetful, "export_folder=exported")
    runs.train(shards, "run", *forgetful)
    assert "will train, but it cannot be exported" in caplog.text
    with pytest.raises(InputError, match=r"logits differ by .*to_hf"):
        export("run", "exported")
    assert not list(Path("exported").glob("*"))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_dtype_is_that_of_the_stored_weights(finished, name, dtype):
    export(str(finished), "full")
    export(str(finished), "half", dtype=name)
    expected = {key: weight.to(dtype) for key, weight in load_file("full/model.safetensors").items()}
    assert_close(load_file("half/model.safetensors"), expected, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained("half", torch_dtype="auto").dtype == dtype


def test_weights_that_overflow_fp16_are_refused(base):
    model = AutoModelForCausalLM.from_pretrained(base("llama"))
    model.model.norm.weight.data.mul_(1e6)
    model.save_pretrained(shutil.copytree(base("llama"), "large"))
    with pytest.raises(InputError, match=r"In fp16.*--dtype fp32"):
        export("large", "half", dtype="fp16")


def test_a_generation_config_that_transformers_would_not_save_is_kept(base, shards):
    Path(shutil.copytree(base("llama"), "base"), "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    bases.adapt("base", shards, "run", "max_duration=1ba", "export_folder=exported", "export_dtype=bf16")
    settings = GenerationConfig.from_pretrained("exported")
    assert (settings.temperature, bool(settings.do_sample)) == (0.6, False)
    assert {weight.dtype for weight in load_file("exported/model.safetensors").values()} == {torch.bfloat16}
