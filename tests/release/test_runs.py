"""Runs and a sweep that the release left half finished. make_fixtures.py made them, from the recipes in project/."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

import composer_lm
from composer_lm import registry
from tests import processes, runs
from tests.release.expected import RELEASED, assert_as_released
from tests.release.make_fixtures import (
    COMMAND,
    INTERRUPTIONS,
    RESUME_AND_RESTART_SHARDED,
    command,
    read_model,
    read_run,
    read_sweep,
)

# Composer saves state under a class's name, and only warns if it finds none under that name when it loads.
FROZEN_CLASSES = {
    "composer_lm.loggers.recorder:Recorder": None,
    "composer_lm.callbacks.best:BestSteps": None,
    "composer_lm.optim.learning_rate:LearningRate": None,
    "composer_lm.callbacks.early_stopping:EarlyStopping": ("callbacks", "early_stopping"),
    "composer_lm.loggers.weights_and_biases:WandB": ("loggers", "wandb"),
    "composer_lm.loggers.mlflow_run:MLflow": ("loggers", "mlflow"),
    "composer_lm.optim.averaging:EMA": ("algorithms", "ema"),
    "composer_lm.optim.averaging:SWA": ("algorithms", "swa"),
    "composer_lm.optim.freezing:EmbeddingsFirst": ("algorithms", "embeddings_first"),
    "composer_lm.optim.muon:Muon": ("optimizer", "muon"),
    "composer_lm.optim.lion:Lion": ("optimizer", "lion"),
    "composer_lm.optim.any_precision:AnyPrecisionAdamW": ("optimizer", "anyprecision_adamw"),
    "composer_lm.optim.paged:PagedAdamW": None,
}


def assert_resumed(folder, stored_rows, released):
    """A step that was trained again would have another throughput."""
    (step,) = released["summary"]["resumed_from"]
    kept = [row for row in stored_rows if row["step"] < step]
    assert any(name.startswith("throughput/") for row in kept for name in row)
    assert runs.rows(folder)[: len(kept)] == kept
    assert_as_released(read_run(folder), released)


def run_to_the_end(arguments, ranks=1):
    with processes.Launch(ranks, [], Path.cwd(), command=arguments, PYTHONPATH=str(runs.ROOT)) as launch:
        assert launch.wait() == 0, launch.output[-3000:]


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_a_released_checkpoint_gives_the_same_model(project, name):
    assert_as_released(read_model(name), RELEASED[f"{name} as stored"])


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_a_released_run_resumes_as_it_would_have(project, name):
    """The sharded one too, though its checkpoint is from two ranks."""
    stored_rows = runs.rows(f"runs/{name}")
    command(f"train {name}.yaml")
    assert_resumed(f"runs/{name}", stored_rows, RELEASED[f"{name} resumed"])


def test_a_released_mixture_warns_of_its_order_at_every_resume_and_takes_no_new_shares(project, capsys):
    for duration in ("9ba", "10ba"):
        command(f"train mixture.yaml max_duration={duration}")
        assert "only over a whole epoch" in capsys.readouterr().err
    with pytest.raises(composer_lm.InputError, match="phases: an earlier release"):
        composer_lm.fit("mixture.yaml", ["phases=[{start: 10ba, streams: {sums: 1}}]"])


def test_a_released_run_on_one_dataset_takes_a_second_stream(project):
    streams = {"text": {"local": "shards/text", "proportion": 1}, "sums": {"local": "shards/sums", "proportion": 0}}
    settings = [f"train_loader.dataset.streams={streams}", "phases=[{start: 9ba, streams: {sums: 1}}]"]
    assert composer_lm.fit("gated.yaml", settings)["metrics"]["stream/sums/tokens"] > 0
    losses, released = read_run("runs/gated")["curves"]["train/loss"], RELEASED["gated resumed"]["curves"]["train/loss"]
    assert [losses[str(step)] == pytest.approx(released[str(step)], rel=1e-4) for step in (8, 9, 10)] == [1, 1, 0]


@pytest.mark.parametrize("name", [name for name in INTERRUPTIONS if name != "mixture"])  # whose order was wrong
def test_a_released_recipe_gives_the_same_curves_from_step_0(project, name):
    summary = composer_lm.fit(f"{name}.yaml", {"run_dir": "fresh"})
    assert_as_released(summary, RELEASED[f"{name} fresh"]["summary"])
    assert_as_released(read_run("fresh"), RELEASED[f"{name} fresh"])


def test_released_runs_go_into_a_report(project):
    command(f"report {' '.join(f'runs/{name}' for name in INTERRUPTIONS)} --out all.html")
    page = Path("all.html").read_text()
    assert [word for word in [*INTERRUPTIONS, "train/loss", "val/loss", "<svg"] if word not in page] == []


def test_the_frozen_classes_keep_their_names():
    for path, registered in FROZEN_CLASSES.items():
        name = path.partition(":")[2]
        assert pkgutil.resolve_name(path).__qualname__ == name
        if registered:
            assert registry.SECTIONS[registered[0]].load(registered[1]).__qualname__ == name


def test_a_new_checkpoint_keys_its_state_as_a_released_one_does(project):
    def keys(step):
        state = torch.load(f"runs/muon/checkpoints/ba{step}/state.pt", weights_only=False)["state"]
        return {name for part in ("model", "optimizers", "algorithms", "callbacks") for name in dict(state[part])}

    frozen = {"Recorder", "BestSteps", "LearningRate", "EarlyStopping", "EMA", "Muon"}
    released = {name for name in keys(5) if name in frozen or name.startswith("network.")}
    assert frozen < released
    assert released <= keys(composer_lm.fit("muon.yaml")["step"])


@pytest.mark.faults
def test_a_released_sharded_run_resumes_and_repeats_on_two_ranks(project):
    stored_rows = runs.rows("runs/sharded")
    Path("driver.py").write_text(RESUME_AND_RESTART_SHARDED)
    run_to_the_end([*runs.launcher(2), "driver.py"], ranks=2)
    assert_resumed("runs/sharded", stored_rows, RELEASED["sharded resumed"])
    assert_as_released(read_run("fresh/sharded"), RELEASED["sharded fresh"])
    assert len(list(Path("runs/sharded/checkpoints/ba12").rglob("__?_0.distcp"))) == 2


@pytest.mark.faults
def test_a_released_sweep_continues_as_it_would_have(project):
    """Its first trial had finished, its second was preempted, and its third had not been drawn."""
    finished, preempted = (runs.rows(f"sweeps/rates/trial-{number}") for number in (0, 1))
    run_to_the_end([*COMMAND, "sweep", "rates.yaml"])
    assert runs.rows("sweeps/rates/trial-0") == finished
    assert_resumed("sweeps/rates/trial-1", preempted, RELEASED["sweep"]["trial-1"])
    assert_as_released(read_sweep("sweeps/rates"), RELEASED["sweep"])
    best = json.loads(Path("sweeps/rates/trials.json").read_text())[0]
    assert composer_lm.load_recipe("sweeps/rates/best.yaml").optimizer["lr"] == best["settings"]["optimizer.lr"]
