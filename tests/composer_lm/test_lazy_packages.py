import subprocess
import sys

from tests import runs

TRAIN = """
import atexit, sys
from composer_lm.cli import run

@atexit.register
def report():
    unused = {"peft", "transformers.modeling_utils", "torchmetrics.audio", "mcli.api", "streaming.vision"}
    print("imported:", sorted(unused & sys.modules.keys()))
    import composer.algorithms, streaming, torchmetrics
    from torchmetrics.functional import accuracy
    assert "EMA" in dir(composer.algorithms) and "EMA" in composer.algorithms.__all__
    print(torchmetrics.MeanMetric.__name__, accuracy.__name__, streaming.MDSWriter.__name__, streaming.text.__name__)
    print(hasattr(torchmetrics, "absent"))

run(["train", *sys.argv[1:]])
"""


def test_a_run_imports_little_and_yet_every_name_is_there(shards):
    command = [sys.executable, "-c", TRAIN, runs.GPT, *runs.tiny(shards, "run", "max_duration=1ba")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["imported: []", "MeanMetric accuracy MDSWriter streaming.text", "False"], done
