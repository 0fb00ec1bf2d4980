from pathlib import Path

import pytest
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from composer_lm.cli import main
from composer_lm.models.loading.trained import load_model
from composer_lm.workflows.merge import merge
from data_tools.common.errors import InputError
from tests import bases, runs
from tests.composer_lm.models.tiny import tokens


def mean(*shared):
    return {name: sum(share * weights[name] for share, weights in shared) for name in shared[0][1]}


def test_the_mean_of_a_runs_checkpoints_is_a_model_for_every_verb(finished, shards, s3, caplog):
    assert merge([str(finished)], s3, which="all", weights=[1, 3]) == 2
    assert_close(runs.weights(s3, None), mean((0.25, runs.weights(finished, "5")), (0.75, runs.weights(finished))))
    assert "different random weights" not in caplog.text
    for command in (["eval", "--data", shards], ["generate", "--max-new-tokens=2"], ["export", "--out", "exported"]):
        assert main([*command, s3]) == 0
    assert_close(
        AutoModelForCausalLM.from_pretrained("exported")(tokens()).logits, load_model(s3).network.logits(tokens())
    )
    with pytest.raises(InputError, match="load_weights_only=true"):
        runs.train(shards, "next", f"load_path={s3}")
    runs.train(shards, "next", f"load_path={s3}", "load_weights_only=true", "optimizer.lr=0", "max_duration=1ba")
    assert_close(runs.weights("next"), runs.weights(s3, None))


def test_frozen_weights_stay_exact_and_a_runs_average_is_what_is_merged(base, shards):
    settings = ["model.train=embeddings", "algorithms.ema.half_life=2ba", "max_duration=2ba"]
    for seed in (1, 2):
        bases.adapt(base("llama"), shards, f"seed{seed}", *settings, f"seed={seed}")
    merge(["seed1", "seed2"], "merged")
    one, other, merged = runs.weights("seed1"), runs.weights("seed2"), runs.weights("merged", None)
    assert_close(merged, mean((0.5, one), (0.5, other)))
    assert all(merged[name].equal(one[name]) for name in one if ".layers." in name)
    assert main(["generate", "merged", "--max-new-tokens=2"]) == 0


def test_what_has_no_useful_mean_is_refused_or_warned_of(finished, shards, base, caplog):
    run = str(finished)
    runs.train(shards, "other", "seed=1", "max_duration=1ba")
    runs.train(shards, "wide", "model.n_heads=2", "max_duration=1ba")
    merge([run, "other"], "merged")
    assert "different random weights" in caplog.text
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for models, out, message in [
        ([run], "out", "only one"),
        ([run, run], "out", "named twice"),
        ([run, "wide"], "out", "model.n_heads"),
        ([run, base("llama")], "out", "not the folder of a run"),
        ([run, "other"], "merged", "--overwrite"),
        ([run, "other"], "mine", "other files"),
    ]:
        with pytest.raises(InputError, match=message):
            merge(models, out)
    merge([run, "other"], "merged", weights=[1, 0], overwrite=True)
    assert_close(runs.weights("merged", None), runs.weights(run, None))
