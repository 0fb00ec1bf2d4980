import shutil
from pathlib import Path

import pytest

from composer_lm.cli import main
from composer_lm.distributed.platforms import sagemaker
from tests import runs


@pytest.fixture
def ml(shards, tmp_path, monkeypatch):
    """What /opt/ml is in a job with two channels."""
    root = tmp_path / "ml"
    (root / "model").mkdir(parents=True)
    told = {"MODEL_DIR": root / "model", "OUTPUT_DATA_DIR": root / "output/data", "CHANNELS": '["extra","training"]'}
    told |= {"CHANNEL_TRAINING": shards, "CHANNEL_EXTRA": root, "HOSTS": '["algo-1"]', "CURRENT_HOST": "algo-1"}
    for name, value in told.items():
        monkeypatch.setenv(f"SM_{name}", str(value))
    return root


def start(**hyperparameters):
    """As the toolkit passes them."""
    given = dict(setting.split("=") for setting in runs.tiny("", "")[2:]) | {"recipe": runs.GPT} | hyperparameters
    given = {key.replace(".", "__"): value for key, value in given.items()}
    return main(
        ["train", *sagemaker.recipe_first([word for key in sorted(given) for word in (f"--{key}", given[key])])]
    )


def test_a_job_reads_its_channel_and_goes_on_in_a_new_container(ml, finished, capsys):
    assert start(autoresume="True") == 0
    assert "does not read the channel 'extra'" in capsys.readouterr().err
    for lost in ("output", "model"):
        shutil.rmtree(ml / lost)
    assert start() == 0
    assert "already finished" in capsys.readouterr().err
    runs.assert_same_run(ml / "output/data", finished)
    assert (ml / "checkpoints/ba10/record.json").exists() and (ml / "model/config.json").exists()
    assert not Path("runs").exists()


def test_places_that_outlive_the_job_are_kept(ml):
    assert sagemaker.folders("/fsx/run", "s3://bucket/run", "s3://bucket/model") == {}
    assert sagemaker.folders("/fsx/run", None, None) == {}


def test_a_channel_fills_the_variable_of_its_name(ml, shards, caplog):
    filled = sagemaker.channel_variables({"variables": {"data_local": "data", "extra": None}})
    assert filled == {"variables.data_local": shards, "variables.extra": str(ml)}
    assert not caplog.text


@pytest.mark.parametrize("words", ["--a 1 --recipe gpt --z 2", "--a 1 --recipe=gpt --z 2", "gpt --a 1 --z 2"])
def test_the_recipe_is_moved_to_the_front(words):
    assert sagemaker.recipe_first(words.split()) == ["gpt", "--a", "1", "--z", "2"]
