"""Precisions, Muon, memory and traces, against fp32 on the CPU."""

import pytest
import torch

from composer_lm.models.gpt.network import GPT
from composer_lm.optim.muon import newton_schulz
from data_tools.common.errors import Failure
from tests import post_training as tiny
from tests import runs
from tests.composer_lm.optim.test_muon import orthogonalised
from tests.gpu.settings import COMMON, EXACT, GPU, TORCH_DEVICE, only_on_a_gpu, relative_error, require


def test_fp32_without_tf32_agrees_closely(shards, cpu_losses):
    runs.train(shards, "run", *EXACT)
    assert not torch.backends.cuda.matmul.allow_tf32
    assert runs.series("run", "train/loss") == pytest.approx(cpu_losses, abs=1e-4)


def test_the_gradient_norm_has_arrived_when_it_is_logged(shards):
    runs.train(shards, "cpu", *COMMON)
    runs.train(shards, "run", *EXACT)
    assert runs.series("run", "grad_norm") == pytest.approx(runs.series("cpu", "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16", "bf16"])
def test_every_precision_follows_the_cpu_across_a_resume(shards, cpu_losses, precision):
    require(precision)
    for steps in (5, 10):
        runs.train(shards, "run", *GPU, f"precision={precision}", f"max_duration={steps}ba")
    assert runs.series("run", "train/loss") == pytest.approx(cpu_losses, abs=0.1)


@pytest.mark.parametrize("shape", [(768, 3072), (2304, 768)], ids=str)
def test_newton_schulz_follows_its_formula(shape):
    matrix = torch.randn(shape, generator=torch.manual_seed(0))
    assert relative_error(newton_schulz(matrix[None].to(TORCH_DEVICE))[0], orthogonalised(matrix)) < 0.05


def test_muon_follows_the_cpu(shards):
    muon = "optimizer={name: muon, weight_decay: 0.01}"
    runs.train(shards, "cpu", *COMMON, muon)
    runs.train(shards, "run", *GPU, muon)
    assert runs.series("run", "train/loss") == pytest.approx(runs.series("cpu", "train/loss"), abs=0.1)


@pytest.mark.parametrize(
    ("task", "make"), [(tiny.DPO, tiny.preferences), (tiny.GRPO, tiny.problems)], ids=["dpo", "grpo"]
)
def test_post_training_follows_the_cpu(task, make, tmp_path):
    data, settings = tiny.write(tmp_path, make), [*task, *tiny.SGD, tiny.REWARDS, "max_duration=2ba"]
    runs.train(data, "cpu", *COMMON, *settings)
    runs.train(data, "run", *EXACT, *settings)
    tiny.assert_close_runs("cpu", "run", tolerance=1e-4)


@only_on_a_gpu
def test_running_out_of_memory_lowers_auto_and_ends_a_given_size(shards, cpu_losses, monkeypatch):
    forward = GPT.forward

    def limited(self, input_ids, *others):
        scores = forward(self, input_ids, *others)
        return scores if len(input_ids) <= 2 else torch.empty(1 << 40, device="cuda")

    monkeypatch.setattr(GPT, "forward", limited)
    runs.train(shards, "auto", *EXACT, "device_train_microbatch_size=auto")
    assert runs.series("auto", "train/loss") == pytest.approx(cpu_losses, abs=1e-4)
    with pytest.raises(Failure, match="The GPU ran out of memory"):
        runs.train(shards, "given", *GPU, "device_train_microbatch_size=4")


@only_on_a_gpu
def test_a_trace_holds_kernels(shards, tmp_path):
    runs.train(shards, "run", *GPU, "profiler={}")
    (trace,) = (tmp_path / "run/traces").iterdir()
    assert '"cat": "kernel"' in trace.read_text()
