"""Document isolation, which takes FlexAttention on a GPU, and Hugging Face models, against fp32 on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from composer_lm.models.ops.attention import Documents
from tests import bases, benchmark_files, runs
from tests.composer_lm.models.ops.test_attention import positions_of
from tests.gpu.settings import COMMON, DEVICE, GPU, TORCH_DEVICE, WITHOUT_TF32, relative_error

BALANCED = ["model.config_overrides.output_router_logits=true", "device_train_microbatch_size=8"]
LENGTHS = [[100, 1, 200, 29], [330]]  # across FlexAttention's blocks of 128, and not a multiple of them


@pytest.mark.parametrize(("window", "dropout"), [(None, 0.0), (50, 0.0), (None, 1e-9)], ids=["flex", "window", "mask"])
def test_attention_and_its_gradients_stay_inside_each_document(window, dropout):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 330, 64, requires_grad=True) for heads in (4, 2, 2)]
    triangles = [[torch.ones(n, n).tril().triu(1 - (window or n)) for n in lengths] for lengths in LENGTHS]
    is_seen = torch.stack([torch.block_diag(*row) for row in triangles]).bool()[:, None]
    expected = F.scaled_dot_product_attention(*inputs, is_seen, enable_gqa=True)
    documents = Documents(positions_of(LENGTHS).to(TORCH_DEVICE), window)
    attended = documents.attend(*(tensor.to(TORCH_DEVICE, torch.float16) for tensor in inputs), dropout).float().cpu()
    assert relative_error(attended, expected) < 5e-3
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (attended, expected))
    assert max(map(relative_error, *gradients)) < 1e-2


def test_a_compiled_gpt_with_isolated_documents(shards):
    runs.train(shards, "cpu", *COMMON, "model.isolate_documents=true")
    runs.train(shards, "run", *GPU, "model.isolate_documents=true", "compile_config={}")
    assert runs.series("run", "train/loss") == pytest.approx(runs.series("cpu", "train/loss"), abs=0.1)


@pytest.mark.parametrize(
    ("kind", "extra", "tolerance"),
    [
        ("llama", WITHOUT_TF32, 1e-3),
        ("llama", ["model.peft_config={r: 2}"], 0.1),
        ("gpt2", [], 0.1),
        ("llama", ["model.peft_config={r: 2}", "model.load_in_4bit=true", "fsdp_config=null"], 0.1),
        ("gemma2", [*WITHOUT_TF32, "model.config_overrides.attn_logit_softcapping=0.1"], 1e-3),
        ("mixtral", [*WITHOUT_TF32, *BALANCED], 1e-3),
    ],
    ids=["llama in fp32", "llama with LoRA", "gpt2 with narrow heads", "QLoRA", "a soft cap", "experts"],
)
def test_a_hugging_face_model(shards, tmp_path, monkeypatch, kind, extra, tolerance):
    monkeypatch.setitem(bases.SHAPES, "llama", bases.SHAPES["llama"] | {"hidden_size": 64})
    monkeypatch.setitem(bases.SHAPES, "gemma2", bases.SHAPES["gemma2"] | {"head_dim": 16})
    base = bases.write_base(tmp_path / "base", kind, shards)
    bases.adapt(base, shards, "cpu", *extra)
    bases.adapt(base, shards, "run", *extra, DEVICE)
    for metric in ("train/loss", "val/loss"):
        assert runs.series("run", metric) == pytest.approx(runs.series("cpu", metric), abs=tolerance)


def test_benchmarks_give_the_cpus_scores(shards, tmp_path):
    tasks = f"icl_tasks={benchmark_files.write(tmp_path, 'choice', 'answer', count=4)}"
    on_cpu = runs.train(shards, "cpu", *COMMON, tasks)["metrics"]
    on_gpu = runs.train(shards, "run", *GPU, tasks)["metrics"]
    for metric in ("choice/bits_per_byte", "answer/bits_per_byte"):
        assert on_gpu[metric] == pytest.approx(on_cpu[metric], abs=0.15)
