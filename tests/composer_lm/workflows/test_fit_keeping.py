"""What outlives the machine: the run's files beside its checkpoints, and its exported model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from composer_lm.models.loading.trained import load_model
from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from tests import runs

FILES = ("recipe.yaml", "metrics.jsonl", "summary.json", "report.html")


def test_one_prefix_holds_the_whole_run(shards, s3, proxy):
    writes = []
    proxy.rule = lambda method, path: writes.append(path.split("/", 3)[-1]) if method == "PUT" else None
    places = f"save_folder={s3}", f"export_folder={s3}/model"
    runs.train(shards, "run", *places)
    assert set(writes[writes.index("ba5/record.json") : writes.index("ba10/record.json")]) >= set(FILES)
    for name in FILES:
        assert (Store(s3) / name).read() == Path("run", name).read_bytes()
    summary = runs.summary("run")
    assert summary["status"] == "finished"

    shutil.rmtree("run")
    Store(f"{s3}/model/model.safetensors").remove()  # as if the machine had vanished during the export
    runs.train(shards, "run", *places)
    assert json.loads((Store(s3) / "summary.json").read()) == summary
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_model(f"{s3}/model").network.logits(ids), load_model(s3).network.logits(ids))


def test_a_store_that_refuses_the_run_files_costs_no_training(shards, finished, s3, proxy, caplog):
    proxy.rule = lambda method, path: 403 if method == "PUT" and path.endswith("report.html") else None
    with pytest.raises(InputError, match="access is denied"):
        runs.train(shards, "run", f"save_folder={s3}")
    assert "are behind" in caplog.text
    proxy.heal()
    runs.train(shards, "run", f"save_folder={s3}")
    runs.assert_same_run("run", finished)
    assert json.loads((Store(s3) / "summary.json").read())["status"] == "finished"


@pytest.mark.parametrize("which", ["best", "last"])
def test_the_export_has_the_best_weights_unless_the_last_are_asked_for(shards, which):
    chosen = ["export_which=last"] if which == "last" else []
    runs.train(shards, "run", "export_folder=model", "save_best.mode=max", *chosen)
    trained, ids = load_model("run", which), torch.arange(20)[None]
    assert trained.record.step == {"best": 5, "last": 10}[which]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("model")(ids).logits, trained.network.logits(ids))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["export_folder=other"], "did not export"),
        (["export_folder=run"], "a folder of its own"),
        (["export_folder=model", "save_folder=null"], "Set save_folder too"),
        (["export_folder=model", "model.norm=layernorm"], "cannot be exported"),
    ],
)
def test_an_export_that_would_fail_or_overwrite_is_refused_before_training(shards, overrides, cause):
    Store("other/README.md").write(b"\n# gpt\n")
    with pytest.raises(InputError, match=f"export_folder.*{cause}"):
        runs.train(shards, "run", *overrides)
    assert not Path("run/metrics.jsonl").exists()


def test_a_fast_dev_run_leaves_no_export(shards, caplog):
    runs.train(shards, "run", "export_folder=model", "fast_dev_run=1")
    assert "Exported" in caplog.text and not list(Path().iterdir())
