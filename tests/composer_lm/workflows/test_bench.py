import re
import signal
from pathlib import Path

import pytest

from composer_lm.cli import main
from composer_lm.recipe.loading import load_recipe
from composer_lm.workflows.bench import OUT_OF_MEMORY, Grid, Setting, Speed, cause_of_failure, search

GPT = str(Path(__file__).resolve().parents[3] / "recipes/gpt.yaml")
TINY = ["device=cpu", "model.d_model=32", "model.n_layers=1", "global_train_batch_size=4"]
GLUTTON = """
import composer, torch
from composer_lm import registry

@registry.algorithms.register("glutton")
class Glutton(composer.Algorithm):
    def match(self, event, state):
        return event == composer.Event.BEFORE_FORWARD and len(state.batch["input_ids"]) > 2

    def apply(self, event, state, logger):
        torch.empty(1 << 58, dtype=torch.uint8)  # beyond any address space
"""


@pytest.mark.faults
def test_bench_survives_running_out_of_memory_and_names_overrides_that_a_recipe_takes(tmp_path, capsys):
    (tmp_path / "glutton.py").write_text(GLUTTON)
    glutton = [f"code_paths=[{tmp_path / 'glutton.py'}]", "algorithms.glutton={}"]
    flags = "--seq-len 16 --vocab-size 50 --steps 2 --microbatch 4 2 --checkpointing on --compile off"
    assert main(["bench", GPT, *TINY, *glutton, *flags.split()]) == 0
    _, failed, finished, _, fastest = capsys.readouterr().out.splitlines()
    assert failed.endswith(OUT_OF_MEMORY)
    assert re.search(r"fp32 .* [\d,]+ +[\d.]+% +[\d.]+ GB", finished)
    winner = load_recipe(GPT, fastest.split()[1:])
    assert (winner.device_train_microbatch_size, winner.fsdp_config.activation_checkpointing) == (2, True)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--microbatch 8", "Lower --microbatch"), ("--sharding FULL_SHARD", "Raise --ranks"), ("--precision 8", "fp32")],
)
def test_a_grid_that_cannot_run_is_refused_before_any_trial(capsys, flags, message):
    assert main(["bench", GPT, *TINY, "--seq-len", "16", "--vocab-size", "50", *flags.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err and not output.out


def test_the_winning_overrides_suit_a_hybrid_recipe_and_keep_its_compile_options():
    own = [
        "fsdp_config={sharding_strategy: HYBRID_SHARD, data_parallel_shard_degree: 2}",
        "compile_config.mode=default",
    ]
    setting = Setting("fp32", "FULL_SHARD", checkpointing=False, compile=True)
    winner = load_recipe(GPT, [*own, *setting.overrides(load_recipe(GPT, own))])
    assert (winner.fsdp_config.sharding_strategy, winner.compile_config.mode) == ("FULL_SHARD", "default")


def test_the_microbatch_shrinks_until_enough_sizes_fit():
    def trial(setting):
        return OUT_OF_MEMORY if setting.microbatch > (16 if setting.checkpointing else 4) else Speed(1, 1)

    tried = search(Grid(compile=[False]).settings(gpus=0, ranks=1), [16, 8, 4, 2, 1], 2, trial)
    assert [setting.microbatch for setting, _ in tried] == [16, 8, 4, 2, 16, 8]


@pytest.mark.parametrize(
    ("status", "output", "cause"),
    [
        (-signal.SIGKILL, "", OUT_OF_MEMORY),
        (1, "torch.OutOfMemoryError: CUDA out of memory.", OUT_OF_MEMORY),
        (1, "RuntimeError: DefaultCPUAllocator: can't allocate memory", OUT_OF_MEMORY),
        (1, "Traceback\nValueError: no\n", "failed: ValueError: no"),
        (2, "error: precision: no\n", "failed: precision: no"),
        (-11, "", "failed: exit status -11"),
    ],
)
def test_a_failed_trial_tells_its_cause(status, output, cause):
    assert cause_of_failure(status, output) == cause
