"""Compiling, pure bf16 and meta initialisation, in one process."""

import pytest
import torch
from torch._dynamo.utils import counters

from composer_lm.checkpoints.locating import open_checkpoint
from composer_lm.checkpoints.state_io import read_state
from composer_lm.models.gpt.network import GPT
from composer_lm.models.loading.trained import load_model
from data_tools.common.errors import InputError
from tests import runs

COMPILED = "compile_config={backend: eager}"
CONSTANT = "scheduler={name: constant}"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def test_a_compiled_run_is_one_graph_and_the_kernel_of_its_loss_and_agrees_with_eager(shards, finished):
    graphs = []

    def keep(graph, inputs):
        graphs.append([node.meta["example_value"].shape for node in graph.graph.output_node().args[0]])
        return graph

    torch._dynamo.register_backend(keep, name="keep")
    runs.train(shards, "run", "compile_config={backend: keep}", "device_train_microbatch_size=4")
    whole, (*_, d_logits) = graphs
    assert (sorted(whole), d_logits[1]) == ([(), (4 * 32,)], 384)  # the loss, and each token's; 257 tokens, padded
    assert not counters["graph_break"]
    assert runs.series("run", "train/loss") == pytest.approx(runs.series(finished, "train/loss"), abs=1e-4)
    assert runs.weights("run").keys() == runs.weights(finished).keys()


def test_a_short_last_microbatch_is_filled_up_and_compiles_nothing_new(shards, finished):
    runs.train(shards, "run", COMPILED, "device_train_microbatch_size=3")
    assert counters["stats"]["unique_graphs"] == 2
    assert runs.series("run", "train/loss") == pytest.approx(runs.series(finished, "train/loss"), abs=1e-4)
    assert runs.summary("run")["tokens"] == runs.summary(finished)["tokens"]


def test_a_run_goes_on_under_any_precision_compiled_or_not(shards):
    runs.train(shards, "straight", CONSTANT, "max_duration=8ba")
    for steps, extra in ((2, []), (4, [COMPILED]), (6, ["precision=bf16"]), (8, [])):
        runs.train(shards, "run", CONSTANT, f"max_duration={steps}ba", *extra)
    assert runs.summary("run")["resumed_from"] == [2, 4, 6]
    assert runs.series("run", "train/loss") == pytest.approx(runs.series("straight", "train/loss"), abs=0.02)
    assert {weight.dtype for weight in runs.weights("run").values()} == {torch.float32}


def test_pure_bf16_keeps_no_fp32_copy_and_resumes_exactly(shards):
    runs.train(shards, "straight", CONSTANT, "precision=bf16")
    for steps in (5, 10):
        runs.train(shards, "run", CONSTANT, "precision=bf16", f"max_duration={steps}ba")
    runs.assert_same_run("run", "straight")
    with open_checkpoint("run", "last") as checkpoint:
        saved = read_state(checkpoint.path)
        moments = [m for slots in saved["optimizers"]["AdamW"]["state"].values() for m in slots.values() if m.ndim]
        assert {tensor.dtype for tensor in (*saved["model"].values(), *moments)} == {torch.bfloat16}
    assert {p.dtype for p in load_model("run").network.parameters()} == {torch.float32}


def test_activations_are_reported_under_compile(shards):
    runs.train(shards, "run", COMPILED, "callbacks.activation_monitor={interval: 2ba}", "max_duration=4ba")
    assert len(runs.series("run", "activations/rms/block.0")) == 2


def test_an_unknown_backend_is_refused(shards):
    with pytest.raises(InputError, match=r"compile_config.*inducter"):
        runs.train(shards, "run", "compile_config={backend: inducter}")


def test_a_failure_to_compile_is_told_in_one_message(shards):
    def broken(graph, inputs):
        raise OSError("No working C++ compiler")

    torch._dynamo.register_backend(broken, name="broken")
    with pytest.raises(InputError, match=r"compile_config.*No working C\+\+ compiler.*set this to null"):
        runs.train(shards, "run", "compile_config={backend: broken}")


def test_meta_initialisation_refuses_weights_that_are_left_unfilled(shards, monkeypatch):
    monkeypatch.setattr(GPT, "reset_parameters", lambda self: None)
    with pytest.raises(InputError, match=r"does not fill embedding\.weight"):
        runs.train(shards, "run", "fsdp_config.init_device=meta")
