"""A real `kill -9` in the middle of the final export."""

from pathlib import Path
from signal import SIGKILL

import pytest
from transformers import AutoModelForCausalLM

from composer_lm.workflows.export_folder import MANIFEST, ExportFolder
from data_tools.common.storage import Store
from tests import runs
from tests.processes import Launch

pytestmark = pytest.mark.faults

KILLER = """
import os, sys

def kill_before_the_weights(event, arguments):
    if event == "os.rename" and str(arguments[1]) == "model/model.safetensors":
        os.kill(os.getpid(), 9)

sys.addaudithook(kill_before_the_weights)
"""


def test_the_same_command_completes_an_export_that_was_killed(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("killer.py").write_text(KILLER)
    with Launch(1, runs.tiny(shards, "run", "export_folder=model", "code_paths=[killer.py]"), tmp_path) as launch:
        assert launch.wait() == -SIGKILL, launch.output
    assert not Path("model/config.json").exists()
    runs.train(shards, "run", "export_folder=model")
    assert {path.name for path in Path("model").iterdir()} == {*ExportFolder(Store("model")).ours, MANIFEST}
    AutoModelForCausalLM.from_pretrained("model")
