"""Other settings and other machines, on the simulated GPU."""

from dataclasses import replace

import pytest

from tests.rehearsal.machine import H100, Gpu
from tests.rehearsal.recipes import Case, pretrained, shards
from tests.rehearsal.test_recipes import COMPOSERS_SYNCS, block_matrices, expected_graphs, model_flops

pytestmark = pytest.mark.rehearsal

UNCOMPILED = "compile_config=null"


def syncs(step):
    return step["passes"]["syncs"] + step["optimizer"]["syncs"]


def rehearsed(case, gpu=H100):
    """The run and its plan, which must agree on memory."""
    run, plan = case.run(gpu), case.plan(gpu)
    assert run.status == 0, run.output[-3000:]
    assert plan["memory"]["total"] == pytest.approx(run.steps[-1]["peak_bytes"], rel=0.15)
    return run, plan


@pytest.mark.parametrize(
    ("ranks", "strategy", "shards"), [(8, "NO_SHARD", 1), (256, "NO_SHARD", 1), (256, "HYBRID_SHARD", 8)]
)
def test_replicas_share_muons_work_too(ranks, strategy, shards):
    case = Case("gpt-125m", ranks, extra=(f"fsdp_config.sharding_strategy={strategy}", UNCOMPILED))
    run, plan = rehearsed(case)
    optimizer = run.steps[-1]["optimizer"]
    elements = sum(rows * columns for rows, columns in block_matrices(case, plan["recipe"]["model"]))
    assert 0 < optimizer["matmul_flops"] < 0.05 * model_flops(plan)
    assert optimizer["all_reduce_bytes"] == pytest.approx(2 * elements / shards, abs=100)
    assert optimizer["all_reduces"] == 3  # Composer's two, and one for all matrices


def test_compiled_ddp_reduces_once_a_step_and_soon_stops_timing_itself():
    settings = "fsdp_config=null", "device_train_microbatch_size=12", "max_duration=12ba"
    run, plan = rehearsed(Case("gpt-125m", 8, 2, settings))
    assert {step["graphs"] for step in run.steps} == {2}
    assert run.steps[-1]["microbatches"] == [12, 12, 12]  # for 32 rows
    assert run.steps[-1]["passes"]["all_reduce_bytes"] == pytest.approx(4 * plan["parameters"], abs=1000)
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS


@pytest.mark.parametrize("ranks", [1, 8])
def test_auto_shrinks_on_a_gpu_that_another_process_has_half_filled(ranks):
    case = Case("gpt-125m", ranks, extra=(UNCOMPILED, "global_train_batch_size=256"))
    run, planned = case.run(replace(H100, taken_mib=50_000)), case.plan()["batch"]["microbatch"]
    assert run.status == 0 and run.output.count("ran out of memory") == 1, run.output[-3000:]
    assert [set(step["microbatches"]) for step in run.steps] == [{planned // 2}] * 3
    assert run.steps[-1]["peak_bytes"] < 0.6 * case.plan()["memory"]["total"]  # nothing is left of the failed pass


def test_a_smaller_gpu_recomputes_and_has_its_own_peak():
    l4 = Gpu("NVIDIA L4", mib=22_700, capability=89)
    run, plan = rehearsed(Case("gpt-7b", 8), l4)
    assert plan["activation_checkpointing"] and "with activation checkpointing" in run.output
    flops = run.metrics["throughput/tokens_per_sec"] * plan["flops_per_token"]
    assert flops / run.metrics["throughput/mfu"] == pytest.approx(8 * 121e12)


def test_fp16_adds_two_syncs_for_its_scaler():
    run, _ = rehearsed(Case("gpt-125m", 1, 4, ("precision=amp_fp16", UNCOMPILED)))
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS + 2


@pytest.mark.parametrize("ranks", [1, 8])
def test_skip_step_a_mixture_and_the_z_loss_add_no_sync_and_no_graph(ranks):
    streams = {"web": {"local": str(shards(2048, 50257))}}
    settings = (
        f"train_loader.dataset.streams={streams}",
        "algorithms.skip_step={}",
        "task={name: causal_lm, z_loss: 1e-5}",
    )
    case = Case("gpt-125m", ranks, 2, settings)
    run, _ = rehearsed(case)
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS
    assert run.steps[-1]["graphs"] == expected_graphs(case)


def test_a_hugging_face_model_with_attention_dropout_never_waits_in_a_layer():
    model = f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {pretrained('gpt2', n_layer=6)}}}"
    run, _ = rehearsed(Case("gpt-125m", 1, extra=(model, "max_seq_len=1024", UNCOMPILED)))
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS


def test_capped_attention_keeps_no_table_of_scores_and_never_waits_in_a_layer():
    sizes = {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 4096, "sliding_window": 512}
    folder = pretrained("gemma2", **sizes, head_dim=128, vocab_size=50257)
    model = f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {folder}}}"
    run, _ = rehearsed(Case("gpt-125m", 1, extra=(model, "global_train_batch_size=16", UNCOMPILED)))
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS


@pytest.mark.parametrize("compiling", [UNCOMPILED, "compile_config={}"])
def test_a_teacher_is_planned_for(compiling):
    teacher = f"distillation.teacher={pretrained('gpt2', n_layer=2)}"
    run, _ = rehearsed(Case("gpt-125m", 1, 2, (teacher, "max_seq_len=1024", compiling)))
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS + 2  # for its two losses, however many microbatches there are


@pytest.mark.parametrize("compiling", [UNCOMPILED, "compile_config={}"])
def test_a_sliding_window_is_planned_for_and_adds_no_sync(compiling):
    run, _ = rehearsed(Case("gpt-125m", 1, 4, ("model.sliding_window=256", compiling)))
    assert syncs(run.steps[-1]) == COMPOSERS_SYNCS


def test_device_cpu_leaves_the_gpu_alone_even_under_fsdp(tmp_path):
    settings = "device=cpu", "fsdp_config.cpu_offload=true", "global_train_batch_size=2", f"save_folder={tmp_path}"
    run = Case("gpt", 1, 1, settings).run()
    assert run.status == 0 and "cpu with FSDP" in run.output, run.output[-3000:]
    assert not run.uses_gpu


@pytest.mark.parametrize(
    ("case", "gpu", "words"),
    [
        (Case("gpt", 2), replace(H100, count=1), ["2 ranks", "only 1 GPU", "composer -n 1", "device=cpu"]),
        (Case("gpt", 1), Gpu("NVIDIA Z100", capability=200), ["Z100", "too new", "latest.txt"]),
        (Case("gpt-7b", 1), H100, ["alone take 78", "precision=bf16"]),
        (Case("gpt-125m", 1, extra=("compile_config.mode=reduce-overhead",)), H100, ["CUDA graphs", "microbatches"]),
    ],
    ids=["more ranks than GPUs", "a GPU that is too new", "7B on one GPU", "CUDA graphs"],
)
def test_what_cannot_work_gets_one_message_before_any_step(case, gpu, words):
    run = case.run(gpu)
    assert run.status == 2 and not run.steps and "Traceback" not in run.output, run.output[-3000:]
    assert [word for word in words if word not in run.output] == []
