"""A real S3 server behind a proxy that fails."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from composer_lm.cli import main
from data_tools.common.storage import Store
from tests import runs
from tests.proxy import CUT

pytestmark = pytest.mark.usefixtures("instant_retries")


@pytest.mark.parametrize("request_part", ["list-type", "ba10/record.json", "ba10/state.pt"])
@pytest.mark.parametrize(("failure", "status", "cause"), [(403, 2, "access is denied"), (500, 1, "Internal")])
def test_a_store_that_cannot_be_read_stops_the_start(
    shards, finished, s3, proxy, capsys, request_part, failure, status, cause
):
    saved, store = Store(str(finished / "checkpoints")), Store(s3)
    for name in saved.files():
        (store / name).upload(saved.path / name)
    proxy.rule = lambda method, path: failure if method in ("GET", "HEAD") and request_part in path else None
    assert main(["train", runs.GPT, *runs.tiny(shards, "run", f"save_folder={s3}", "max_duration=15ba")]) == status
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: Cannot ") and s3 in message and cause in message
    assert not Path("run/metrics.jsonl").exists()
    proxy.heal()
    assert store.files() == saved.files()


@pytest.mark.parametrize("failure", [500, CUT])
def test_uploads_and_shard_downloads_outlast_an_outage_of_minutes(finished, tmp_path, s3, proxy, failure):
    shards, refusals = runs.write_corpus(tmp_path / "corpus", f"{s3}/shards"), Counter()

    def outage(method, path):
        # The validation shard is first needed at step 5. Twenty tries take over three minutes.
        part = next((part for part in ("val/shard", "ba5/state.pt", "ba5/record.json") if part in path), None)
        if part is None or refusals[part] == 20:
            return None
        refusals[part] += 1
        return failure

    proxy.rule = outage
    runs.train(shards, "run", f"save_folder={s3}/run")
    assert list(refusals.values()) == [20, 20, 20]
    runs.assert_same_run("run", finished)
    shutil.rmtree("run")
    runs.train(shards, "run", f"load_path={s3}/run/ba5")
    runs.assert_same_run("run", finished)
